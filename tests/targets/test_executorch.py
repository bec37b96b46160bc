import shutil

import pytest
import torch
from torch import nn
from transformers import (
    BertConfig,
    BertModel,
    BertTokenizer,
    Gemma2Config,
    Gemma2ForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
)

import embpack
from embpack import export
from embpack.integrations.adopting import adopt_tables
from embpack.nn import QuantizedEmbedding, QuantizedEmbeddingBag, QuantizedLinear, activations
from embpack.nn.swap import swap_tables
from embpack.targets import open_exported
from embpack.targets.executorch.runtime import executorch_module, load_runtime
from embpack.targets.executorch.tables import split_activations
from embpack.targets.files import companion_folder

pytest.importorskip("executorch")

ROWS, WIDTH = 40, 64
SMALL = {"vocab_size": 96, "hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 1}


def runner(path):
    program = load_runtime().Runtime.get().load_program(path)
    return lambda *inputs: program.load_method("forward").execute(inputs)


def plan(path):
    serialized = executorch_module("exir._serialize._program")
    plans = serialized.deserialize_pte_binary(path.read_bytes()).program.execution_plan
    return next(plan for plan in plans if plan.name == "forward")


def relative_error(found, expected):
    return (found - expected).norm() / expected.norm()


def quantized(bits, group_size, grid, scale_dtype=None, rows=ROWS):
    weight = torch.randn(rows, WIDTH)
    weight[0], weight[1] = 0, 0.25
    return embpack.quantize(
        weight, bits=bits, group_size=group_size, grid=grid, scale_dtype=scale_dtype
    )


class Uses(nn.Module):
    def __init__(self, looked_up, multiplied):
        super().__init__()
        self.lookups = nn.ModuleList(map(QuantizedEmbedding, looked_up))
        self.heads = nn.ModuleList(QuantizedLinear(t, bias=torch.randn(ROWS)) for t in multiplied)

    def forward(self, ids, x):
        return *(lookup(ids) for lookup in self.lookups), *(head(x) for head in self.heads)


@pytest.fixture(scope="module")
def uses(tmp_path_factory):
    torch.manual_seed(0)
    tables = [
        quantized(4, 32, "symmetric", torch.bfloat16),  # signed scales, on XNNPACK
        quantized(8, "row", "zero_point"),
        quantized(2, "row", "offset"),
        quantized(8, 16, "symmetric"),  # XNNPACK has no kernel
        quantized(4, "row", "centered", torch.float32),
        quantized(4, 16, "zero_point"),
        quantized(2, 32, "symmetric"),
        quantized(2, 8, "zero_point", torch.bfloat16),
        quantized(8, 32, "offset"),
        quantized(8, "row", "symmetric", torch.bfloat16),
    ]
    model, path = Uses(tables, tables[:4]), tmp_path_factory.mktemp("pte") / "tables.pte"
    inputs = torch.zeros(2, 3, dtype=torch.int32), torch.zeros(2, 3, WIDTH)
    return model, export(model, inputs, path, target="executorch", max_seq_len=20)


@pytest.mark.parametrize("shape", [(2, 20), (1, 1), (1, 7)])
def test_every_format_keeps_its_values_at_any_length(uses, shape):
    model, path = uses
    ids = torch.arange(shape[0] * shape[1], dtype=torch.int32).view(shape)
    x = torch.randn(*shape, WIDTH)
    x[..., 3] *= 50  # an outlier channel, which 8-bit activations could not bear
    outputs = runner(path)(ids, x)
    for module, rows in zip(model.lookups, outputs, strict=False):
        torch.testing.assert_close(rows, module.table.dequantize()[ids], atol=1e-6, rtol=1e-6)
    for module, scores in zip(model.heads, outputs[len(model.lookups) :], strict=True):
        expected = nn.functional.linear(x, module.table.dequantize(), module.bias)
        assert relative_error(scores, expected) < 1e-4, module.table


@pytest.mark.parametrize("outside", [ROWS, -1, 2**31 - 1])
def test_an_id_out_of_range_fails_the_call(uses, outside):
    ids = torch.tensor([[ROWS - 1, outside]], dtype=torch.int32)
    with pytest.raises(RuntimeError, match="execute"):
        runner(uses[1])(ids, torch.zeros(1, 2, WIDTH))


def test_the_file_calls_the_three_operators_and_xnnpack(uses):
    forward = plan(uses[1])
    called = {(op.name, op.overload) for op in forward.operators if "embedding" in op.name}
    names = (f"quantized_decomposed::embedding_{bits}" for bits in ("byte", "4bit", "2bit"))
    assert called == {(name, "dtype_out") for name in names}
    assert {delegate.id for delegate in forward.delegates} == {"XnnpackBackend"}


def test_split_activations_are_whole_numbers_that_span_255():
    x = torch.randn(200, 16) * 10 ** torch.randint(-6, 6, (200, 1)).float()
    x[0], x[1], x[2] = x[0].abs(), -x[1].abs(), 0
    step, (whole, rest) = split_activations(x)
    span = whole.amax(1).clamp(min=0) - whole.amin(1).clamp(max=0)
    assert torch.equal(whole, whole.round())
    assert span.tolist() == [255, 255, 0, *[255] * 197]
    assert rest.abs().max() <= 1.001
    torch.testing.assert_close(whole + rest, x / step)


class Sizes(QuantizedEmbedding):
    """ExecuTorch's own bound is far too high for the quotient, and too low for the difference."""

    def forward(self, ids):
        rows, count = super().forward(ids), ids.shape[0]
        pairs = (rows[:, None] + rows).reshape(count * count, WIDTH).reshape(-1, count, WIDTH)
        return pairs, torch.arange(count, 41) * 2


def test_memory_is_planned_for_the_shortest_and_the_longest_input(tmp_path):
    model, free = Sizes(quantized(4, 32, "symmetric")), ({0: torch.export.Dim.DYNAMIC(max=40)},)
    path = export(model, torch.arange(5), tmp_path / "m.pte", dynamic_shapes=free)
    for ids in (torch.arange(1), torch.arange(40)):
        torch.testing.assert_close(tuple(runner(path)(ids)), model(ids))
    assert sum(plan(path).non_const_buffer_sizes) < 5 * model(ids)[0].nbytes


class Bags(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.bag = QuantizedEmbeddingBag(table, mode="mean", padding_idx=2)
        activations.attach(
            self.bag,
            "act_out",
            activations.StaticQuantizer(scale=0.01, zero_point=99, low=0, high=255),
        )

    def forward(self, ids, offsets):
        return self.bag(ids, offsets)


def test_a_bag_is_pooled_from_a_table_that_stays_packed(tmp_path):
    model = Bags(quantized(4, 32, "symmetric", rows=4000))
    inputs = torch.tensor([5, 6, 7]), torch.tensor([0, 1])
    path = export(model, inputs, tmp_path / "bag.pte", target="executorch")
    inputs = torch.tensor([3, 2, 3999, 9, 8, 2]), torch.tensor([0, 3, 3, 5])
    torch.testing.assert_close(runner(path)(*inputs)[0], model(*inputs), atol=0.0101, rtol=0)
    assert path.stat().st_size < 1.1 * model.bag.table.nbytes


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    """A tied adaptive table and an 8da4w MLP. Float attention keeps rounding out of the cache."""
    torch.manual_seed(0)
    config = LlamaConfig(
        **SMALL, num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=200
    )
    config.initializer_range = 0.1
    model = LlamaForCausalLM(config).eval()
    weight = model.model.embed_tokens.weight.detach().index_fill(0, torch.tensor([4]), 0)
    weight = torch.cat([weight, torch.randn(404, WIDTH) / 10])
    importance = torch.ones(500).index_fill(0, torch.arange(20), 1e5)
    table = embpack.quantize(weight, budget=4.25, importance=importance, target="executorch")
    model.resize_token_embeddings(500, mean_resizing=False)
    swap_tables(model, {"model.embed_tokens": table, "lm_head": table})
    for name, layer in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(layer, nn.Linear) and "mlp" in name:
            packed = embpack.quantize(layer.weight, scale_dtype=torch.bfloat16, target="executorch")
            swap_tables(model, {name: packed})
            activations.attach(layer, "act_in", activations.DynamicQuantizer(low=-128, high=127))
    adopt_tables(model)
    path = tmp_path_factory.mktemp("pte") / "llama.pte"
    return model, export(model, None, path, target="executorch")


def test_a_language_model_matches_pytorch_through_its_cache(language_model, capfd):
    model, path = language_model
    assert set(model.lm_head.table.tiers) == {2, 4, 8}
    exported = open_exported(path).runner
    for ids in (torch.randint(500, (200,)), torch.arange(9)):
        exported.reset()
        logits = torch.cat([exported.feed(piece) for piece in (ids[:-2], ids[-2:-1], ids[-1:])])
        with torch.no_grad():
            errors = (logits - model(ids[None]).logits[0]).norm(dim=1) / logits.norm(dim=1)
        # An activation on a rounding boundary may fall either way.
        assert errors.median() < 1e-3
        assert errors.max() < 0.03
    assert "allocator" not in capfd.readouterr().err
    with pytest.raises(IndexError, match="500"):
        exported.feed(torch.tensor([500]))


def test_its_linear_layers_are_delegated_and_its_cache_is_not_stored(language_model):
    _, path = language_model
    called = {operator.name for operator in plan(path).operators}
    assert {"llama::custom_sdpa", "llama::update_cache"} <= called
    assert not [name for name in called if "quantize_" in name or "qparams" in name]
    assert path.stat().st_size < 200_000


def test_a_damaged_program_is_refused(language_model, tmp_path):
    path = tmp_path / "cut.pte"
    path.write_bytes(language_model[1].read_bytes()[:3000])
    shutil.copytree(companion_folder(language_model[1]), companion_folder(path))
    with pytest.raises(ValueError, match=r"cannot load .*cut\.pte"):
        open_exported(path)


def test_an_encoder_gives_pytorchs_vectors(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "small", "fast", "tables"]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    model = BertModel(BertConfig(**SMALL, num_attention_heads=4, max_position_embeddings=16)).eval()
    table = embpack.quantize(model.embeddings.word_embeddings.weight)
    swap_tables(model, {"embeddings.word_embeddings": table})
    path = export(model, None, tmp_path / "bert.pte", target="executorch", tokenizer=tokenizer)
    texts = ["small", "fast small tables " * 9, ""]
    vectors = open_exported(path).runner.embed(texts)
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=16, return_tensors="pt")
    mask = inputs["attention_mask"][..., None]
    expected = (model(**inputs)[0] * mask).sum(1) / mask.sum(1)
    torch.testing.assert_close(vectors, expected, atol=1e-4, rtol=1e-4)


def test_refusals_name_the_cause_and_leave_nothing(tmp_path):
    ids, good = torch.zeros(2, 3, dtype=torch.long), quantized(4, 32, "symmetric")
    capped = Gemma2ForCausalLM(Gemma2Config(**SMALL, head_dim=8))
    free = {"dynamic_shapes": ({1: torch.export.Dim("tokens")},)}
    for model, inputs, options, message in [
        (QuantizedEmbedding(quantized(3, 32, "symmetric")), ids, {}, 'target="executorch"'),
        (QuantizedEmbedding(quantized(4, 48, "symmetric")), ids, {}, "groups that divide"),
        (QuantizedEmbedding(good), ids, free, "give each dynamic size a max"),
        (QuantizedEmbeddingBag(good, mode="max"), ids, {}, "no kernel for aten::scatter_reduce"),
        (capped, None, {}, "capped attention logits"),
    ]:
        with pytest.raises(ValueError, match=message):
            export(model, inputs, tmp_path / "refused.pte", target="executorch", **options)
    assert not list(tmp_path.iterdir())
