"""What a folder in the hub's layout holds beside its graphs, and the lines that load it."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from embpack.integrations.sentence_transformers import (
    LATER_MODULES,
    is_cross_encoder,
    is_sentence_transformer,
)
from embpack.integrations.transformers.structure import GRANITE_LAYERS, outermost_models
from embpack.nn.swap import packed_tables
from embpack.sources.folders import own_processor_files
from embpack.targets.base import ExportJob
from embpack.targets.files import copy_beside, write_json
from embpack.targets.onnx.truncation import cut_length
from embpack.tasks.cache import has_state, layer_types
from embpack.tasks.encoder import TextEncoding, Vectors
from embpack.tasks.heads import Scores, takes_pairs
from embpack.tasks.sentence import SentenceVectors, default_prompt, output_limits
from embpack.tasks.tracing import PAST, STATES

# In the order in which several are joined.
_POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_DENSE_KEYS = {"in_features", "out_features", "bias", "activation_function"}
_SETTINGS = (
    "prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim", "max_active_dims"
)  # fmt: skip

# The generation settings that onnxruntime-genai has too.
_SEARCH = (
    "do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "num_beams",
    "length_penalty",
)  # fmt: skip

_OPTIMUM_CLASSES = {
    "text-generation": "CausalLM",
    "feature-extraction": "FeatureExtraction",
    "text-classification": "SequenceClassification",
    "token-classification": "TokenClassification",
    "question-answering": "QuestionAnswering",
    "fill-mask": "MaskedLM",
    "text2text-generation": "Seq2SeqLM",
    "automatic-speech-recognition": "SpeechSeq2Seq",
}


def later_modules(model: Any) -> list[tuple[str, Any]]:
    """Those after the transformer, with their classes' names. The loader runs them."""
    return [(type(module).__name__, module) for module in list(model)[1:]]


def pooling_modes(pooling: Any) -> list[str]:
    modes = pooling.pooling_mode
    return [modes] if isinstance(modes, str) else list(modes)


def _is_described(name: str, module: Any) -> bool:
    if name not in LATER_MODULES or not type(module).__module__.startswith(
        "sentence_transformers."
    ):
        return False
    config = module.get_config_dict()
    if name == "Pooling":
        modes = pooling_modes(module)
        if "cls" in modes and not module.include_prompt:  # 6 then pools the token after the prompt
            return False
        return modes == [mode for mode in _POOLINGS if mode in modes]
    ends = (config.pop(f"module_{end}_name", None) for end in ("input", "output"))
    is_on_vectors = set(ends) <= {None, "sentence_embedding"}
    return (
        is_on_vectors
        and not packed_tables(module)
        and (name != "Dense" or set(config) <= _DENSE_KEYS)
    )


def undescribed_part(model: Any) -> str | None:
    """What of the model `write_sentence_settings` cannot describe, if anything."""
    first = model[0]
    if len(outermost_models(model)) > 1 or not hasattr(first, "modality_config"):
        return f"{type(first).__name__} module"
    if set(first.modality_config) != {"text"}:
        return f"inputs of type {' and '.join(map(str, first.modality_config))}"
    if model.model_type == "CrossEncoder" and (model.default_prompt_name or len(model) > 1):
        return "prompt or later modules"
    for key in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
        if getattr(first, key, None):
            return key
    others = (name for name, module in later_modules(model) if not _is_described(name, module))
    return next((f"{name} module, as it is set up" for name in others), None)


def _save_module(name: str, module: Any, folder: Path) -> None:
    if name == "Normalize":
        return
    folder.mkdir()
    module.save(str(folder))
    config = module.get_config_dict()
    if "embedding_dimension" in config:
        config["word_embedding_dimension"] = config.pop("embedding_dimension")
    if name == "Pooling":
        del config["pooling_mode"]
        modes = pooling_modes(module)
        config |= {f"pooling_mode_{key}": mode in modes for mode, key in _POOLINGS.items()}
    write_json(folder / "config.json", {k: v for k, v in config.items() if "module_" not in k})


