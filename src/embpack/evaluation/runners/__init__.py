"""Runners for exported files. A PyTorch model's runner comes from its kind."""

from embpack.evaluation.runners.files import Subject
from embpack.model.runners import CachedRunner, InfillRunner, LogitsRunner, Runner, VectorRunner

__all__ = ["CachedRunner", "InfillRunner", "LogitsRunner", "Runner", "Subject", "VectorRunner"]
