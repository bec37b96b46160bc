"""Runners turn tokens into logits, or texts into vectors."""

from embpack.evaluation.runners.cached import CachedRunner
from embpack.evaluation.runners.protocols import (
    InfillRunner,
    LogitsRunner,
    Runner,
    Subject,
    VectorRunner,
)

__all__ = ["CachedRunner", "InfillRunner", "LogitsRunner", "Runner", "Subject", "VectorRunner"]