def write_sentence_settings(model: Any, folder: Path) -> None:
    """In the layout that all releases of sentence-transformers read.

    Its ONNX backend needs optimum, so it runs only in those before 6, which cannot read 6's layout.
    """
    is_sparse = model.model_type == "SparseEncoder"
    names, paths = ["MLMTransformer" if is_sparse else "Transformer"], [""]
    for name, module in later_modules(model):
        paths.append(f"{len(names)}_{name}")
        names.append(name)
        _save_module(name, module, folder / paths[-1])
    modules = []
    for index, (name, path) in enumerate(zip(names, paths, strict=True)):
        package = "sparse_encoder.models" if name.startswith(("MLM", "Splade")) else "models"
        kind = f"sentence_transformers.{package}.{name}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": kind})
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": model.max_seq_length})
    settings = {key: value for key in _SETTINGS if (value := getattr(model, key, None))}
    write_json(
        folder / "config_sentence_transformers.json", {"model_type": model.model_type} | settings
    )


def compact_vocabulary(text: str) -> bytes:
    """`tokenizer.json` without its indentation, which is half of what a browser would fetch."""
    return json.dumps(json.loads(text), ensure_ascii=False, separators=(",", ":")).encode()


def _write_tokenizer(tokenizer: Any, folder: Path, length: int | None) -> None:
    """Under the names that transformers 4 reads too, since optimum needs that release."""
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    if (vocabulary := folder / "tokenizer.json").exists():
        vocabulary.write_bytes(compact_vocabulary(vocabulary.read_text(encoding="utf-8")))
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config["tokenizer_class"] == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    for key in ("backend", "is_local", "local_files_only"):
        config.pop(key, None)
    config["model_input_names"] = tokenizer.model_input_names
    if length:  # the only limit that transformers.js reads
        config["model_max_length"] = length
    write_json(folder / "tokenizer_config.json", config)


def _config(job: ExportJob, model: Any, folder: Path) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string())
    config.pop("quantization_config", None)  # transformers would ask for embpack
    config |= {"architectures": [type(model).__name__], "dtype": "float32"}
    # "fp32" is transformers.js's name for the file that has no suffix.
    external = {file.name.removesuffix("_data"): 1 for file in folder.glob("onnx/*_data")}
    config["transformers.js_config"] = {"dtype": "fp32", "use_external_data_format": external}
    if job.is_causal:
        config["use_cache"] = True
        # Under its own name, transformers.js would look for the graphs of a model that sees.
        config["architectures"] = [
            type(model).__name__.replace("ConditionalGeneration", "CausalLM")
        ]
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = [GRANITE_LAYERS.get(kind, kind) for kind in config["layer_types"]]
    if is_cross_encoder(job.packed):
        activation = type(job.packed.activation_fn)
        name = f"{activation.__module__}.{activation.__name__}"
        config["sentence_transformers"] = {"activation_fn": name}
    return config


def _genai_config(job: ExportJob, graph: Any) -> dict[str, Any]:
    model: Any = job.packed
    config, settings = model.config.get_text_config(), model.generation_config
    shapes = {value.name: value.shape for value in graph.inputs}
    by_kind = {name.partition(".")[0]: shape for name, shape in shapes.items()}
    _, heads, _, width = by_kind.get(PAST, (1, 1, 1, 1))

    def token(name: str, default: Any) -> Any:
        ids = (
            getattr(owner, f"{name}_token_id", None) for owner in (settings, config, job.tokenizer)
        )
        return next((found for found in ids if found is not None), default)

    ends = token("eos", 0)
    decoder = {
        "filename": "onnx/model.onnx",
        "session_options": {"provider_options": []},
        "head_size": width,
        "hidden_size": config.hidden_size,
        "num_attention_heads": getattr(config, "num_attention_heads", heads),
        "num_key_value_heads": heads,
        "num_hidden_layers": max(int(name.split(".")[1]) for name in shapes if "." in name) + 1,
        "inputs": {name: name for name in shapes if "." not in name}
        | {f"past_{part}_names": f"past_key_values.%d.{part}" for part in ("key", "value")},
        "outputs": {"logits": "logits"}
        | {f"present_{part}_names": f"present.%d.{part}" for part in ("key", "value")},
    }
    states = [state for state in STATES if f"past_{state}" in by_kind]
    for state, known_as in zip(states, ("conv", "recurrent"), strict=False):
        decoder["inputs"][f"past_{known_as}_names"] = f"past_{state}.%d"
        decoder["outputs"][f"present_{known_as}_names"] = f"present_{state}.%d"
    if only_convolves := states == ["conv"]:
        decoder |= {"layer_types": layer_types(model), "conv_cache_size": by_kind["past_conv"][2]}
    search = {key: value for key in _SEARCH if (value := getattr(settings, key)) is not None}
    is_fused = any(node.op_type == "GroupQueryAttention" for node in graph)
    return {
        "model": {
            "type": "lfm2" if only_convolves else "decoder",
            "context_length": job.interface.task.token_limit,
            "vocab_size": graph.outputs[0].shape[-1],
            "bos_token_id": token("bos", 0),
            "eos_token_id": ends,
            "pad_token_id": token("pad", ends[0] if isinstance(ends, list) else ends),
            "decoder": decoder,
        },
        "search": search
        | {"max_length": job.interface.task.token_limit, "past_present_share_buffer": is_fused},
    }


