"""Folds and streams, found in a hollow copy, against the model with its real weights."""

import os

import pytest
import torch
import transformers
import zoo

import embpack
from embpack.integrations.transformers.blocks import structure_of
from embpack.nn import float_matrix, module_kind
from embpack.tasks import task_of
from embpack.tasks.base import Sampling
from embpack.tasks.calls import float_tensors

# How many folds and streams the zoo's model has.
KNOWN = {
    "llama": (4, 2),
    "gpt2": (3, 2),
    "gemma2": (8, 0),  # its norms add 1, and others stand between each branch and the stream
    "phi3": (4, 2),  # fused projections
    "gpt_neox": (3, 1),  # they are fused head by head, and both branches join one stream
    "bert": (1, 2),  # its norms feed the stream too
    "lfm2": (8, 4),  # a convolution in place of attention
    "llama4_text": (3, 1),  # routed experts read the second norm
    "whisper": (8, 5),
}
NAMES = zoo.FAMILIES if os.environ.get("EMBPACK_EVERY_TARGET") else KNOWN


def named(model):
    names = {module: name for name, module in model.named_modules()}
    structure = structure_of(model).moved(names.get)
    return [
        (fold.producer, fold.consumers, fold.offset) for fold in structure.folds
    ], structure.streams


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_folding_keeps_the_function(name):
    model = zoo.transformers_model(name)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # or a norm's 1 and a bias's 0 would hide a fault
            parameter += 0.3 * torch.rand_like(parameter)
    calls = task_of(model, zoo.tokenizer()).sample(Sampling(count=4, length=12))
    before = [float_tensors(call.run())[0] for call in calls]
    structure = structure_of(model)
    found = len(structure.folds), len(structure.streams)
    assert found == KNOWN[name] if name in KNOWN else any(found)
    for fold in structure.folds:
        scales, used = torch.ones(fold.width), fold.for_columns(torch.arange(fold.width))
        scales[used] = torch.empty(fold.width).uniform_(0.3, 3)[used]
        for consumer in fold.consumers:
            float_matrix(consumer).mul_(fold.for_columns(scales))
        if module_kind(fold.producer):
            float_matrix(fold.producer).div_(scales[:, None])
        else:
            fold.producer.weight.add_(fold.offset).div_(scales).sub_(fold.offset)
        if getattr(fold.producer, "bias", None) is not None:
            fold.producer.bias.div_(scales)
    after = [float_tensors(call.run())[0] for call in calls]
    torch.testing.assert_close(after, before, rtol=0, atol=1e-4 * float(before[0].abs().max()))


def test_a_scaled_branch_sees_its_stream_in_its_own_units():
    model = zoo.transformers_model("granite", residual_multiplier=0.25)
    layer = model.model.layers[0]
    assert structure_of(model).streams == {
        layer.self_attn.o_proj: (layer.input_layernorm, 4),
        layer.mlp.down_proj: (layer.post_attention_layernorm, 4),
    }


def test_what_fails_the_check_does_not_fold():
    free, clamped = (named(zoo.transformers_model("olmo", clip_qkv=c))[0] for c in (None, 8.0))
    assert (free[0][0], free[1:]) == ("model.layers.0.self_attn.v_proj", clamped)

    class Leaking(transformers.models.llama.modeling_llama.LlamaModel):
        def forward(self, input_ids):
            return super().forward(input_ids)[0] + self.layers[0].input_layernorm.weight

    assert named(Leaking(zoo.transformers_model("llama").config))[0] == []


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_a_quantized_model_has_the_structure_of_its_float_one(name):
    model = zoo.transformers_model(name)
    expected = named(model)
    embpack.quantize_model(model, recipe="8da4w", fast=True, calibration=torch.arange(64)[None])
    assert named(model) == expected


def test_a_large_model_needs_no_weights():
    config = transformers.LlamaConfig(num_key_value_heads=8, intermediate_size=14336)
    config._attn_implementation = "flex_attention"
    with torch.device("meta"):
        folds, streams = named(transformers.LlamaForCausalLM(config))
    assert (len(folds), len(streams)) == (4 * 32, 2 * 32)


@torch.no_grad()
def test_a_16_bit_norm_that_adds_one_takes_its_scales_exactly():
    model, ids = zoo.transformers_model("gemma"), torch.arange(96).view(2, 48)
    norm = model.model.layers[0].input_layernorm
    norm.weight[::9] = 200.0
    reference = embpack.evaluation.twin(model.bfloat16())
    embpack.quantize_model(model, recipe="w8", calibration=ids, fast=True)
    x, layers = torch.randn(8, 64), [m.float().model.layers[0] for m in (model, reference)]
    ours, exact = (layer.self_attn.q_proj(layer.input_layernorm(x)) for layer in layers)
    assert norm.weight.max() < 100
    assert (ours - exact).norm() < 0.01 * exact.norm()
