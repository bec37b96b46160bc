"""Target `mlx`: a folder that `mlx_lm.load` opens, with a width for each module."""

import copy
import json
import math
import re
from collections import Counter
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from embpack.errors import InputError, MissingExtraError
from embpack.extras import require
from embpack.formats.targets import Contents
from embpack.integrations.transformers.structure import GRANITE_LAYERS, sliding_window
from embpack.nn import float_matrix, module_kind
from embpack.nn.swap import packed_tables
from embpack.targets.base import ExportJob, Target
from embpack.targets.checks import Check
from embpack.targets.files import ExportRecord, Matrix, write_json
from embpack.targets.mlx.tables import FORMATS, mlx_weights, stored_matrices, unread_weights
from embpack.tasks.causal import Generation
from embpack.tasks.runners import DEFAULT_SEQ_LEN, PREFILL_BLOCK, CachedRunner
from embpack.tasks.tracing import float32_copy

_RECORD_BYTES = 128  # a tensor's entry in the header, beside its name
# Experts are stacked, and their fused projection is cut in two: two stand for them all.
_LATER_EXPERT = re.compile(r"_proj\.([2-9]|\d\d+)\.")
# mlx-lm knows these only as the text part of a model with media encoders.
_TEXT_PARTS = ("gemma3n_text", "qwen3_5_text", "qwen3_5_moe_text")
# These add 1 to their weights, and mlx-lm stores the sum.
_SHIFTED_NORMS = ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm", "Qwen3NextRMSNorm")


def _older_spellings(config: dict[str, Any]) -> dict[str, Any]:
    """Most of mlx-lm's families read only transformers 4's keys, or else take a default."""
    rotations = config.get("rope_parameters") or {}
    rotation = dict(rotations.get("full_attention", rotations))
    older = {"rope_local_base_freq": rotations.get("sliding_attention", {}).get("rope_theta")}
    older |= {key: rotation.pop(key, None) for key in ("rope_theta", "partial_rotary_factor")}
    older["original_max_position_embeddings"] = rotation.get("original_max_position_embeddings")
    if (kind := rotation.get("rope_type", "default")) != "default":
        older["rope_scaling"] = rotation | {"type": kind}
    if config.get("model_type") == "gpt_neox":
        older |= {
            "rotary_emb_base": older["rope_theta"],
            "rotary_pct": older["partial_rotary_factor"],
        }
    if config.get("model_type") == "gpt2":
        older["n_ctx"] = config["n_positions"]
    if config.get("model_type") == "lfm2":
        older["block_dim"] = config["hidden_size"]
    older["vocab_size"] = (config.get("text_config") or {}).get("vocab_size")
    if {"sliding_attention", "full_attention"} == set(layers := config.get("layer_types") or ()):
        older["sliding_window_pattern"] = layers.index("full_attention") + 1
    if {"linear_attention", "full_attention"} == set(layers):
        older["full_attention_interval"] = layers.index("full_attention") + 1
    if config.get("model_type") == "gemma4_text":
        older.pop("rope_scaling", None)  # mlx-lm reads the new key, and transformers refuses both
        own = config | next(iter((config.get("per_layer_config") or {}).values()), {})
        older["global_head_dim"] = own["head_dim"]  # only the global layers have their own
        older["num_global_key_value_heads"] = own["num_key_value_heads"]
    return {key: value for key, value in older.items() if value is not None}


