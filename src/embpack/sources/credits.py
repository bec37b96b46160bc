"""What a model's source says of itself, for whoever publishes a copy: name, licence, languages."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from embpack.errors import Error
from embpack.sources import hub
from embpack.sources.folders import vocabulary_map
from embpack.sources.opening import Origin, origin_of

CARD_FILE = "README.md"
LICENCE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md")


@dataclass(frozen=True, kw_only=True)
class Credits:
    """The fields after `name` are those of a card on the hub."""

    name: str | None = None  # without its owner or its folders
    base_model: str | None = None  # if it is on the hub
    license: str | None = None
    license_name: str | None = None
    license_link: str | None = None
    language: list[str] = field(default_factory=list)


def _first_origin(model: Any) -> Origin | None:
    """A trimmed model's folder has no card, so it stands for the whole model."""
    with suppress(Error):
        if (ids := vocabulary_map(model)) and ids.source:
            return Origin(ids.source, revision=ids.source_revision)
    return origin_of(model)


def _find(origin: Origin | None, name: str) -> Path | None:
    """A source that is out of reach costs no export. Its card then says what is not known."""
    with suppress(Error):
        return hub.find_file(origin.name, name, revision=origin.revision) if origin else None
    return None


def _front_matter(card: Path | None) -> dict[str, Any]:
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    with suppress(ValueError, YAMLError):
        return (metadata_load(card) if card else None) or {}
    return {}


def _words(value: Any) -> list[str]:
    """YAML reads Norwegian's code as false."""
    values = value if isinstance(value, list) else [value]
    return ["no" if v is False else " ".join(str(v).split()) for v in values if v not in (None, "")]


def credits_of(model: Any) -> Credits:
    if (origin := _first_origin(model)) is None:
        return Credits()
    stated = _front_matter(_find(origin, CARD_FILE))
    keys = ("license", "license_name", "license_link")
    return Credits(
        name=Path(origin.name).absolute().name,
        base_model=hub.public_name(origin.name),
        language=_words(stated.get("language")),
        **{key: " AND ".join(_words(stated.get(key))) or None for key in keys},
    )


def licence_files(model: Any) -> dict[str, Path]:
    """Many licences ask that their text goes with every copy."""
    origin = _first_origin(model)
    return {name: file for name in LICENCE_FILES if (file := _find(origin, name))}
