"""Carries packed models into other runtimes: one captured graph, and a lowering for each target."""

from embpack.exporters.entry import EXPORTERS, export

__all__ = ["EXPORTERS", "export"]
