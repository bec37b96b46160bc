"""Tables: stored bytes, their format, and the three things that they compute."""

from embpack.tables.adaptive import AdaptiveTable
from embpack.tables.base import Table
from embpack.tables.collection import TableCollection
from embpack.tables.factory import make_table
from embpack.tables.packed import PackedTable, from_fused

__all__ = ["AdaptiveTable", "PackedTable", "Table", "TableCollection", "from_fused", "make_table"]
