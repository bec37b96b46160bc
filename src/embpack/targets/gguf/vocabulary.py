"""A transformers tokenizer as the metadata from which llama.cpp rebuilds it."""

import base64
import json
import re
from typing import Any, NoReturn

from embpack.errors import InputError, option
from embpack.targets.gguf.families import Keys

Spec = dict[str, Any]  # tokenizer.json, or a step in it

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
SPACE = "▁"

_SHORT_FORMS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_SHORT_FORMS}|{_LEAD}\p{{L}}+|"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+@|{_LEAD}{_UPPER}+{_LOWER}*@|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_WITH_MARKS = (
    _WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+") + r"\p{N}" + _REST.replace(r"\p{L}", r"\p{L}\p{M}")
)
_REST_WITH_SLASH = _REST.replace(r"[\r\n]*", r"[\r\n/]*")
# llama.cpp does not read a text-splitting rule from the file, only the name of one that it knows.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
    (_WITH_MARKS,): "qwen35",
    (_CASED_WORDS.replace("@", "") + r"\p{N}" + _REST_WITH_SLASH,): "tekken",
    (_CASED_WORDS.replace("@", f"{_SHORT_FORMS}?") + r"\p{N}{1,3}" + _REST_WITH_SLASH,): "gpt-4o",
}
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_NEVER_MERGED = -1e9
# A file names three tokens that end a text. llama.cpp stops at these too, by their spelling.
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
_KNOWN_ENDS = (
    "<|endoftext|>",
    "<|im_end|>",
    "<|end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<turn|>",
    "<|return|>",
    "<|call|>",
)
# Gemma 4's marks of thoughts and tool calls, which llama.cpp must print to parse them.
_PRINTED = re.compile(r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_\w+)\|>')


def refuse_writing_whole(problem: str) -> NoReturn:
    raise InputError(
        f"{problem}: convert the float model with llama.cpp's own converter, and give that file as "
        + option("into", "FLOAT.gguf")
    )


def steps_of(stage: Spec | None) -> list[Spec]:
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    inner = stage.get("normalizers") or stage.get("pretokenizers") or ()
    return [step for each in inner for step in steps_of(each)]


def _only_steps(spec: Spec, *allowed: str) -> dict[str, Spec]:
    """The steps that prepare a text, by type. Those with a pattern may only concern spaces."""
    steps = steps_of(spec["normalizer"])
    steps += [] if "ByteLevel" in allowed else steps_of(spec["pre_tokenizer"])
    for step in steps:
        patterns = set(step.get("pattern", {}).values())
        if step["type"] not in allowed or not patterns <= {" ", " {2,}"}:
            raise InputError(
                f"this tokenizer has a {step['type']} step that llama.cpp lacks, so the file would "
                "turn text into other ids; target onnx or mlx keeps the tokenizer as it is"
            )
    return {step["type"]: step for step in steps}


def _byte_level(spec: Spec, tokens: list[str], tokenizer: Any) -> Keys:
    _only_steps(spec, "NFC", "ByteLevel")
    rules = []
    for step in steps_of(spec["pre_tokenizer"]):
        if step.get("add_prefix_space") or step.get("individual_digits") is False:
            rules.append("unknown")
        elif step["type"] == "Split":
            rules.append(step["pattern"].get("Regex"))
        elif step.get("use_regex", True):
            rules.append(step["type"])
    if (splitter := _SPLITTERS.get(tuple(rules))) is None:
        refuse_writing_whole("this tokenizer splits text in a way that has no name here")
    if splitter == "llama-bpe" and not spec["model"]["ignore_merges"]:
        splitter = "smaug-bpe"  # the same rule, without looking whole words up first
    if not (merges := [" ".join(pair) for pair in spec["model"]["merges"]]):
        raise InputError("llama.cpp does not open a BPE tokenizer that has no merges")
    return {"tokenizer_model": "gpt2", "tokenizer_pre": splitter, "token_merges": merges}


