"""Sizes in words."""


def format_bytes(count: int) -> str:
    """Decimal units, as disks and downloads use: "15.0 MB"."""
    for unit, size in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
