"""Tables across processes, on torch.distributed."""

from embpack.distributed.serving import ShardedTable, load_sharded

__all__ = ["ShardedTable", "load_sharded"]
