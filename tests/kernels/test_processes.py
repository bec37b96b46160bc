"""One table from several threads and after a fork, and the environment's switches."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from embpack import kernels

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def large(make_adaptive, two_threads):
    """Large enough that every call uses the thread pool."""
    return make_adaptive(4000, 128)


def results(table, seed):
    ids = torch.randint(table.rows, (200, 10), generator=torch.Generator().manual_seed(seed))
    pooled = table.bag(ids)
    return [result.numpy() for result in (table.lookup(ids), pooled, table.linear(pooled[:2]))]


def same(these, those):
    return all((this == that).all() for this, that in zip(these, those, strict=True))


def test_threads_share_a_table(large):
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: results(large, seed), range(16)))
    assert all(same(found, results(large, seed)) for seed, found in enumerate(together))


def test_a_forked_child_does_not_wait_for_its_parents_threads(large):
    expected = results(large, 0)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(0 if same(results(large, 0), expected) else 1)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_data_loader_workers(large):
    batches = torch.randint(large.rows, (4, 200, 10))
    loader = torch.utils.data.DataLoader(
        batches,
        batch_size=None,
        num_workers=2,
        collate_fn=large.bag,
        multiprocessing_context="fork",
    )
    assert torch.equal(torch.stack(list(loader)), torch.stack([large.bag(ids) for ids in batches]))


def test_the_environment_forces_a_path():
    code = "from embpack import kernels as k; print(k.instruction_set(), k.precision.forced)"
    environment = os.environ | {"EMBPACK_ISA": "portable", "EMBPACK_EXACT": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == ["portable", "exact"]


def test_an_unknown_path_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"portable.*'sse9'"), kernels.use_instruction_set("sse9"):
        pass
