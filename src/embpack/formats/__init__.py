"""What stored bytes mean. Nothing here picks them or computes with them."""

from embpack.formats.adaptive import CODES, TIER_BITS, AdaptiveFormat, Codes
from embpack.formats.packed import GRIDS, SCALE_DTYPES, Format, Grid, GroupSize, dtype_name
from embpack.formats.spec import AnyFormat, format_from_spec
from embpack.formats.transform import Transform

__all__ = [
    "CODES",
    "GRIDS",
    "SCALE_DTYPES",
    "TIER_BITS",
    "AdaptiveFormat",
    "AnyFormat",
    "Codes",
    "Format",
    "Grid",
    "GroupSize",
    "Transform",
    "dtype_name",
    "format_from_spec",
]
