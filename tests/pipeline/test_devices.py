"""The placement for a GPU, on a CPU that is held to a GPU's rules. test_cuda.py needs a GPU."""

import copy
from collections import Counter

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import embpack
from embpack.kernels import cpu
from embpack.pipeline import measure
from embpack.tasks import running
from embpack.tasks.base import Sampling

GPU, CPU = torch.device("mps"), torch.device("cpu")
FACTORIES = ("arange", "empty", "eye", "full", "ones", "tensor", "zeros")
# These may take their indices from the CPU.
INDEXING = ("aten.index.Tensor", "aten.index_put_.default", "aten._index_put_impl_.default")


def is_there(tensor):
    return getattr(tensor.untyped_storage(), "is_there", False)


def put(tensor, there):
    assert not (there and tensor.dtype == torch.float64), "MPS has no float64"
    tensor.untyped_storage().is_there = there
    return tensor


class GpuRules(TorchDispatchMode):
    """A result lies where its operands do, and they must all lie in one place."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if str(func) in INDEXING and is_there(args[0]):
            tensors = [x for x in tensors if not any(x is index for index in args[1])]
        places = {is_there(x) for x in tensors if x.dim() or is_there(x)}
        result = func(*args, **kwargs or {})
        if func is not torch.ops.aten.copy_.default and "set_" not in str(func):
            assert len(places) < 2, f"{func} has operands on two devices"
            self.calls[func.__name__.split(".")[0], there := True in places] += 1
            for x in tree_leaves(result):
                if isinstance(x, torch.Tensor) and there:
                    put(x, True)
        return result


@pytest.fixture
def gpu(monkeypatch):
    plain_to = torch.Tensor.to

    def to(tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = args[0].device, args[0].dtype
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        there = is_there(tensor) if device is None else device.type == GPU.type
        if there == is_there(tensor):
            return plain_to(tensor, dtype or tensor.dtype, copy=copy)
        if there:
            return put(plain_to(tensor, dtype or tensor.dtype, copy=True), True)
        return plain_to(put(tensor.clone(), False), dtype or tensor.dtype)

    def placing(make):
        def made(*args, device=None, **kwargs):
            there = device is not None and torch.device(device).type == GPU.type
            tensor = make(*args, **kwargs, device=None if there else device)
            return put(tensor, True) if there else tensor

        return made

    for name, value in {
        "to": to,
        "cpu": lambda tensor: to(tensor, CPU),
        "device": property(lambda tensor: GPU if is_there(tensor) else CPU),
        "is_cpu": property(lambda tensor: not is_there(tensor)),
    }.items():
        monkeypatch.setattr(torch.Tensor, name, value)
    for name in FACTORIES:
        monkeypatch.setattr(torch, name, placing(getattr(torch, name)))
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10**10)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 0)
    monkeypatch.setattr(
        "transformers.generation.utils.DeferredStopCheck.is_supported", lambda *_, **__: False
    )
    return GpuRules()


def test_the_rules_can_be_broken(gpu):
    with gpu:
        there = torch.ones(3, device=GPU) * 2
        with pytest.raises(AssertionError, match="two devices"):
            there + torch.ones(3)
        with pytest.raises(AssertionError, match="float64"):
            there.double()


@pytest.mark.parametrize(
    ("settings", "fits_there"), [({"target": "mlx"}, False), ({"tiers": (4,)}, True)]
)
def test_hessians_factors_and_rounding_run_on_the_device(gpu, monkeypatch, settings, fits_there):
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=128, num_attention_heads=2
    )
    config.num_hidden_layers, config.tie_word_embeddings, config.initializer_range = 1, True, 0.2
    source, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(64, (16, 32))
    monkeypatch.setattr(measure, "FOR_LAYERS", Sampling(count=2, length=4))
    monkeypatch.setattr(running, "_DEVICE_SHARE", float(fits_there))
    settings = settings | {"size": "11bpw", "calibration": [torch.randint(64, (16, 48))]}
    embpack.quantize_model(usual := copy.deepcopy(source), **settings)

    def with_no_feedback(values, grid, ldl, candidates, native=cpu.round_with_feedback):
        assert ldl.lower is None, "GPTQ ran on the CPU"
        return native(values, grid, ldl, candidates)

    monkeypatch.setattr(cpu, "round_with_feedback", with_no_feedback)
    with gpu:
        embpack.quantize_model(placed := copy.deepcopy(source), device="auto", **settings)
    assert gpu.calls["linalg_cholesky_ex", True] >= 8
    assert not any(map(is_there, placed.state_dict().values()))
    errors = [(model(ids).logits - source(ids).logits).norm().item() for model in (placed, usual)]
    assert errors[0] == pytest.approx(errors[1], rel=0.25)