def _sentencepiece(spec: Spec, tokens: list[str], tokenizer: Any) -> Keys:
    """llama.cpp joins the pair whose result scores highest, which is the earliest merge."""
    _only_steps(spec, "Prepend", "Replace", "Metaspace", "Split")
    merges = reversed(list(enumerate(spec["model"]["merges"])))
    scores = {left + right: -float(rank) for rank, (left, right) in merges}
    return {
        "tokenizer_model": "llama",
        "token_scores": [scores.get(token, _NEVER_MERGED) for token in tokens],
        "add_space_prefix": tokenizer.tokenize("a")[0].startswith(SPACE),
    }


def _unigram(spec: Spec, tokens: list[str], tokenizer: Any) -> Keys:
    steps = _only_steps(spec, "Precompiled", "Replace", "Strip", "WhitespaceSplit", "Metaspace")
    scores = dict(spec["model"]["vocab"])
    rules = steps.get("Precompiled", {}).get("precompiled_charsmap") or ""
    return {
        "tokenizer_model": "t5",
        "token_scores": [scores.get(token, 0.0) for token in tokens],
        "add_space_prefix": tokenizer.tokenize("a")[0].startswith(SPACE),
        "remove_extra_whitespaces": tokenizer.tokenize("a  a") == tokenizer.tokenize("a a"),
        "precompiled_charsmap": base64.b64decode(rules) or None,
    }


def _wordpiece(spec: Spec, tokens: list[str], tokenizer: Any) -> Keys:
    """llama.cpp marks the pieces that start a word, where BERT marks the others."""
    _only_steps(spec, "BertNormalizer", "BertPreTokenizer")
    if tokenizer.backend_tokenizer.normalizer is None or (
        tokenizer.backend_tokenizer.normalizer.normalize_str("É") != "e"
    ):
        raise InputError(
            "llama.cpp's WordPiece always drops case and accents, and this tokenizer keeps them; "
            "target onnx keeps the tokenizer as it is"
        )
    added = {token["content"] for token in spec["added_tokens"]}
    mark = spec["model"]["continuing_subword_prefix"]

    def respelled(token: str) -> str:
        continues = token.startswith(mark) and token != mark
        return token.removeprefix(mark) if continues else SPACE + token

    pieces = [token if token in added else respelled(token) for token in tokens]
    return {"tokenizer_model": "bert", "token_list": pieces, "sep_token_id": tokenizer.sep_token_id}


def _tokens_and_types(spec: Spec, unknown: int | None, rows: int) -> tuple[list[str], list[int]]:
    vocabulary, has_bytes = spec["model"]["vocab"], spec["model"].get("byte_fallback")
    if isinstance(vocabulary, list):
        vocabulary = {text: index for index, (text, _) in enumerate(vocabulary)}
    entries = {
        index: (text, _BYTE if has_bytes and _BYTE_TOKEN.fullmatch(text) else _NORMAL)
        for text, index in vocabulary.items()
    }
    for added in spec["added_tokens"]:
        text = added["content"]
        # llama.cpp would print a user-defined token's marks, not the spaces that they stand for.
        is_hidden = added["special"] and not _PRINTED.fullmatch(text)
        kind = _CONTROL if is_hidden else _NORMAL if SPACE in text else _USER_DEFINED
        is_unknown = added["id"] == unknown and (has_bytes or spec["model"]["type"] != "BPE")
        entries[added["id"]] = text, _UNKNOWN if is_unknown else kind
    # Some tokenizers add a token, such as Gemma's for an image, that the model has no row for.
    if max(vocabulary.values()) >= rows:
        raise InputError(f"the tokenizer has ids up to {max(entries)}, but the table {rows} rows")
    listed = [entries.get(index, (f"[PAD{index}]", _UNUSED)) for index in range(rows)]
    return [text for text, _ in listed], [kind for _, kind in listed]


