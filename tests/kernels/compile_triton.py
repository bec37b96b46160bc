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
    def launch(*arguments, **options):
        code = program.warmup(*arguments, grid=grid, **options).asm
        if code["cubin"]:
            print(program.__name__ + ":tensor-cores" * ("mma" in code["ptx"]))

    return launch


triton.runtime.driver.set_active(NoDevice())
JITFunction.__getitem__ = compile_only
backends._cpu_backend = backend

weight, ids = torch.randn(600, 96), torch.tensor([1, 2])
packed = embpack.quantize(weight, bits=5, grid="zero_point")
trellis = embpack.quantize(weight, budget=4.5, codes="trellis")
packed.lookup(ids, row_map=torch.arange(3))
trellis.bag(ids, ids[:1], mode="sum", per_sample_weights=torch.ones(2))
embpack.TableCollection({"a": packed}, mode="max").bag(ids, ids)
packed.linear(weight[:1].bfloat16())
trellis.linear(weight[:9].bfloat16())
