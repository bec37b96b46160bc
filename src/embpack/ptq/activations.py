"""Pickles of converted models name these by this module."""

from embpack.nn.activations import (
    ChannelQuantizer,
    DynamicQuantizer,
    StaticQuantizer,
    _round_input,
    _round_output,
)

__all__ = [
    "ChannelQuantizer",
    "DynamicQuantizer",
    "StaticQuantizer",
    "_round_input",
    "_round_output",
]
