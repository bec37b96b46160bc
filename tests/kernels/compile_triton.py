"""Compiles every Triton launch to an H100's machine code, with no GPU, and prints its name."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import embpack
from embpack.kernels import backends
from embpack.kernels import triton as backend


class NoDevice:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_only(program, grid):
    def launch(*arguments):
        if program.warmup(*arguments, grid=grid).asm["cubin"]:
            print(program.__name__)

    return launch


triton.runtime.driver.set_active(NoDevice())
JITFunction.__getitem__ = compile_only
backends._cpu_backend = backend

weight, ids = torch.randn(600, 96), torch.tensor([[1, 2]])
for settings in {}, {"bits": 6, "grid": "zero_point"}, {"budget": 4.5, "tiers": [3]}:
    table = embpack.quantize(weight, **settings)
    table.lookup(ids, row_map=torch.arange(3))
    table.bag(ids, mode="sum", per_sample_weights=torch.ones(1, 2))
    table.linear(weight[:1].bfloat16())
