"""The cases for a CPU: pooled bags, quantizing, token lookups, a head, and top-k search."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from embpack import kernels
from embpack.api.tables import quantize
from embpack.bench import peers
from embpack.bench.timer import Case, Contender, Inputs
from embpack.formats import AdaptiveFormat
from embpack.formats.packing import as_bytes
from embpack.kernels import cpu
from embpack.kernels.precision import Activations
from embpack.nn import QuantizedEmbedding
from embpack.tables import (
    AdaptiveTable,
    PackedTable,
    Table,
    TableCollection,
    from_fused,
    make_table,
)

SMALL_ROWS, LARGE_ROWS = 10_000, 4_000_000
# By kind of case: the table's rows, and whether its ids follow Zipf's law.
KINDS = {"cached": (SMALL_ROWS, False), "uniform": (LARGE_ROWS, False), "zipf": (LARGE_ROWS, True)}
WIDTHS = (32, 64, 128, 256)
BAGS, BAG_SIZE = 2048, 40
MANY_TABLES, MANY_ROWS = 26, 100_000
_ZIPF_EXPONENT = 1.05
_MOST_FLOAT_BYTES = 2**31  # a larger float copy is left out, to keep within a laptop's memory
_BUDGETS = (4.25, 2.5)
_BYTE_TOLERANCE = 0.02
_DISTINCT_TOKENS = 8192
_DISTINCT_VECTORS, _K = 4000, 10
_CHUNK_ROWS = 8192
_HEADS = ((49_152, 576), (262_144, 640))
_VECTORS = (1_000_000, 384)


def rowwise_table(weight: Tensor, bits: int, target: str | None = None) -> Table:
    return quantize(weight, bits=bits, group_size="row", method="minmax", target=target)


def repeated(pattern: Table, rows: int) -> Table:
    """A large table made quickly by tiling a small one, and allocated as the quantizer does."""
    copies = rows // pattern.rows
    if isinstance(pattern, AdaptiveTable):
        tiers = pattern.format.read_tiers(pattern.data)
        packed = {bits: tier.repeat(copies, 1) for bits, tier in tiers.items()}
        row_bits, like = pattern.locate()[0].repeat(copies), pattern.format
        return AdaptiveTable.from_tiers(like, pattern.transform, row_bits, packed)
    allocate = cpu.empty_bytes if pattern.data.is_cpu else pattern.data.new_empty
    data = allocate(copies, *pattern.data.shape).copy_(pattern.data)
    return make_table(data.flatten(0, 1), pattern.format)


@lru_cache(maxsize=1)
def _zipf(rows: int) -> tuple[Tensor, Tensor]:
    """Cumulative probabilities by rank, and each rank's row."""
    weights = torch.arange(1, rows + 1, dtype=torch.float64) ** -_ZIPF_EXPONENT
    return (weights / weights.sum()).cumsum(0)[:-1], torch.randperm(rows)


def draw_bags(rows: int, bags: int, size: int, zipf: bool = False) -> Inputs:
    offsets = torch.arange(bags + 1) * size
    if not zipf:
        return torch.randint(rows, (bags * size,)), offsets
    cumulative, row_of_rank = _zipf(rows)
    return row_of_rank[torch.searchsorted(cumulative, torch.rand(bags * size).double())], offsets


