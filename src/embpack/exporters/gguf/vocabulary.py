"""A transformers tokenizer as the metadata from which llama.cpp rebuilds it."""

import json
import re
from typing import Any, NoReturn

from embpack.errors import InputError, option
from embpack.extras import require

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp does not read a text-splitting rule from the file, only the name of one that it knows.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
}
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_NEVER_MERGED = -1e9


def refuse_writing_whole(problem: str) -> NoReturn:
    raise InputError(
        f"{problem}: convert the float model with llama.cpp's own converter, "
        f"then export with {option('into', 'EXISTING.gguf')}"
    )


def _splitter(spec: dict[str, Any]) -> str:
    stage, rules = spec["pre_tokenizer"] or {"pretokenizers": []}, []
    for step in stage.get("pretokenizers", [stage]):
        if step.get("add_prefix_space") or step.get("individual_digits") is False:
            rules.append("unknown")
        elif step["type"] == "Split":
            rules.append(step["pattern"].get("Regex"))
        elif step.get("use_regex", True):
            rules.append(step["type"])
    if tuple(rules) not in _SPLITTERS:
        refuse_writing_whole("this tokenizer splits text in a way that has no name here")
    return _SPLITTERS[tuple(rules)]


def _tokens_and_types(
    spec: dict[str, Any], unknown: int | None, rows: int
) -> tuple[list[str], list[int]]:
    kinds = require("gguf", "gguf").TokenType
    entries = {
        index: (text, kinds.BYTE if _BYTE.fullmatch(text) else kinds.NORMAL)
        for text, index in spec["model"]["vocab"].items()
    }
    for added in spec["added_tokens"]:
        kind = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
        entries[added["id"]] = added["content"], kinds.UNKNOWN if added["id"] == unknown else kind
    if max(entries) >= rows:
        raise InputError(f"the tokenizer has ids up to {max(entries)}, but the table {rows} rows")
    listed = [entries.get(index, (f"[PAD{index}]", kinds.UNUSED)) for index in range(rows)]
    return [text for text, _ in listed], [int(kind) for _, kind in listed]


def _add_sentencepiece(
    writer: Any, tokenizer: Any, spec: dict[str, Any], tokens: list[str]
) -> None:
    """llama.cpp joins the pair whose result scores highest, which is the earliest merge."""
    merges = reversed(list(enumerate(spec["model"]["merges"])))
    scores = {left + right: -float(rank) for rank, (left, right) in merges}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([scores.get(token, _NEVER_MERGED) for token in tokens])
    writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))


def _add_special_tokens(writer: Any, tokenizer: Any) -> None:
    for role in ("bos", "eos", "unk", "pad"):
        if (index := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(index)
    ids, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    writer.add_add_bos_token(ids[0] != bare[0])
    writer.add_add_eos_token(ids[-1] != bare[-1])
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())


def add_vocabulary(writer: Any, tokenizer: Any, rows: int) -> None:
    """Byte-level BPE, as in Llama 3 and SmolLM2, or SentencePiece BPE, as in Llama 2."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    spec = None if backend is None else json.loads(backend.to_str())
    if spec is None or spec["model"]["type"] != "BPE":
        refuse_writing_whole("only a BPE tokenizer with a tokenizer.json is written")
    sentencepiece = spec["model"]["byte_fallback"]
    tokens, types = _tokens_and_types(spec, tokenizer.unk_token_id if sentencepiece else None, rows)
    if sentencepiece:
        _add_sentencepiece(writer, tokenizer, spec, tokens)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitter(spec))
        writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_special_tokens(writer, tokenizer)
