"""Quantizes tables that are larger than memory, from file to file."""

from embpack.streaming.pipeline import FileQuantization, stream_tables

__all__ = ["FileQuantization", "stream_tables"]
