"""Checks docs/reference/format.md and stored files with a decoder that follows the page alone."""

import json
import math
import re
import struct
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import embpack
from embpack.formats import format_from_spec
from embpack.nn.base import table_from_codes

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "format.md"
# Never regenerate these: they stand for the files that users have.
VERSION_1 = Path(__file__).parent / "fixtures" / "version1"
VERSION_2 = VERSION_1.with_name("version2")
TIER_BITS = (0, 1, 2, 3, 4, 5, 6, 8)


def read_float(stream, dtype):
    if dtype == "float16":
        return struct.unpack("<e", take(stream, 2))[0]
    return struct.unpack(
        "<f", b"\0\0" + take(stream, 2) if dtype == "bfloat16" else take(stream, 4)
    )[0]


def take(stream, count):
    return bytes(next(stream) for _ in range(count))


def read_integer(stream, count):
    return int.from_bytes(take(stream, count), "little")


def read_row(stream, *, bits, group_size, grid, scale_dtype, width, **_):
    size = width if group_size == "row" else group_size
    groups = range(math.ceil(width / size))
    codes = read_integer(stream, math.ceil(width * bits / 8))
    scales = [read_float(stream, scale_dtype) for _ in groups]
    offsets = [read_float(stream, scale_dtype) if grid == "offset" else 0 for _ in groups]
    implied = {"offset": 0, "symmetric": 2 ** (bits - 1), "centered": (2**bits - 1) / 2}
    zeros = [next(stream) if grid == "zero_point" else implied[grid] for _ in groups]
    return [
        ((codes >> j * bits) % 2**bits - zeros[j // size]) * scales[j // size] + offsets[j // size]
        for j in range(width)
    ]


def read_trellis_row(stream, *, bits, scale_dtype, width, **_):
    listed = re.search(r"```levels\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[1]
    positive = [int(level) for level in re.split(r"\d:", listed)[bits].split()]
    levels = sorted(positive + [-level for level in positive])
    codes = read_integer(stream, math.ceil(width * bits / 8))
    scale, u, row = read_float(stream, scale_dtype), [0, 0, 0], []
    for j in range(width):
        top, low = divmod((codes >> j * bits) % 2**bits, 2 ** (bits - 1))
        row.append(levels[4 * low + 2 * (top ^ u[-2] ^ u[-3]) + u[-1]] * scale)
        u.append(top)
    return row


def read_transform(stream, width, lean=False, has_mean=True, **_):
    mean = [read_float(stream, "float32") if has_mean else 0 for _ in range(width)]
    if not lean:
        return mean, *([read_float(stream, "float32") for _ in range(width)] for _ in range(2))
    words = [read_integer(stream, 2) for _ in range(width)]
    gain = [read_float(iter((word & ~1).to_bytes(2, "little")), "bfloat16") for word in words]
    return mean, gain, [-1 if word & 1 else 1 for word in words]


def hadamard(size):
    signs = [[(-1) ** (r & c).bit_count() for c in range(size)] for r in range(size)]
    return torch.tensor(signs) / math.sqrt(size)


def read_adaptive(stream, *, width, tier_rows, scale_dtype, codes="even", **others):
    rows = sum(tier_rows)
    starts = [[read_integer(stream, 8) for _ in range(8)] for _ in range(0, rows, 8192)]
    mean, gain, signs = torch.tensor(read_transform(stream, width, **others))
    entries = [divmod(read_integer(stream, 2), 8192) for _ in range(rows)]
    shared = {"group_size": "row", "grid": "centered", "scale_dtype": scale_dtype, "width": width}
    read = dict.fromkeys(range(7), read_trellis_row if codes == "trellis" else read_row)
    tiers = [
        [read.get(bits, read_row)(stream, bits=bits, **shared) for _ in range(count if bits else 0)]
        for bits, count in zip(TIER_BITS, tier_rows, strict=True)
    ]
    first = 2 ** int(math.log2(width))
    result = torch.zeros(rows, width)
    for i, (tier, place) in enumerate(entries):
        if tier:
            row = torch.tensor(tiers[tier][starts[i // 8192][tier] + place])
            row[:first] = row[:first] @ hadamard(first)
            row *= signs
            if first < width:
                last = min(first, 2 * 2 ** math.ceil(math.log2(width - first)))
                row[-last:] = row[-last:] @ hadamard(last)
            result[i] = row * gain + mean
    return result


def decode(data, fmt):
    if fmt["kind"] == "adaptive":
        return read_adaptive(iter(data.tolist()), **fmt)
    return torch.tensor([read_row(iter(row), **fmt) for row in data.tolist()])


@pytest.mark.parametrize("index", [0, 1, 2], ids=["packed", "adaptive", "trellis"])
def test_the_worked_examples(index):
    example = re.findall(r"```example\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[index]
    spec, lines, values = example.split("\n\n")
    data = bytearray.fromhex(" ".join(line.split("    ")[0] for line in lines.splitlines()))
    codes = torch.frombuffer(data, dtype=torch.uint8)
    table = table_from_codes(codes, format_from_spec(spec), torch.float32)
    for decoded in (table.dequantize(), decode(table.data, json.loads(spec))):
        torch.testing.assert_close(decoded, torch.tensor(json.loads(values)), atol=1e-4, rtol=0)


def test_the_page_describes_a_table_of_several_blocks():
    table = embpack.quantize(torch.randn(8300, 5), budget=8.5, tiers=(1, 3, 8))
    assert len(table.tiers) > 1
    torch.testing.assert_close(decode(table.data, json.loads(table.spec)), table.dequantize())


@pytest.mark.parametrize("kind", ["packed", "adaptive"])
def test_version_1_tables_open_and_mean_what_the_page_says(kind):
    path, expected = (
        VERSION_1 / f"{kind}.safetensors",
        load_file(VERSION_1 / "expected.safetensors"),
    )
    loaded = embpack.load(path)
    with safe_open(path, "pt") as file:
        for record in json.loads(file.metadata()["embpack"])["tables"]:
            (name,) = record["names"]
            table, values = (
                (loaded[name], expected[name]) if kind == "packed" else (loaded, expected[kind])
            )
            torch.testing.assert_close(table.dequantize(), values)
            torch.testing.assert_close(decode(file.get_tensor(name), record["format"]), values)


def test_version_2_tables_open_and_mean_what_the_page_says():
    path = VERSION_2 / "trellis.safetensors"
    loaded, expected = embpack.load(path), load_file(VERSION_2 / "expected.safetensors")
    with safe_open(path, "pt") as file:
        manifest = json.loads(file.metadata()["embpack"])
        for record in manifest["tables"]:
            (name,) = record["names"]
            for values in (
                loaded[name].dequantize(),
                decode(file.get_tensor(name), record["format"]),
            ):
                torch.testing.assert_close(values, expected[name])
    assert (manifest["version"], set(loaded)) == (2, {"with_mean", "without_mean"})


def test_version_3_tables_open_and_mean_what_llama_cpp_says():
    pytest.importorskip("gguf")
    folder = VERSION_1.with_name("version3")
    loaded = embpack.load(folder / "codebooks.safetensors")
    expected = load_file(folder / "expected.safetensors")  # by gguf.dequantize
    assert len(expected) == 5
    assert all(torch.equal(loaded[name].dequantize(), expected[name]) for name in expected)


@pytest.mark.parametrize(
    ("settings", "version"), [({"bits": 4}, 1), ({"budget": 6}, 2), ({"codes": "trellis"}, 2)]
)
def test_a_file_has_the_lowest_version_that_holds_it(settings, version, tmp_path):
    path = tmp_path / "table.safetensors"
    embpack.save(embpack.quantize(torch.randn(200, 64), **settings), path)
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["embpack"])["version"] == version


def test_a_version_1_model_folder_opens():
    logits = embpack.load(VERSION_1 / "model")(torch.tensor([[1, 20, 47]])).logits
    expected = load_file(VERSION_1 / "expected.safetensors")["model"]
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


def test_a_version_1_module_opens_with_its_activation_ranges():
    skeleton = nn.Sequential(nn.Embedding(12, 16), nn.Linear(16, 4))
    module = embpack.load(VERSION_1 / "module.safetensors", into=skeleton)
    expected = load_file(VERSION_1 / "expected.safetensors")["module"]
    assert module[1].act_out.zero_point == 99
    torch.testing.assert_close(module(torch.arange(12)), expected, atol=0.013, rtol=0)  # one step
