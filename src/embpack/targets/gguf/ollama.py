"""A chat model's Modelfile, with which Ollama prompts it and stops it as transformers does.

Ollama runs Go templates, and not the Jinja that a model comes with. So the Jinja is run on
conversations of markers, and the text that it puts between them becomes the Go template.
"""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from embpack.errors import Error, InputError, refusing
from embpack.integrations.transformers.structure import outermost_models
from embpack.sources.credits import credits_of
from embpack.targets.base import ExportJob
from embpack.targets.files import MODELFILE, companion_folder
from embpack.targets.gguf.publishing import sampling_of
from embpack.targets.gguf.vocabulary import end_tokens

# Characters for private use enclose a marker. The tabs show whether a template trims a message.
_MESSAGE = re.compile("(\t?\ue000\\d+\ue001\t?)")
_SYSTEM = "\t\ue000system\ue001\t"
_FIELD = re.compile("(\t?\ue000system\ue001\t?|\ue000%.\ue001)")
_MARKED_DATES = "{% macro strftime_now(form) %}\ue002{{ form }}\ue003{% endmacro +%}"
_MONTHS = "January February March April May June July August September October November December"

# Ollama gives the date only as 2025-01-31.
_DATES = {
    "\ue000%Y\ue001": "{{ slice currentDate 0 4 }}",
    "\ue000%m\ue001": "{{ slice currentDate 5 7 }}",
    "\ue000%d\ue001": "{{ slice currentDate 8 10 }}",
    "\ue000%B\ue001": "{{ $month }}",
    "\ue000%b\ue001": "{{ slice $month 0 3 }}",
}
# Go's templates have no function that trims, so these look for the outermost bytes above a space.
_TRIM = """{{- define "@name@" }}{{ $from := -1 }}{{ $to := -1 }}
  {{- range $i := len . }}{{ if gt (index $ $i) 32 }}
    {{- if lt $from 0 }}{{ $from = $i }}{{ end }}{{ $to = $i }}
  {{- end }}{{ end }}
  {{- if ge $to 0 }}@kept@{{ end }}
{{- end }}"""
_TRIMS = {
    "strip": "{{ slice . $from $to }}{{ slice (slice . $to) 0 1 }}",
    "lstrip": "{{ slice . $from }}",
    "rstrip": "{{ slice . 0 $to }}{{ slice (slice . $to) 0 1 }}",
}
_MONTH = '{{- $month := "" }}{{ $m := slice currentDate 5 7 }}' + "".join(
    f'\n{{{{- if eq $m "{number:02}" }}}}{{{{ $month = "{name}" }}}}{{{{ end }}}}'
    for number, name in enumerate(_MONTHS.split(), 1)
)
# Ollama finds the tags around a model's reasoning by where a template has this field.
_THINKING = "{{- range .Messages }}{{ if false }}<think>{{ .Thinking }}</think>{{ end }}{{ end }}"
_TURNS = """{{- $system := false }}
{{- range .Messages }}{{ if eq .Role "system" }}{{ $system = true }}{{ end }}{{ end }}
{{- $direct := and .IsThinkSet (not .Think) }}
{{- $first := true }}{{ $answered := false }}
{{- range $i, $_ := .Messages }}
  {{- $last := eq (len (slice $.Messages $i)) 1 }}
  {{- if eq .Role "user" }}
    @user@
    {{- $first = false }}{{ $answered = false }}
  {{- else if and (eq .Role "assistant") @answers@ }}
    @assistant@
    {{- $first = false }}{{ $answered = true }}
  {{- end }}
{{- end }}
{{- if not $answered }}@end@{{ end }}"""

_PARAMETERS = {"repetition_penalty": "repeat_penalty"}


class _Case(NamedTuple):
    """What the text before a message may depend on. Each is a variable of the Go template."""

    system: bool  # there is a system message
    direct: bool  # the caller has turned thinking off
    first: bool = False
    last: bool = False


# By a role, or "end" for the text that asks for the answer: its Go text in each case.
_Pieces = dict[str, dict[_Case, str]]


def _date_fields(form: re.Match[str]) -> str:
    def field(match: re.Match[str]) -> str:
        marker = f"\ue000{match[0]}\ue001"
        return marker if marker in _DATES else datetime.now().strftime(match[0])

    return re.sub("%-?.", field, form[1])


def _applied(tokenizer: Any, messages: list[dict[str, str]], **options: Any) -> str:
    with refusing("its chat template fails", Exception):  # a template raises what it likes
        options["chat_template"] = _MARKED_DATES + tokenizer.get_chat_template()
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **options
        )
    return re.sub("\ue002(.*?)\ue003", _date_fields, text)


def _rendered(tokenizer: Any, roles: Sequence[str], case: _Case) -> str:
    turns = [{"role": role, "content": f"\t\ue000{i}\ue001\t"} for i, role in enumerate(roles)]
    options = {"enable_thinking": False} if case.direct else {}
    text = _applied(tokenizer, turns, **options)
    if not case.system:
        return text
    with suppress(Error):
        return _applied(tokenizer, [{"role": "system", "content": _SYSTEM}, *turns], **options)
    # It refuses a system message, as Gemma 2's does. The text then leads the first message.
    return _MESSAGE.sub(lambda match: f"{_SYSTEM}\n\n{match[0]}", text, count=1)


