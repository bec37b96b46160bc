"""Trellis codes, and the native rounding with feedback that both kinds of codes share."""

import itertools

import pytest
import torch

import embpack
from embpack import kernels
from embpack.errors import InputError
from embpack.formats import Format, Transform
from embpack.formats.targets import targets_taking
from embpack.formats.trellis import LEVELS, trellis_levels
from embpack.kernels import cpu
from embpack.quantizers.coding import ROW_ERROR, Coder
from embpack.quantizers.rounding import Feedback, factor_metric, round_columns


def tier(bits, width):
    return Format(
        bits=bits, group_size="row", grid="centered", scale_dtype=torch.float32, width=width
    )


def plain(width):
    return Transform(torch.zeros(width), *torch.randn(2, width).sign())


def skewed_metric(width):
    inputs = (torch.randn(width, width) * torch.logspace(0, -1.5, width)).double()
    return inputs @ inputs.T + 0.05 * torch.eye(width)


def feedback_of(metric):
    upper, pivots = factor_metric(metric)
    return upper.T.float(), pivots.float()


def costs(errors, metric):
    return (errors.double() @ metric * errors).sum(-1)


@pytest.mark.parametrize(("bits", "width"), [(1, 12), (2, 7), (3, 5)])
def test_the_path_is_the_best_of_all(bits, width):
    every = torch.tensor(list(itertools.product(range(1 << bits), repeat=width)), dtype=torch.uint8)
    rows = torch.randn(19, width) * 70
    _, levels = cpu.round_with_feedback(rows, tier(bits, width), None, None, trellis=True)
    best = torch.cdist(rows.double(), trellis_levels(every, bits).double()).amin(1)
    torch.testing.assert_close((rows - levels).norm(dim=1), best.float())


@pytest.mark.parametrize("bits", LEVELS)
def test_every_instruction_set_gives_the_same_codes_and_their_levels(bits):
    rows, feedback, results = torch.randn(21, 100) * 40, feedback_of(skewed_metric(100)), []
    for path in kernels.available_instruction_sets()[:-1]:
        with kernels.use_instruction_set(path):
            codes, levels = cpu.round_with_feedback(rows, tier(bits, 100), *feedback, trellis=True)
        assert torch.equal(trellis_levels(codes, bits), levels)
        results.append(codes)
    assert all(torch.equal(codes, results[0]) for codes in results)


def test_even_codes_are_those_of_rounding_column_by_column():
    rows, metric = torch.randn(50, 70) * 3, skewed_metric(70)
    codes, _ = cpu.round_with_feedback(rows, tier(4, 70), *feedback_of(metric), trellis=False)
    carry = Feedback.from_metric(metric).carry
    expected = round_columns(rows.T.contiguous() + 7.5, carry, lambda x: x.round().clamp(0, 15)).T
    assert (codes == expected).all(1).float().mean() > 0.9  # a tie changes the rest of its row


@pytest.mark.parametrize("bits", LEVELS)
def test_the_error_is_the_one_that_allocation_assumes(bits):
    weight = torch.randn(200, 512)
    table = Coder(plain(512), codes="trellis", lean=True).table(weight, torch.full((200,), bits))
    error = (table.dequantize() - weight).square().mean()
    assert error == pytest.approx(ROW_ERROR["trellis"][bits], rel=0.04)


@pytest.mark.parametrize("bits", [3, 4, 5])
def test_feedback_keeps_the_whole_gain_of_the_trellis(bits):
    weight, metric = torch.randn(200, 256), skewed_metric(256)
    coder = Coder(plain(256), metric, codes="trellis", lean=True)
    errors = coder.table(weight, torch.full((200,), bits)).dequantize() - weight
    assert coder.pivots.sum() < 0.5 * metric.trace()
    assert costs(errors, metric).mean() < 1.15 * ROW_ERROR["trellis"][bits] * coder.pivots.sum()


@pytest.mark.parametrize(("budget", "share"), [(2.25, 0.75), (4.25, 0.62)])
def test_quantize_meets_the_budget_with_less_error_than_even_codes(budget, share):
    weight = torch.randn(1000, 200) * torch.rand(1000, 1) + torch.randn(200)
    weight[5] = 0
    even, trellis = (embpack.quantize(weight, budget=budget, codes=c) for c in ("even", "trellis"))
    assert 0.99 * budget < trellis.bits_per_weight <= budget
    errors = [(table.dequantize() - weight).square().sum() for table in (even, trellis)]
    assert errors[1] < share * errors[0]
    assert not trellis.dequantize()[5].any()


def test_update_writes_what_quantize_would():
    weight = torch.randn(300, 96)
    table = embpack.quantize(weight, codes="trellis")
    before = table.dequantize()
    embpack.update(table, [3, 7], weight[[3, 7]] * torch.tensor([[1.0], [2.0]]))
    before[7] *= 2
    torch.testing.assert_close(table.dequantize(), before)


@pytest.mark.parametrize("clash", [{"bits": 4}, {"target": "onnx"}, {"method": "minmax"}])
def test_settings_that_cannot_have_trellis_codes_are_refused(clash):
    with pytest.raises(InputError, match='codes="trellis"'):
        embpack.quantize(torch.randn(300, 96), codes="trellis", **clash)


def test_nothing_reads_trellis_codes_as_even_ones():
    table = embpack.quantize(torch.randn(300, 96), tiers=(2, 4), codes="trellis")
    assert targets_taking([(table.format, table.data)]) == []
    with pytest.raises(InputError, match="trellis codes"):
        _ = table.tiers
