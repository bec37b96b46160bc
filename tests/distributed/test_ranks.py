"""Real processes on loopback. Starting one is costly, so one launch makes many checks."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import embpack

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}
# torchrun would listen on every interface, but shares a store that its process already serves.
TORCHRUN_ON_LOOPBACK = """
import socket, sys, torch.distributed as dist, torch.distributed.run
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = dist.TCPStore(
    "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
)
dist.run.main(["--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
"""


def stored(folder):
    return (folder / "tables.safetensors").read_bytes()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Float tables, and what one process makes of them."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("ranks")
    tables = {"users": torch.randn(50_000, 64) + 0.3, "items": torch.randn(3001, 50).half()}
    save_file(tables, folder / "float.safetensors")
    counts = {name: (torch.rand(len(table)) ** 6 * 99).long() for name, table in tables.items()}
    save_file(counts, folder / "counts.safetensors")
    np.save(folder / "nan.npy", tables["users"].index_fill(0, torch.tensor(49_999), torch.nan))
    adaptive = {"budget": 4.0, "importance": folder / "counts.safetensors", "prune": True}
    for output, settings in [("packed", {}), ("adaptive", adaptive), ("2-bit", {"bits": 2})]:
        embpack.quantize_file(folder / "float.safetensors", folder / output, **settings)
    shutil.copytree(folder / "packed", folder / "old")
    return folder


def run_three_ranks(folder):
    """Without torchrun, which would end the survivors of a kill before they could report."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    _store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = os.environ | ENVIRONMENT | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "3",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }  # fmt: skip
    command = [sys.executable, Path(__file__).with_name("ranks.py"), folder]
    processes = [
        subprocess.Popen(
            command, env=shared | {"RANK": str(rank)}, stdout=subprocess.PIPE, text=True
        )
        for rank in range(3)
    ]
    try:
        return [(process.communicate(timeout=600)[0], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def said(folder):
    """What each rank reported, by check, and what the kill left on the disk."""
    outputs, statuses = zip(*run_three_ranks(folder), strict=True)
    assert statuses == (0, -signal.SIGKILL, 0)
    lines = [line.partition(": ") for output in outputs for line in output.splitlines()]
    reports = {check: [text for name, _, text in lines if name == check] for check, _, _ in lines}
    return reports | {"after the kill": stored(folder / "old")}


def test_ranks_give_the_bytes_of_one_process(folder, said):
    """The checkpoint's `users` are sharded by row, and its `items` by column."""
    assert stored(folder / "packed-3") == stored(folder / "packed")
    assert stored(folder / "adaptive-3") == stored(folder / "adaptive")


def test_one_file_is_served_exactly_by_three_ranks_and_by_two(said):
    def shares(*pairs):
        return [f"wrong [], rows {[items, users] * 2}" for items, users in pairs]

    assert said["serving on 3"] == shares((1000, 16666), (1000, 16667), (1001, 16667))
    assert said["serving on 2"] == shares((1500, 25000), (1501, 25000))


def test_a_bad_id_fails_only_the_rank_that_gave_it(said):
    error = "OutOfRangeError id 50000 is out of range for a table of 50000 rows"
    assert said["bad id"] == ["no error", error, "no error"]
    assert ["query 0 holds NaN" in text for text in said["bad query"]] == [False, True, False]
    assert said["after a bad id"] == ["[1, 64]"] * 3


def test_every_rank_learns_of_bad_input(folder, said):
    assert ["ranks 0 and 2 differ" in text for text in said["mixed formats"]] == [True] * 3
    assert ["row 49999" in text for text in said["nan"]] == [True] * 3
    assert not list(folder.glob("x*"))


@pytest.mark.parametrize("check", ["killed while quantizing", "killed while serving"])
def test_the_others_fail_clearly_when_a_rank_is_killed(folder, said, check):
    starts = [text.partition(" with ")[0] for text in said[check]]
    assert starts == [f"ConnectionError rank {rank} lost contact" for rank in (0, 2)]
    assert said["after the kill"] == stored(folder / "packed")


def test_torchrun_resumes_the_killed_run_with_fewer_ranks(folder, said):
    assert list((folder / "old" / "tables.safetensors.partial").glob("*-encode-*"))
    arguments = ["quantize", folder / "checkpoint", "-o", folder / "old", "--bits", "2", "--force"]
    launcher = [sys.executable, "-c", TORCHRUN_ON_LOOPBACK, "--nproc-per-node=2", "-m", "embpack"]
    finished = subprocess.run(
        launcher + arguments,
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("users") == 1
    assert stored(folder / "old") == stored(folder / "2-bit")
    assert not (folder / "old" / "tables.safetensors.partial").exists()