def _quoted(text: str) -> str:
    """As a string of Go's. A Modelfile would drop the characters that do not print."""
    known = {'"': '\\"', "\\": "\\\\", "\n": "\\n"}
    return "".join(known.get(c, c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)


def _content(marker: str, value: str) -> str:
    """Go for a message's text, trimmed on the sides where the marker was."""
    left, right = marker.startswith("\t"), marker.endswith("\t")
    if left and right:
        return f"{{{{ {value} }}}}"
    return f'{{{{ template "{"r" * left}{"l" * right}strip" {value} }}}}'


def _in_go(text: str) -> str:
    go = ""
    for part in filter(None, _FIELD.split(text)):
        if part.strip() == _SYSTEM.strip():
            go += _content(part, "$.System")
        else:
            go += _DATES.get(part) or f'{{{{ "{_quoted(part)}" }}}}'
    return go


def _filled(template: str, **slots: str) -> str:
    return re.sub(r"@(\w+)@", lambda match: slots[match[1]], template)


def _probe(
    tokenizer: Any, roles: Sequence[str], case: _Case, start: str
) -> Iterator[tuple[str, _Case, str]]:
    *parts, end = _MESSAGE.split(_rendered(tokenizer, roles, case).removeprefix(start))
    texts, markers = parts[::2], parts[1::2]
    if [int(marker.strip()[1:-1]) for marker in markers] != list(range(len(roles))):
        raise InputError("its chat template drops, repeats or reorders messages")
    for index, role in enumerate(roles):
        place = case._replace(first=index == 0, last=index == len(roles) - 1)
        yield role, place, _in_go(texts[index]) + _content(markers[index], ".Content")
    yield "end", case, _in_go(end)


def _pieces(tokenizer: Any, start: str) -> _Pieces:
    """`start` is the token that Ollama puts before every prompt by itself."""
    pieces: _Pieces = {"user": {}, "assistant": {}, "end": {}}
    for case in (_Case(*flags) for flags in product((False, True), repeat=2)):
        found = [*_probe(tokenizer, ["user"], case, start)]
        found += _probe(tokenizer, ["user", "assistant"] * 3 + ["user"], case, start)
        with suppress(Error):  # many templates want the user to speak first
            found += [*_probe(tokenizer, ["assistant", "user"], case, start)][:1]
        for role, place, text in found:
            if pieces[role].setdefault(place, text) != text:
                raise InputError("its chat template changes from one turn to the next")
    return pieces


def _branches(texts: Mapping[_Case, str], variables: Sequence[str] = _Case._fields) -> str:
    """Go that gives each case's text, and tests only the variables that matter."""
    if len(set(texts.values())) < 2:
        return next(iter(texts.values()), "")
    name, *others = variables
    yes, no = (
        _branches({case: t for case, t in texts.items() if getattr(case, name) == flag}, others)
        for flag in (True, False)
    )
    if yes == no or not (yes and no):
        return yes or no
    return f"{{{{ if ${name} }}}}{yes}\n    {{{{- else }}}}{no}{{{{ end }}}}"


def _start_token(tokenizer: Any) -> str:
    ids, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    return tokenizer.decode(ids[: ids.index(bare[0])])


def go_template(tokenizer: Any) -> str:
    """Refuses a chat template that is more than fixed text around each message."""
    pieces = _pieces(tokenizer, _start_token(tokenizer))
    slots = {role: "{{-" + (_branches(texts) or '{{ "" }}')[2:] for role, texts in pieces.items()}
    # Ollama cuts a long conversation at any message. An answer that may not lead is then dropped.
    slots["answers"] = "true" if any(c.first for c in pieces["assistant"]) else "(not $first)"
    turns = _filled(_TURNS, **slots)
    # Ollama turns thinking on wherever it knows the tags, so that must be the template's default.
    asked = [{"role": "user", "content": "a"}]
    is_default = _applied(tokenizer, asked) == _applied(tokenizer, asked, enable_thinking=True)
    thinks = is_default and "<think>" in tokenizer.get_chat_template()
    parts = [_filled(_TRIM, name=n, kept=kept) for n, kept in _TRIMS.items() if f'"{n}"' in turns]
    return "\n".join([*parts, *[_MONTH] * ("$month" in turns), *[_THINKING] * thinks, turns])


def _modelfile(model: Any, tokenizer: Any, path: Path) -> str:
    lines = [f'FROM "../{path.name}"', f'TEMPLATE """{go_template(tokenizer)}"""']
    stops = [tokenizer.decode([index]) for index in end_tokens(tokenizer, model)]
    strings = getattr(model.generation_config, "stop_strings", None) or []
    stops += [strings] if isinstance(strings, str) else strings
    lines += [f'PARAMETER stop "{text}"' for text in stops]
    sampling = {"repetition_penalty": 1.0} | sampling_of(model)  # Ollama's default is 1.1
    lines += [f"PARAMETER {_PARAMETERS.get(key, key)} {value}" for key, value in sampling.items()]
    credits = credits_of(model)
    if licence := credits.license_name or credits.license:
        lines.append(f'LICENSE "{licence}"')
    return "\n".join(lines) + "\n"


def write_modelfile(job: ExportJob, path: Path) -> list[str]:
    """Into the folder beside the GGUF file, if the model chats. Returns what to tell the user."""
    if not (job.is_causal and getattr(job.tokenizer, "chat_template", None)):
        return []
    try:
        text = _modelfile(outermost_models(job.packed)[0], job.tokenizer, path)
    except Error as error:
        return [f"It has no Modelfile for Ollama, since {error}."]
    (folder := companion_folder(path)).mkdir(exist_ok=True)
    (folder / MODELFILE).write_text(text, encoding="utf-8")
    command = shlex.join(["ollama", "create", "NAME", "-f", f"{folder.name}/{MODELFILE}"])
    return [f"For Ollama, run `{command}` in its folder."]
