"""Finds a model's tables and their ties, plans, fits, swaps and reports."""

from embpack.surgery.swap import packed_tables, swap_tables

__all__ = ["packed_tables", "swap_tables"]
