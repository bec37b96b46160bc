import gc
import os
import shutil
import tempfile
import tomllib
from pathlib import Path

import pytest
import torch

from embpack import kernels

# Triton reads this when it is first imported, which torch may do for any test.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# A saved model or an export notes its local source in this cache.
_ASSETS = tempfile.TemporaryDirectory()
os.environ["HF_ASSETS_CACHE"] = _ASSETS.name

# The libraries' millions of objects live to the end, and Python would walk them again and again.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


def pytest_unconfigure():
    _ASSETS.cleanup()
    gc.unfreeze()  # or Triton's bindings report them as leaks


def pytest_addoption(parser):
    parser.addoption("--allowed-skips", type=Path, help="Fail each skip that this file lacks")


def fail_unlisted_skip(report, config):
    listing = config.getoption("allowed_skips")
    if listing and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(tuple(tomllib.loads(listing.read_text()))):
            report.outcome = "failed"
            report.longrepr = f"Skipped for a reason that {listing} does not list: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return fail_unlisted_skip((yield), collector.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_unlisted_skip((yield), item.config)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _own_work_folder():
    """What one file measured, perhaps under a patch, must not serve the next."""
    shutil.rmtree(Path(_ASSETS.name, "embpack", "work"), ignore_errors=True)


@pytest.fixture(scope="session")
def data_dir():
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("EMBPACK_DATA", default))
    if not folder.is_dir():
        pytest.skip(f"no data folder at {folder}; set EMBPACK_DATA")
    return folder


@pytest.fixture(params=kernels.available_instruction_sets())
def instruction_set(request):
    """Runs a test once on each path that this CPU has, and on the reference."""
    with kernels.use_instruction_set(request.param):
        yield request.param
