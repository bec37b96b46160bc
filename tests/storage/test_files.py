import json
import resource
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import embpack
from embpack.formats import Format
from embpack.nn.swap import packed_tables
from embpack.storage import table_file_metadata


@pytest.fixture(params=[{"bits": 3}, {"budget": 4.0}], ids=["packed", "adaptive"])
def table(request):
    return embpack.quantize(torch.randn(300, 50).bfloat16(), **request.param)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def same(a, b):
    return (type(a), a.format, a.dtype) == (type(b), b.format, b.dtype) and torch.equal(
        a.data, b.data
    )


def file_mapped_at(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= address < stop:
            return line.split()[-1]
    return None


def test_a_table_comes_back_the_same(table, path):
    embpack.save(table, path)
    first = path.read_bytes()
    assert same(embpack.load(str(path)), table)
    assert len(first) < table.nbytes + 400
    embpack.save(table, path, force=True)
    assert path.read_bytes() == first
    path.with_name("plain").touch()
    assert path.stat().st_mode == path.with_name("plain").stat().st_mode


def test_a_dict_keeps_its_names_and_stores_a_shared_table_once(table, tmp_path):
    other = embpack.quantize(torch.randn(5, 3), bits=8)
    embpack.save({"ü/1": table, "a.b": other, "again": table}, tmp_path)
    loaded = embpack.load(tmp_path)
    assert same(loaded["ü/1"], table)
    assert same(loaded["a.b"], other)
    assert loaded["again"] is loaded["ü/1"]
    assert len(load_file(tmp_path / "tables.safetensors")) == 2


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_a_table_is_served_from_the_file(table, path):
    embpack.save(table, path)
    loaded = embpack.load(path)
    assert file_mapped_at(loaded.data.data_ptr()) == str(path)


def test_the_file_is_untouched_until_a_mapped_table_is_saved_over_it(table, path):
    embpack.save(table, path)
    before, changed, bystander = path.read_bytes(), embpack.load(path), embpack.load(path)
    embpack.update(changed, torch.tensor([7]), torch.ones(1, 50))
    assert path.read_bytes() == before
    embpack.save(changed, path, force=True)
    assert same(embpack.load(path), changed)
    assert not same(changed, table)
    assert same(bystander, table)


def test_a_file_far_larger_than_memory_opens(path):
    fmt = Format(bits=8, group_size="row", grid="symmetric", scale_dtype=torch.float16, width=62)
    rows, last = (
        2**32,
        embpack.quantize(
            torch.randn(1, 62), bits=8, group_size="row", grid=fmt.grid, scale_dtype=torch.float16
        ),
    )
    entry = {"dtype": "U8", "shape": [rows, 64], "data_offsets": [0, rows * 64]}
    metadata = table_file_metadata({"table": (fmt, torch.float32)}, single=True)
    header = json.dumps({"__metadata__": metadata, "table": entry}).encode()
    with path.open("wb") as file:  # sparse
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek((rows - 1) * 64, 1)
        file.write(last.data.numpy().tobytes())
    assert torch.equal(embpack.load(path).lookup(torch.tensor([rows - 1])), last.dequantize())
    path.unlink()


def test_running_out_of_disk_keeps_the_old_file(table, path):
    embpack.save(table, path)
    larger, limits = (
        {str(n): table.to("cpu") for n in range(999)},
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (4_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not write"):
            embpack.save(larger, path, force=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert same(embpack.load(path), table)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[:20],
        lambda data: b"",
        lambda data: data + b"\n",
        lambda data: (2**62).to_bytes(8, "little") + data[8:],
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    ],
)
def test_a_truncated_or_foreign_file_is_named(table, path, damage):
    embpack.save(table, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"saved\.safetensors is (truncated|a Git LFS)"):
        embpack.load(path)


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        fields = json.loads(file.metadata()["embpack"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(fields, tensors)
    save_file(tensors, path, {"embpack": json.dumps(fields)})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m, t: m.update(version=4), "version 4, which is newer"),
        (lambda m, t: m.update(version="1"), "not a whole number"),
        (lambda m, t: m.pop("tables"), "damaged"),
        (lambda m, t: m["tables"].append(m["tables"][0]), "same name"),
        (lambda m, t: m["tables"][0].update(dtype="int8"), "damaged"),
        (lambda m, t: m["tables"][0].update(names=["other"]), "'other' that is not stored"),
        (lambda m, t: m["tables"][0]["format"].update(width=70), "disagree with the metadata"),
        (lambda m, t: m["tables"][0]["format"].update(width=10**15), "width must be"),
        (lambda m, t: m["tables"][0]["format"].update(kind="lattice"), "unknown kind"),
        (lambda m, t: t.update(table=t["table"].short()), "disagree with the metadata"),
        (lambda m, t: t.update(extra=torch.ones(1)), "no format for 'extra'"),
    ],
)
def test_metadata_that_disagrees_names_the_file_and_the_cause(table, path, change, cause):
    embpack.save(table, path)
    rewrite(path, change)
    with pytest.raises(ValueError, match=rf"saved\.safetensors.*{cause}"):
        embpack.load(path)


def test_a_damaged_row_map_is_found_on_load(path):
    table = embpack.quantize(torch.randn(300, 50), budget=4.0)
    table.data[table.format.sections["map"].start + 20] ^= 0x55
    embpack.save(table, path)
    with pytest.raises(ValueError, match=r"saved\.safetensors.*row map"):
        embpack.load(path)


def test_wrong_calls_are_explained(table, path):
    with pytest.raises(FileNotFoundError, match="saved"):
        embpack.load(path)
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        embpack.load(path.parent)
    with pytest.raises(TypeError, match="not Tensor"):
        embpack.save(torch.ones(2), path)
    with pytest.raises(TypeError, match="'a' holds Tensor"):
        embpack.save({"a": torch.ones(2)}, path)
    save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="not saved by embpack"):
        embpack.load(path)
    embpack.save(table, path, force=True)
    with pytest.raises(ValueError, match="without into="):
        embpack.load(path, into=nn.Embedding(300, 50))


