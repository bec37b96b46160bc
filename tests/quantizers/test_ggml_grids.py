import pytest
import torch
from torch.nn import functional

import embpack
from embpack import kernels
from embpack.formats.packed import GGML_GRIDS, GGML_TYPES
from embpack.quantizers import Settings, Statistics, fit
from embpack.targets.gguf.blocks import encode_table

gguf = pytest.importorskip("gguf")

TYPES = {kind.name: layout._asdict() for layout, kind in GGML_TYPES.items()}
NEW = [name for name, layout in TYPES.items() if layout["grid"] in GGML_GRIDS]
# The squared error of ggml_quantize_chunk (build 9222) on 256 x 1024 unit Gaussians.
GGML_ERRORS = {
    "IQ4_NL": 0.0058,
    "IQ4_XS": 0.00589,
    "Q2_K": 0.0887,
    "Q3_K": 0.0228,
    "Q4_K": 0.00513,
    "Q5_K": 0.00131,
    "Q6_K": 0.000315,
    # These types need an importance matrix, and were given ones.
    "IQ2_XXS": 0.1184,
    "IQ2_XS": 0.0898,
    "IQ2_S": 0.062,
    "IQ3_XXS": 0.0331,
    "IQ3_S": 0.0188,
}


def gaussian(rows=24, width=512, seed=0):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


def awkward():
    weight = gaussian() * 0.02
    weight[0], weight[1], weight[2, 3], weight[3, :256], weight[4] = 0, 0.5, 40, 0, weight[4].abs()
    return weight


@pytest.mark.parametrize("name", TYPES)
def test_gguf_decodes_the_same_values_from_as_many_bytes(name):
    table = embpack.quantize(awkward(), **TYPES[name], target="gguf")
    data, kind = encode_table("table", table)
    theirs = gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[kind])
    assert (kind, data.shape) == (name, table.data.shape)
    with kernels.use_instruction_set("reference"):
        assert torch.equal(table.dequantize(), torch.tensor(theirs))
    errors = (table.dequantize() - awkward()).norm(dim=1)
    errors[2] *= not table.format.codebook  # it has no level near zero for a spike's neighbours
    assert (errors <= awkward().norm(dim=1) * 1.8 / 2**table.format.bits).all()


@pytest.mark.parametrize("name", NEW)
def test_the_search_is_as_good_as_ggmls(name):
    weight = gaussian(64, 1024)
    errors = embpack.quantize(weight, **TYPES[name]).dequantize() - weight
    assert errors.square().mean() < 1.02 * GGML_ERRORS[name]


@pytest.mark.parametrize("name", NEW)
def test_calibration_keeps_products_closer(name):
    weight, inputs = gaussian(), gaussian(2048, 32, seed=1) @ gaussian(32, seed=2)
    inputs += gaussian(2048, seed=3)
    statistics = Statistics(hessian=inputs.T @ inputs / len(inputs))
    fitted, plain = (fit(weight, Settings(**TYPES[name]), each) for each in (statistics, None))
    errors = [
        (inputs @ (table.dequantize() - weight).T).square().mean() for table in (fitted, plain)
    ]
    assert errors[0] < 0.2 * errors[1]


@pytest.mark.parametrize("name", NEW)
def test_kernels_files_and_updates(name, tmp_path):
    table = embpack.quantize(gaussian(), **TYPES[name])
    with kernels.use_instruction_set("reference"):
        values = table.dequantize()
    ids, x = torch.tensor([[3, 0, 23], [7, 7, 1]]), gaussian(3, seed=1)
    torch.testing.assert_close(table.lookup(ids), values[ids])
    torch.testing.assert_close(table.bag(ids), functional.embedding_bag(ids, values))
    torch.testing.assert_close(table.linear(x), x @ values.T, atol=1e-4, rtol=0)
    with pytest.raises(IndexError, match="id 24"):
        table.lookup(torch.tensor([24]))
    embpack.save(table, tmp_path / "table.safetensors")
    assert (
        b'\\"version\\":%d' % (3 if table.format.codebook else 2)
        in (tmp_path / "table.safetensors").read_bytes()
    )
    loaded = embpack.load(tmp_path / "table.safetensors")
    embpack.update(loaded, [0], gaussian()[5:6])
    assert torch.equal(loaded.data, table.data[[5, *range(1, 24)]])


def test_a_target_picks_the_grid_and_a_wrong_layout_is_named():
    for bits, name in [(2, "Q2_K"), (3, "Q3_K"), (4, "Q4_0"), (5, "Q5_0"), (6, "Q6_K")]:
        assert encode_table("", embpack.quantize(gaussian(), bits=bits, target="gguf")).type == name
    for width, settings, message in [
        (576, {"grid": "nested"}, "divides by 256, got 576"),
        (576, {"bits": 6, "target": "gguf"}, "width divides by 256"),
        (256, {"grid": "nested", "bits": 4}, "3 bits in groups of 16 or 6 bits"),
        (256, {"grid": "nonlinear", "target": "onnx"}, "suits target onnx"),
    ]:
        with pytest.raises(ValueError, match=message):
            embpack.quantize(gaussian(width=width), **settings)
