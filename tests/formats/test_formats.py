import numpy as np
import pytest
import scipy.linalg
import torch

from embpack.formats import TIER_BITS, AdaptiveFormat, Format, Transform, format_from_spec
from embpack.formats.packing import pack_bits, unpack_bits
from embpack.formats.transform import rotate

FIELDS = {
    "bits": 4,
    "group_size": 32,
    "grid": "symmetric",
    "scale_dtype": torch.float16,
    "width": 50,
}


@pytest.mark.parametrize("bits", TIER_BITS[1:])
@pytest.mark.parametrize("width", [1, 3, 8, 50])
def test_codes_pack_as_numpys_little_endian_bit_stream(bits, width):
    codes = torch.randint(1 << bits, (4, width), dtype=torch.uint8)
    stream = np.unpackbits(codes.numpy()[..., None], axis=-1, bitorder="little")[..., :bits]
    packed = pack_bits(codes, bits)
    assert np.array_equal(packed, np.packbits(stream.reshape(4, -1), axis=1, bitorder="little"))
    assert torch.equal(unpack_bits(packed, bits, width), codes)


@pytest.mark.parametrize(("grid", "size"), [("symmetric", 29), ("zero_point", 31), ("offset", 33)])
def test_a_ragged_row_counts_every_byte(grid, size):
    assert Format(**FIELDS | {"grid": grid}).row_bytes == size


@pytest.mark.parametrize(
    "change",
    [
        {"bits": 7},
        {"bits": 4.0},
        {"group_size": 0},
        {"group_size": "rows"},
        {"grid": "nf4"},
        {"scale_dtype": torch.float64},
        {"width": 2**20 + 1},
    ],
)
def test_a_bad_field_is_named(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        Format(**FIELDS | change)


def test_specs_read_back():
    adaptive = AdaptiveFormat(
        width=9, tier_rows=(1, 0, 5, 0, 2, 0, 0, 3), scale_dtype=torch.bfloat16
    )
    for fmt in Format(**FIELDS), adaptive:
        assert format_from_spec(fmt.spec) == fmt


@pytest.mark.parametrize("spec", ["", "[]", "{}", '{"kind":"packed","scale_dtype":[]}', "[" * 9999])
def test_other_text_is_not_a_spec(spec):
    with pytest.raises(ValueError, match="format"):
        format_from_spec(spec)


def test_a_power_of_two_is_rotated_by_scipys_hadamard_matrix():
    expected = torch.tensor(scipy.linalg.hadamard(128) / 128**0.5, dtype=torch.float32)
    torch.testing.assert_close(rotate(torch.eye(128), torch.ones(128)), expected)


@pytest.mark.parametrize("width", [1, 2, 3, 50, 65, 172, 576])
def test_the_transform_inverts_and_transposes_at_any_width(width):
    transform = Transform(torch.randn(width), torch.rand(width) + 0.5, torch.randn(width).sign())
    rows, x = torch.randn(5, width), torch.randn(2, width)
    coded = transform.code(rows)
    torch.testing.assert_close(transform.mean + transform.restore(coded), rows)
    products = x @ (rows - transform.mean).T
    torch.testing.assert_close(transform.project(x) @ coded.T, products, atol=1e-3, rtol=1e-4)
