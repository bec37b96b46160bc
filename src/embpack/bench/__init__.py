"""`embpack bench`: our kernels beside every installed peer, interleaved in one run."""

from embpack.bench.suite import describe_machine, run_suite
from embpack.bench.timer import Result

__all__ = ["Result", "describe_machine", "run_suite"]
