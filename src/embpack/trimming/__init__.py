"""Drops the tokens that a product never uses, from a float model and its tokenizer."""

from embpack.trimming.flow import Trimmed, trim

__all__ = ["Trimmed", "trim"]
