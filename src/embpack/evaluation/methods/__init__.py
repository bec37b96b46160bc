"""Methods say what is measured. Importing one registers it."""

from embpack.evaluation.methods import (
    answers,
    layers,
    media,
    perplexity,
    prompt,
    similarity,
    sqnr,
    tasks,
    vocabulary,
)

__all__ = [
    "answers",
    "layers",
    "media",
    "perplexity",
    "prompt",
    "similarity",
    "sqnr",
    "tasks",
    "vocabulary",
]