def float_bag(weight: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
    return functional.embedding_bag(ids, weight, offsets, mode="sum", include_last_offset=True)


def one_table(bits: int, width: int, rows: int, zipf: bool) -> Case:
    pattern, copies = rowwise_table(torch.randn(SMALL_ROWS, width), bits), rows // SMALL_ROWS
    table, values = repeated(pattern, rows), pattern.dequantize()
    fused, unused = table.data.clone(), repeated(pattern, rows)
    pool = peers.rowwise(bits, "rowwise_offsets")
    # FBGEMM has float16 scales at 8 bits too.
    theirs = repeated(rowwise_table(values, 8, "fbgemm") if bits == 8 else pattern, rows)
    contenders = {
        "embpack": Contender(partial(table.bag, mode="sum", include_last_offset=True), "ours"),
        "read": Contender(lambda ids, _: cpu.read_only(unused.data, unused.spec, ids), "limit"),
        "PyTorch rowwise": Contender(partial(pool, fused, include_last_offset=True)),
        **peers.fbgemm(TableCollection({"table": theirs}, mode="sum")),
    }
    for name, dtype in {"float32": torch.float32, "bfloat16": torch.bfloat16}.items():
        if rows * width * dtype.itemsize <= _MOST_FLOAT_BYTES:
            weight = values.to(dtype).repeat(copies, 1)
            contenders[name] = Contender(partial(float_bag, weight), tolerance=peers.HALF_TOLERANCE)
    return Case(
        partial(draw_bags, rows, BAGS, BAG_SIZE, zipf),
        lambda ids, offsets: float_bag(values, ids % SMALL_ROWS, offsets),
        contenders,
    )


def many_tables(batch: int, size: int) -> Case:
    patterns = [rowwise_table(torch.randn(1000, 64), 4) for _ in range(MANY_TABLES)]
    tables = {str(n): repeated(table, MANY_ROWS) for n, table in enumerate(patterns)}
    collection = TableCollection(tables, mode="sum")
    fused = [table.data.clone() for table in collection.tables]
    pool = partial(peers.rowwise(4, "rowwise_offsets"), include_last_offset=True)

    def split(ids: Tensor, offsets: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        return ids.chunk(MANY_TABLES), offsets[: batch + 1]

    def one_by_one(features: tuple[Tensor, ...], offsets: Tensor) -> Tensor:
        pairs = zip(fused, features, strict=True)
        return torch.cat([pool(rows, ids, offsets) for rows, ids in pairs], dim=1)

    def expected(ids: Tensor, _: Tensor) -> Tensor:
        pairs = zip(patterns, ids.view(MANY_TABLES, batch, size) % 1000, strict=True)
        return torch.cat([table.dequantize()[bags].sum(1) for table, bags in pairs], dim=1)

    contenders = {
        "embpack": Contender(collection.bag, "ours"),
        "PyTorch rowwise": Contender(one_by_one, prepare=split),
        **peers.fbgemm(collection),
    }
    return Case(partial(draw_bags, MANY_ROWS, MANY_TABLES * batch, size), expected, contenders)


def quantizing(bits: int, search: bool) -> Case:
    weight = torch.randn(20_000 if search else 500_000, 64)
    prepack = peers.rowwise(bits, "prepack")
    tolerance = 2 / 2**bits  # well above what rounding costs
    ours = partial(quantize, bits=bits, group_size="row", method="search" if search else "minmax")
    contenders = {
        "embpack": Contender(ours, "ours", read=Table.dequantize, tolerance=tolerance),
        "PyTorch prepack": Contender(
            (lambda rows: prepack(rows, True)) if search else prepack,
            read=lambda fused: from_fused(fused, bits=bits).dequantize(),
            tolerance=1.2 * tolerance,
        ),
    }
    return Case(lambda: (weight,), lambda rows: rows, contenders, cold=True)


@dataclass(frozen=True)
class TokenTables:
    packed: PackedTable
    adaptive: dict[str, Table]
    values: Tensor  # of the packed table


def power_law(rows: int) -> Tensor:
    """Token counts that spread the rows over the tiers as real ones do."""
    return 1 / (torch.randperm(rows) + 10.0)


@lru_cache(maxsize=1)
def token_tables(rows: int, width: int) -> TokenTables:
    """Copies of a few thousand rows: they take as long to multiply, and far less to quantize."""
    distinct = rows if rows % _DISTINCT_TOKENS else _DISTINCT_TOKENS
    weight, counts = torch.randn(distinct, width), power_law(distinct)
    adaptive: dict[str, Table] = {
        f"embpack adaptive {budget}": quantize(weight, budget=budget, importance=counts)
        for budget in _BUDGETS
    }
    adaptive["embpack trellis 4.25"] = quantize(weight, codes="trellis", importance=counts)
    adaptive = {name: repeated(table, rows) for name, table in adaptive.items()}
    packed = cast(PackedTable, repeated(quantize(weight, bits=4, group_size=32), rows))
    return TokenTables(packed, adaptive, packed.dequantize().clone())


def _on_floats(operation: Callable[[Tensor, Tensor], Tensor], table: Table, x: Tensor) -> Tensor:
    return operation(x, table.dequantize())


def _reading(table: Table) -> Contender:
    data = cpu.empty_bytes(*table.data.shape).copy_(table.data)
    return Contender(lambda _: cpu.read_only(data, table.spec), "limit")


def _product(activations: Activations, table: Table, x: Tensor) -> Tensor:
    with kernels.use_activations(activations):
        return table.linear(x)


def _unpacked_product(table: Table, x: Tensor) -> Tensor:
    """As under `compile(unpack=True)`."""
    out = x.new_empty(len(x), table.rows)
    with kernels.use_activations(16):
        cpu.many_linears([table.data], table.spec, x, "", True, out)
    return out


def own_head(rows: int, width: int, tokens: int) -> Case:
    """Our head kernels alone; `head` adds the peers."""
    tables = token_tables(rows, width)
    contenders = {}
    for name, table in {"embpack": tables.packed, **tables.adaptive}.items():
        expected = None if table is tables.packed else partial(_on_floats, functional.linear, table)
        contenders[name] = Contender(table.linear, "ours", expected=expected)
        contenders[f"{name}, 8-bit"] = replace(  # as in a language model
            contenders[name], call=partial(_product, 8, table), tolerance=_BYTE_TOLERANCE
        )
        contenders[name.replace("embpack", "read")] = _reading(table)
        if "trellis" in name and tokens == 1:
            call = partial(_unpacked_product, table)
            contenders[f"{name}, unpacked"] = replace(contenders[name], call=call)
    return Case(
        lambda: (torch.randn(tokens, width),), lambda x: x @ tables.values.T, contenders, cold=True
    )


def head(rows: int, width: int, tokens: int) -> Case:
    case, tables = own_head(rows, width, tokens), token_tables(rows, width)
    packed, values, halves = tables.packed, tables.values, tables.values.bfloat16()
    module = nn.Linear(width, rows, bias=False, device="meta")
    module.weight = nn.Parameter(values)
    others = {
        "embpack exact": Contender(partial(_product, "exact", packed), "ours", tolerance=1e-5),
        "float32": Contender(lambda x: functional.linear(x, values)),
        "bfloat16": Contender(
            lambda x: functional.linear(x, halves),
            prepare=lambda x: (x.bfloat16(),),
            tolerance=peers.HALF_TOLERANCE,
        ),
        **peers.torch_int4(packed),
        **peers.onnx_matmul(packed),
        **peers.torchao(module),
    }
    return replace(case, contenders=case.contenders | others)


def lookup(rows: int, width: int, count: int) -> Case:
    """Through modules, since for one id the call itself is most of the time."""
    tables = token_tables(rows, width)
    values = tables.values
    contenders = {"embpack": Contender(QuantizedEmbedding(tables.packed), "ours")}
    for name, table in tables.adaptive.items():
        expected = partial(_on_floats, functional.embedding, table)
        contenders[name] = Contender(QuantizedEmbedding(table), "ours", expected=expected)
    halves = nn.Embedding.from_pretrained(values.bfloat16())
    contenders |= {
        "float32": Contender(nn.Embedding.from_pretrained(values)),
        "bfloat16": Contender(halves, tolerance=peers.HALF_TOLERANCE),
        **peers.onnx_gather(tables.packed),
        **peers.torchao(nn.Embedding.from_pretrained(values)),
    }
    return Case(lambda: (torch.randint(rows, (count,)),), lambda ids: values[ids], contenders)


def _distinct_rows(pattern: Table, rows: int) -> Table:
    """Random codes. Copies of rows would tie, which no real table's do."""
    table = repeated(pattern, rows)
    fmt, data = table.format, table.data
    tiers = fmt.read_tiers(data) if isinstance(fmt, AdaptiveFormat) else {fmt.bits: data}
    for bits, tier in tiers.items():
        codes = tier[:, : table.width * bits // 8]
        words = torch.empty(len(codes), -(-codes.shape[1] // 8), dtype=torch.int64)
        codes.copy_(words.random_(-(2**63), None).view(torch.uint8)[:, : codes.shape[1]])
    return table


@lru_cache(maxsize=1)
def _search_tables(rows: int, width: int, bits: int) -> dict[str, Table]:
    weight = torch.randn(_DISTINCT_VECTORS, width)
    packed = quantize(weight, bits=bits, group_size="row", grid="centered")
    packed.data[:, -2:] = as_bytes(torch.ones(1).half())  # one scale, so faiss can take the codes
    patterns = {
        "embpack": packed,
        f"embpack adaptive {bits}": quantize(weight, budget=bits),
        f"embpack trellis {bits}": quantize(weight, budget=bits, codes="trellis"),
    }
    return {name: _distinct_rows(pattern, rows) for name, pattern in patterns.items()}


def _best_scores(table: Table, x: Tensor) -> Tensor:
    chunks = torch.arange(table.rows).split(_CHUNK_ROWS)
    return torch.cat([(x @ table.lookup(ids).T).topk(_K)[0] for ids in chunks], 1).topk(_K)[0]


def top_rows(rows: int, width: int, bits: int, queries: int) -> Case:
    tables = _search_tables(rows, width, bits)
    contenders = {
        name: Contender(
            partial(table.topk, k=_K),
            "ours",
            expected=partial(_best_scores, table),
            read=lambda found: found[0],
        )
        for name, table in tables.items()
    }
    packed = tables["embpack"]
    assert isinstance(packed, PackedTable)
    if bits == 2 or queries == 1:
        copying = partial(packed.topk, k=_K, interleave=True)
        contenders["embpack, interleaved"] = replace(contenders["embpack"], call=copying)
    sorting = Contender(lambda x: packed.linear(x).topk(_K)[0])
    contenders |= peers.faiss_fast_scan(packed, _K) or {"linear, then topk": sorting}
    draw = partial(torch.randn, queries, width)
    return Case(lambda: (draw(),), partial(_best_scores, packed), contenders, cold=True)


def top_or_sorted(rows: int, width: int, queries: int) -> Case:
    """Beside what a user could write instead."""
    table = _distinct_rows(quantize(torch.randn(_DISTINCT_VECTORS, width), bits=4), rows)
    contenders = {
        "embpack": Contender(lambda x: table.topk(x, _K)[0], "ours"),
        "linear, then topk": Contender(lambda x: table.linear(x).topk(_K)[0]),
    }
    return Case(
        lambda: (torch.randn(queries, width),), partial(_best_scores, table), contenders, True
    )


def all_cases() -> dict[str, Callable[[], Case]]:
    cases: dict[str, Callable[[], Case]] = {}
    for (kind, (rows, zipf)), bits, width in product(KINDS.items(), (4, 2, 8), WIDTHS):
        cases[f"bag/{kind}/{bits}bit/{width}"] = partial(one_table, bits, width, rows, zipf)
    for batch, size in product((32, 2048), (1, 20)):
        cases[f"tables/batch{batch}/{size}ids"] = partial(many_tables, batch, size)
    for method, bits in ("minmax", 8), ("minmax", 4), ("minmax", 2), ("search", 4), ("search", 2):
        cases[f"quantize/{method}/{bits}bit"] = partial(quantizing, bits, method == "search")
    for count in 1, 512:
        cases[f"lookup/{count}ids"] = partial(lookup, *_HEADS[0], count)
    for (rows, width), count in [*product(_HEADS[:1], (1, 8, 32, 512)), (_HEADS[1], 1)]:
        cases[f"head/{rows}x{width}/{count}tokens"] = partial(head, rows, width, count)
    for bits, count in product((4, 2), (1, 64)):
        cases[f"topk/{bits}bit/{count}queries"] = partial(top_rows, *_VECTORS, bits, count)
    for bits in 4, 2:
        cases[f"topk/{bits}bit/narrow"] = partial(top_rows, 2_000_000, 96, bits, 1)
    for (rows, width), count in product(((200_000, 384), (600_000, 96)), (1, 8, 32)):
        cases[f"topk/{rows}x{width}/{count}queries"] = partial(top_or_sorted, rows, width, count)
    return cases
