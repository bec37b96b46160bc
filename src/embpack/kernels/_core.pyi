from typing import Any

# The binding is in csrc/binding.cpp, and only cpu.py and backends.py call it.
def __getattr__(name: str) -> Any: ...
