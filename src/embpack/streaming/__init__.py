"""Quantizes tables that are larger than memory, from file to file."""

from embpack.streaming.pipeline import Request, stream_tables

__all__ = ["Request", "stream_tables"]
