"""Runs pytest with another build of the core: `sanitized.py BUILD_FOLDER PYTEST_ARGUMENTS...`."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

NAME = "embpack.kernels._core"

spec = spec_from_file_location(NAME, next(Path(sys.argv[1]).glob("_core*.so")))
sys.modules[NAME] = module_from_spec(spec)
spec.loader.exec_module(sys.modules[NAME])
# A sanitizer's report must reach the terminal before it ends the process.
sys.exit(pytest.main(["--capture=sys", *sys.argv[2:]]))
