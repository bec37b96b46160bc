"""llama.cpp's types and AutoRound for a whole model, in PyTorch for one measurement of all."""

import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor, nn

import embpack
from embpack.nn import float_matrix, module_kind

AUTO_ROUND = {"bits": 4, "group_size": 64, "sym": False, "iters": 100, "batch_size": 2}
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "gpt2": gguf.MODEL_ARCH.GPT2}


def _tensors(model: Any) -> dict[str, Tensor]:
    """Views of the parameters by GGUF's names, with each matrix as `[outputs, inputs]`."""
    config = model.config
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    tensors = {}
    for name, parameter in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        is_matrix = module_kind(module) and parameter.dim() == 2
        key = names.get_name(name, try_suffixes=(".weight", ".bias"))
        tensors[key] = float_matrix(module) if is_matrix else parameter.detach()
    return tensors


def write_floats(model: Any, path: Path) -> None:
    """As much of a GGUF file as llama-quantize reads: it has no tokenizer, and will not run."""
    config = model.config
    with closing(gguf.GGUFWriter(path, config.model_type)) as writer:
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_feed_forward_length(getattr(config, "intermediate_size", 4 * config.hidden_size))
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(getattr(config, "num_key_value_heads", config.num_attention_heads))
        writer.add_layer_norm_eps(1e-5)
        writer.add_layer_norm_rms_eps(1e-5)
        for name, tensor in _tensors(model).items():
            writer.add_tensor(name, tensor.float().contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def write_importance(model: Any, batches: Iterable[Tensor], path: Path) -> None:
    """What llama-imatrix gathers: each layer's mean squared inputs. It leaves out the head."""
    names = {tensor.data_ptr(): name for name, tensor in _tensors(model).items()}
    squares: dict[str, list[Tensor]] = {}

    def see(name: str, _: nn.Module, args: tuple[Tensor]) -> None:
        squares.setdefault(name, []).append(args[0].flatten(0, -2).float().square().mean(0))

    with ExitStack() as hooks:
        for module in model.base_model.modules():
            if module_kind(module) == "linear":
                hook = partial(see, names[module.weight.data_ptr()])
                hooks.enter_context(module.register_forward_pre_hook(hook))
        for ids in batches:
            model.base_model(ids, use_cache=False)
    pieces = [struct.pack("<i", len(squares))]
    for name, each in squares.items():
        mean = torch.stack(each).mean(0)
        pieces += [struct.pack(f"<i{len(name)}s", len(name), name.encode())]
        pieces += [struct.pack("<ii", 1, len(mean)), mean.numpy().tobytes()]
    path.write_bytes(b"".join(pieces))


def llama_cpp(model: Any, kind: str, floats: Path, importance: Path, programs: str | None) -> int:
    """Give `model` the weights of llama-quantize's type. Returns their bytes, with no metadata."""
    program = shutil.which("llama-quantize", path=programs)
    if program is None:
        raise ImportError("llama-quantize was not found: put it on PATH or give --llama-cpp")
    kind, table = re.fullmatch(r"(\w+)(?:, (\w+) table)?", kind).groups()  # type: ignore[union-attr]
    flags = ["--token-embedding-type", table, "--output-tensor-type", table] if table else []
    with tempfile.TemporaryDirectory() as folder:
        path, threads = Path(folder) / "peer.gguf", str(torch.get_num_threads())
        command = [program, "--imatrix", importance, *flags, floats, path, kind, threads]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise SystemExit(f"llama-quantize failed:\n{result.stderr[-2000:]}")
        ours, theirs = _tensors(model), gguf.GGUFReader(path).tensors
        for tensor in theirs:
            ours[tensor.name].copy_(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
        return sum(int(tensor.n_bytes) for tensor in theirs)


@torch.enable_grad()
def auto_round(model: Any, tokenizer: Any, windows: list[Tensor]) -> int:
    """Give `model` AutoRound's layers. It leaves a tied table float, so that gets 8 bits here.

    Returns the bytes of the matrices, with a 16-bit scale and a packed zero point for each group.
    """
    from auto_round import AutoRound

    data = {"dataset": [ids[None] for ids in windows], "nsamples": len(windows)}
    where = {"device_map": "cpu", "amp": False, "low_cpu_mem_usage": False}
    AutoRound(model, tokenizer, seqlen=len(windows[0]), **data, **where, **AUTO_ROUND).quantize()
    table = model.get_input_embeddings().weight.data
    packed = embpack.quantize(table, bits=8, group_size="row")
    table.copy_(packed.dequantize())
    layers = (m for m in model.base_model.modules() if module_kind(m) == "linear")
    bits = AUTO_ROUND["bits"] + (16 + AUTO_ROUND["bits"]) / AUTO_ROUND["group_size"]
    return packed.nbytes + round(sum(layer.weight.numel() for layer in layers) * bits / 8)