def _readable(config: dict[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in config.items() if key != "quantization_config"}
    if isinstance(own.get("text_config"), dict):
        tying = {key: own[key] for key in ["tie_word_embeddings"] if key in own}
        own["text_config"] = _readable(own["text_config"] | tying)
    if own.get("model_type") == "granitemoehybrid":
        own["layer_types"] = [GRANITE_LAYERS.get(kind, kind) for kind in own["layer_types"]]
        if not own["num_local_experts"]:
            own["intermediate_size"] = own["shared_intermediate_size"]
        own["position_embedding_type"] = own["position_embedding_type"] or "nope"
    return _older_spellings(own) | own


def mlx_config(network: Any) -> dict[str, Any]:
    """A transformers model's config as mlx-lm reads it."""
    fields = json.loads(network.config.to_json_string(use_diff=False))
    fields.pop("_name_or_path", None)
    aliases = network.config.attribute_map.items()  # mlx-lm may know a field by its older name
    fields = {alias: fields[name] for alias, name in aliases if name in fields} | fields
    if (kind := fields["model_type"]) in _TEXT_PARTS:
        fields = {"model_type": kind.removesuffix("_text"), "text_config": fields}
    return _readable(fields) | {"architectures": [type(network).__name__], "dtype": "bfloat16"}


def _empty_model(network: Any, config: dict[str, Any]) -> Any:
    """mlx-lm's own, whose weights are never computed."""
    name = f"{type(network).__name__} ({config['model_type']})"
    family = require("mlx_lm.utils", "mlx").MODEL_REMAPPING.get(config["model_type"])
    if not find_spec(path := f"mlx_lm.models.{family or config['model_type']}"):
        raise InputError(f"mlx-lm does not know {name}")
    try:
        return import_module(path).Model(import_module(path).ModelArgs.from_dict(config))
    except (SystemExit, ImportError):  # its OLMo ends the process for want of a package
        raise InputError(f"mlx-lm needs another package for {name}") from None
    except (TypeError, ValueError, KeyError, AssertionError) as error:
        raise InputError(f"mlx-lm does not take the config of this {name}: {error}") from None


def _context(job: ExportJob, config: dict[str, Any]) -> int:
    """The most tokens for which mlx-lm computes the same. Many of its families have no window."""
    caches, limit = require("mlx_lm.models.cache", "mlx"), job.interface.task.token_limit
    kept = caches.make_prompt_cache(_empty_model(job.packed, copy.deepcopy(config)))
    has_window = any(isinstance(cache, caches.RotatingKVCache) for cache in kept)
    return limit if has_window else min(limit, sliding_window(job.packed) or limit)


def _shorten(config: dict[str, Any], context: int) -> None:
    """LongRoPE's scale is the ratio of two lengths' logarithms, which must stay the same."""
    if (config.get("rope_scaling") or {}).get("type") == "longrope":
        power = math.log(context, config["max_position_embeddings"])
        switch = "original_max_position_embeddings"
        config[switch] = round(config[switch] ** power)
    config["max_position_embeddings"] = context


def _rotating_as_mlx_lm(network: Any) -> Any:
    """It has LongRoPE's long factors at any length, and YaRN's ramp between whole dimensions."""
    network = float32_copy(network)
    for name, module in list(network.named_modules()):
        if (kind := getattr(module, "rope_type", None)) in ("longrope", "yarn"):
            rotation = module.config.rope_parameters
            if kind == "yarn":
                rotation["truncate"] = True
            else:
                rotation["short_factor"] = rotation["long_factor"]
            network.set_submodule(name, type(module)(module.config))
    return network


def _overhead(network: Any, state: dict[str, Tensor]) -> int:
    """The header, where a matrix is three tensors; unread zeros; latent attention's float half."""
    unread = unread_weights(network)
    state = {n: x for n, x in (state | unread).items() if not _LATER_EXPERT.search(n)}
    header = ((_RECORD_BYTES + len(n)) * (3 if x.dim() > 1 else 1) for n, x in state.items())
    zeros = (x.numel() * 3 // 8 if x.dim() > 1 else 2 * len(x) for x in unread.values())
    turned = (m for name, m in network.named_modules() if name.endswith(".kv_b_proj"))
    return sum(header) + sum(zeros) + sum(2 * float_matrix(module).numel() for module in turned)


class MlxRunner(CachedRunner):
    def __init__(self, path: Path) -> None:
        self.model, _, config = require("mlx_lm", "mlx").load(str(path), return_config=True)
        self._cache: Any = None
        config = config.get("text_config", config)
        positions = config.get("max_position_embeddings") or config.get("n_positions")
        super().__init__(
            max_seq_len=positions or DEFAULT_SEQ_LEN,
            vocab_size=config["vocab_size"],
            block=PREFILL_BLOCK,
        )
        mx, experts = require("mlx.core", "mlx"), require("mlx_lm.models.switch_layers", "mlx")
        for module in self.model.modules() if mx.default_device() == mx.cpu else ():
            if isinstance(module, experts.SwitchLinear):  # a CPU has no kernel for it in bfloat16
                module.set_dtype(mx.float32)

    def step(self, ids: Tensor, position: int) -> Tensor:
        mx = require("mlx.core", "mlx")
        if position == 0:
            self._cache = require("mlx_lm.models.cache", "mlx").make_prompt_cache(self.model)
        mx.disable_compile()  # on a CPU it starts a C++ compiler for each small function
        try:
            logits = self.model(mx.array(ids[None].numpy()), cache=self._cache)[0]
            return torch.tensor(np.array(logits.astype(mx.float32)))
        finally:
            mx.enable_compile()


class Mlx(Target):
    formats = FORMATS
    runtime = "MLX"
    folder = True
    carries = (Generation,)

    def refusal(self, job: ExportJob) -> str | None:
        if job.tokenizer is None:
            return "mlx_lm.load needs a tokenizer: pass tokenizer="
        try:
            _empty_model(job.packed, mlx_config(job.packed))
        except (InputError, MissingExtraError) as error:
            return str(error)
        return None

    def overhead(self, job: ExportJob) -> int:
        return _overhead(job.packed, job.packed.state_dict())

    def contents(self, job: ExportJob) -> Contents | None:
        """mlx-lm drops a model's media encoders, so they get no share of a size."""
        model: Any = job.packed
        if not job.is_causal or model.config.get_text_config() is model.config:
            return None
        text = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
        modules = dict(model.named_modules(remove_duplicate=False))
        owners = {name: modules[name.rpartition(".")[0]] for name in model.state_dict()}
        state = {name: x for name, x in model.state_dict().items() if owners[name] in text}
        matrices = {m: 2 * float_matrix(m).numel() for m in text if module_kind(m)}
        floats = (x for name, x in state.items() if owners[name] not in matrices or x.dim() == 1)
        weights = {id(x): x.numel() for module in text for x in module.parameters()}
        return Contents(
            overhead=_overhead(model, state) + sum(4 * x.numel() for x in floats),
            matrices=matrices,
            narrowed={},
            weights=sum(weights.values()),
            has_tied_twice=False,
        )

    def write(self, job: ExportJob, path: Path) -> dict[str, Any]:
        model: Any = job.packed
        config = mlx_config(model)
        arrays, settings = mlx_weights(model, lambda: _empty_model(model, copy.deepcopy(config)))
        if settings:
            usual = Counter(tuple(each.items()) for each in settings.values()).most_common(1)[0][0]
            config["quantization"] = {**dict(usual), "mode": "affine", **settings}
        details: dict[str, Any] = {"max_seq_len": (context := _context(job, config))}
        if context < job.interface.task.token_limit:
            _shorten(config.get("text_config", config), context)
            details["needs"] = f"texts of at most {context:,} tokens: mlx-lm has no window for it"
        write_json(path / "config.json", config)
        with (path / "model.safetensors").open("wb") as file:
            require("mlx.core", "mlx").save_safetensors(file, arrays, metadata={"format": "mlx"})
        (path / "generation_config.json").write_text(model.generation_config.to_json_string())
        job.tokenizer.save_pretrained(path)
        held = sum(table.nbytes for table in packed_tables(model).values())
        floats = sum(4 * parameter.numel() for parameter in model.parameters())
        floats += sum(zeros.numel() for zeros in unread_weights(model).values())
        grown = max(0, sum(array.nbytes for array in arrays.values()) - held - floats)
        return details | {"grown": grown}

    def loading_lines(self, job: ExportJob, path: Path) -> list[str]:
        return [
            "from mlx_lm import generate, load",
            f"model, tokenizer = load({json.dumps(str(path), ensure_ascii=False)})",
            'print(generate(model, tokenizer, "Once upon a time", max_tokens=40))',
        ]

    def matrices(self, path: Path) -> list[Matrix]:
        return list(stored_matrices(path))

    def open(self, path: Path, record: ExportRecord) -> MlxRunner:
        return MlxRunner(path)

    def open_for_check(self, path: Path, record: ExportRecord) -> MlxRunner:
        """In float32, since the rounding of bfloat16 would hide a small fault."""
        (runner := MlxRunner(path)).model.set_dtype(require("mlx.core", "mlx").float32)
        return runner

    def check(self, job: ExportJob, path: Path, record: ExportRecord) -> list[Check]:
        job = replace(job, packed=_rotating_as_mlx_lm(job.packed))
        checks = super().check(job, path, record)
        if grown := record.details["grown"]:
            finding = f"{grown:,} bytes over the packed model's"
            cause = "mlx-lm keeps some matrices as floats, or several at the widest of their widths"
            checks.append(Check("size", finding, "warned", cause))
        return checks

    def least_db(self, job: ExportJob) -> float:
        return 40  # some of its families approximate an activation function

    def round_like_runtime(self, job: ExportJob, model: nn.Module, record: ExportRecord) -> None:
        for module in model.modules():
            shift = type(module).__name__ in _SHIFTED_NORMS
            for parameter in module.parameters(recurse=False):
                parameter.data = (parameter.data + shift).bfloat16().float() - float(shift)

    def in_pytorch(self, job: ExportJob) -> None:
        """Nothing is traced: mlx-lm has its own code for each family."""