class Net(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed, self.bag = nn.Embedding(300, 64), nn.EmbeddingBag(300, 64, mode="max")
        self.first, self.second = nn.Linear(64, width), nn.Linear(64, width)
        self.norm, self.head = nn.BatchNorm1d(64), nn.Linear(64, 300)
        self.head.weight, self.second.weight = self.embed.weight, self.first.weight

    def forward(self, ids):
        return self.head(self.norm(self.second(self.first(self.embed(ids[:, 0]) + self.bag(ids)))))


def quantized_net(**settings):
    net = Net()
    embpack.quantize_model(net, **settings)
    return net


def meta_net():
    with torch.device("meta"):
        return Net()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("skeleton", [Net, meta_net, lambda: quantized_net(bits=8)])
def test_a_plain_module_loads_into_a_skeleton_bit_for_bit(path, skeleton, dtype):
    net, ids = quantized_net().to(dtype), torch.randint(300, (6, 3))
    net(ids)  # moves the running mean
    embpack.save(net, path)
    loaded = embpack.load(path, into=skeleton()).eval()
    assert torch.equal(loaded(ids), net.eval()(ids))
    assert list(packed_tables(loaded)) == [("embed", "head"), ("bag",)]
    assert loaded.first.weight is loaded.second.weight
    assert not {"head.weight", "second.weight"} & load_file(path).keys()


def test_a_module_that_is_itself_the_table(path):
    module, ids = nn.Embedding(300, 64), torch.arange(9)
    embpack.quantize_model(module)
    embpack.save(module, path)
    assert torch.equal(embpack.load(path, into=nn.Embedding(300, 64))(ids), module(ids))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda net: setattr(net, "first", nn.Linear(64, 8)), r"first\.\w+ is \[64"),
        (lambda net: setattr(net, "bag", nn.EmbeddingBag(301, 64)), r"bag.*\[301, 64\]"),
        (lambda net: setattr(net, "more", nn.Linear(1, 1)), "the file has no more"),
        (lambda net: delattr(net, "norm"), "the module has no norm"),
    ],
)
def test_a_skeleton_that_does_not_fit_is_left_unchanged(path, change, cause):
    embpack.save(quantized_net(), path)
    skeleton = Net()
    change(skeleton)
    with pytest.raises(ValueError, match=rf"saved\.safetensors does not fit this Net.*{cause}"):
        embpack.load(path, into=skeleton)
    assert not packed_tables(skeleton)
    with pytest.raises(ValueError, match="into=module"):
        embpack.load(path)
