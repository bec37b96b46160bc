"""The exchange with PyTorch's rowwise operators, which serve as the oracle."""

import pytest
import torch

import embpack


def rowwise(bits, operation):
    return getattr(
        torch.ops.quantized, f"embedding_bag_{'byte' if bits == 8 else f'{bits}bit'}_{operation}"
    )


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_pytorchs_bytes_come_in_and_go_out_unchanged(bits):
    fused = rowwise(bits, "prepack")(torch.randn(30, 64))
    table = embpack.from_fused(fused, bits=bits)
    assert table.shape == (30, 64)
    assert table.to_fused().data_ptr() == fused.data_ptr()
    torch.testing.assert_close(
        table.dequantize(), rowwise(bits, "unpack")(fused), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_pytorch_pools_our_rows(bits):
    table = embpack.quantize(torch.randn(30, 64), bits=bits, group_size="row")
    ids, offsets = torch.randint(30, (20,)), torch.tensor([0, 4, 4, 11])
    theirs = rowwise(bits, "rowwise_offsets")(table.to_fused(), ids, offsets)
    torch.testing.assert_close(table.bag(ids, offsets, mode="sum"), theirs, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("width", "settings", "remedy"),
    [
        (3, {"bits": 4, "group_size": "row"}, "multiple of 2"),
        (50, {"bits": 2, "group_size": "row"}, "multiple of 4"),
        (64, {"bits": 4, "group_size": 32}, 'group_size="row"'),
        (64, {"bits": 3, "group_size": "row"}, "bits=4"),
        (64, {"bits": 4, "group_size": "row", "scale_dtype": torch.float32}, "torch.float16"),
    ],
)
def test_what_pytorch_cannot_read_is_refused_with_the_remedy(width, settings, remedy):
    with pytest.raises(ValueError, match=remedy):
        embpack.quantize(torch.randn(4, width), **settings).to_fused()


def test_what_is_not_fused_rows_is_refused():
    rows = torch.zeros(4, 36, dtype=torch.uint8)
    for bad, bits in (rows.float(), 4), (rows[0], 4), (rows[:, :8], 8), (rows, 3):
        with pytest.raises(ValueError, match="fused"):
            embpack.from_fused(bad, bits=bits)
