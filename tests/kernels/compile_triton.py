"""Compiles every Triton launch for an H100 or an MI300, with no GPU, and prints its name."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import embpack
from embpack.kernels import backends
from embpack.kernels import triton as backend


class NoDevice:
    target = GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return self.target.arch

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def compile_only(program, grid):
    def launch(*arguments, **options):
        code = program.warmup(*arguments, grid=grid, **options).asm
        if code.get("cubin"):
            print(program.__name__ + ":tensor-cores" * ("mma" in code["ptx"]))
        elif code["hsaco"]:
            print(program.__name__ + ":matrix-cores" * ("mfma" in code["amdgcn"]))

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
NoDevice.target = GPUTarget("hip", "gfx942", 64)
packed.linear(weight[:9])