def _configured(network: Any, key: str) -> list[int]:
    """As `generate` reads it: from the generation settings, or else the config."""
    sources = getattr(network, "generation_config", None), network.config.get_text_config()
    values = (getattr(source, key, None) for source in sources)
    found: Any = next((value for value in values if value is not None), [])
    return [found] if isinstance(found, int) else list(found)


def end_tokens(tokenizer: Any, network: Any) -> list[int]:
    generated = _configured(network, "eos_token_id") if network.can_generate() else []
    return _with_rows(network, tokenizer.eos_token_id, *generated)


def _with_rows(network: Any, *ids: int | None) -> list[int]:
    rows = network.config.get_text_config().vocab_size
    return [index for index in dict.fromkeys(ids) if index is not None and 0 <= index < rows]


def _special_keys(tokenizer: Any, network: Any, tokens: list[str]) -> Keys:
    ids, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    start = ids.index(bare[0])
    before, after = ids[:start], ids[start + len(bare) :]
    if max(len(before), len(after)) > 1:
        raise InputError("llama.cpp adds at most one special token on each side of a text")
    if not (ends := _with_rows(network, *after, *end_tokens(tokenizer, network))):
        raise InputError("llama.cpp would stop at an arbitrary token: set the model's eos_token_id")
    if len(ends) > len(_END_KEYS):
        ends = [ends[0], *(index for index in ends[1:] if tokens[index] not in _KNOWN_ENDS)]
    if len(ends) > len(_END_KEYS):
        raise InputError(f"a GGUF file names three tokens that end a text; this model has {ends}")
    starts = *before, tokenizer.bos_token_id, *_configured(network, "bos_token_id"), *ends
    keys: Keys = {"add_bos_token": bool(before), "add_eos_token": bool(after)}
    keys["bos_token_id"] = _with_rows(network, *starts)[0]
    for key in ("unk_token_id", "pad_token_id"):
        keys[key] = next(iter(_with_rows(network, getattr(tokenizer, key))), None)
    return keys | dict(zip(_END_KEYS, ends, strict=False))


def pair_keys(tokenizer: Any, config: Any) -> Keys:
    """llama-server ends a query and a document as it does a text, and may put a token between."""
    types = tokenizer("a", "a").get("token_type_ids", ())
    if any(types) and getattr(config, "type_vocab_size", 1) > 1:
        raise InputError(
            "this reranker tells a document from its query by token types, and llama.cpp has one "
            "for both, so it would rank otherwise; target onnx carries that"
        )
    alone = tokenizer.encode("a")
    pair, second = tokenizer.encode("a", "a"), alone[1:]
    if len(alone) < 3 or pair not in (alone + second, [*alone, alone[-1], *second]):
        raise InputError("llama-server would join a query and a document otherwise than the model")
    return {"add_sep_token": pair != alone + second, "sep_token_id": alone[-1]}


def vocabulary_keys(tokenizer: Any, network: Any) -> Keys:
    """Raises InputError for a tokenizer that llama.cpp cannot rebuild."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or (spec := json.loads(backend.to_str()))["model"]["type"] == "WordLevel":
        refuse_writing_whole("only a BPE, Unigram or WordPiece tokenizer.json is written")
    rows, model = network.config.get_text_config().vocab_size, spec["model"]
    tokens, types = _tokens_and_types(spec, tokenizer.unk_token_id, rows)
    bpe = _sentencepiece if model.get("byte_fallback") else _byte_level
    describe = {"BPE": bpe, "Unigram": _unigram, "WordPiece": _wordpiece}[model["type"]]
    templates = tokenizer.chat_template or None
    if isinstance(templates, dict):
        templates = [{"name": name, "template": text} for name, text in templates.items()]
    keys = {"token_list": tokens, "token_types": types, "chat_template": templates}
    return keys | describe(spec, tokens, tokenizer) | _special_keys(tokenizer, network, tokens)