def write_settings(job: ExportJob, folder: Path, graph: Any) -> None:
    """`graph` is the last of the folder's graphs, which are written already."""
    if job.tokenizer is not None:
        _write_tokenizer(job.tokenizer, folder, cut_length(job))
    for model in outermost_models(job.packed):  # a static model has none
        write_json(folder / "config.json", _config(job, model, folder))
        if not isinstance(job.interface, TextEncoding) and model.can_generate():
            settings = json.loads(model.generation_config.to_json_string())
            write_json(folder / "generation_config.json", settings | {"use_cache": True})
        copy_beside(folder, own_processor_files(model))
        if is_sentence_transformer(job.packed) and not is_cross_encoder(job.packed):
            write_sentence_settings(job.packed, folder)
    if job.is_causal:
        write_json(folder / "genai_config.json", _genai_config(job, graph))


def _js_model(place: str, name: str, texts: str, *options: str) -> list[str]:
    """Up to the `output` of the model's class `name` for `texts`."""
    options += ("padding: true", "truncation: true")
    return [
        f'import {{ AutoTokenizer, {name} }} from "@huggingface/transformers";',
        f"const tokenizer = await AutoTokenizer.from_pretrained({place});",
        f"const model = await {name}.from_pretrained({place});",
        f"const output = await model(tokenizer({texts}, {{ {', '.join(options)} }}));",
    ]


def _js_lines(job: ExportJob, folder: Path) -> list[str]:
    """transformers.js's pipelines take no pairs, and know no module after a transformer."""
    model: Any = job.packed
    place = json.dumps(folder.as_posix() if folder.is_absolute() else f"./{folder.as_posix()}")
    if isinstance(job.interface, SentenceVectors):
        prompt = default_prompt(model)
        texts = f"texts.map((text) => {json.dumps(prompt)} + text)" if prompt else "texts"
        lines = _js_model(place, "AutoModel", texts)
        return [*lines, "const vectors = output.sentence_embedding.tolist();"]
    config = outermost_models(model)[0].config
    if isinstance(job.interface, Scores) and (is_cross_encoder(model) or takes_pairs(config)):
        pairs = "passages.map(() => query)", "text_pair: passages"
        lines = _js_model(place, "AutoModelForSequenceClassification", *pairs)
        is_sigmoid = isinstance(getattr(model, "activation_fn", None), nn.Sigmoid)
        return [*lines, f"const scores = output.logits{'.sigmoid()' * is_sigmoid}.tolist();"]
    return [
        'import { pipeline } from "@huggingface/transformers";',
        f'const pipe = await pipeline("{job.interface.tag}", {place});',
    ]


def _sentence_lines(job: ExportJob, folder: Path) -> list[str]:
    model: Any = job.packed
    name = "SentenceTransformer" if isinstance(job.interface, Vectors) else "CrossEncoder"
    name = "SparseEncoder" if model.model_type == "SparseEncoder" else name
    options = "".join(f", {key}={value}" for key, value in output_limits(model).items() if value)
    lines = [
        f"from sentence_transformers import {name}",
        f'model = {name}({str(folder)!r}, backend="onnx"{options})',
    ]
    return lines if name == "SparseEncoder" else [*lines, "", *_js_lines(job, folder)]


def loader_lines(job: ExportJob, folder: Path) -> list[str]:
    """For each stock loader that takes the folder."""
    tag = job.interface.tag
    if tag not in _OPTIMUM_CLASSES or not outermost_models(job.packed):
        return []
    if is_sentence_transformer(job.packed):
        return _sentence_lines(job, folder)
    name, place = f"ORTModelFor{_OPTIMUM_CLASSES[tag]}", repr(str(folder))
    lines = [
        f"from optimum.onnxruntime import {name}",
        f'model = {name}.from_pretrained({place}, subfolder="onnx")',
    ]
    if job.is_causal:
        genai = ["import onnxruntime_genai", f"model = onnxruntime_genai.Model({place})"]
        lines = genai if has_state(job.packed) else [*lines, "", *genai]  # optimum feeds no state
    return [*lines, "", *_js_lines(job, folder)]
