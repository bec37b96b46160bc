"""Trellis codes, and the native rounding with feedback that both kinds of codes share."""

import itertools

import pytest
import torch

import embpack
from embpack import kernels
from embpack.errors import InputError
from embpack.formats import Transform, packed
from embpack.formats.adaptive import TRELLIS_LEVELS, trellis_levels
from embpack.kernels import rounding
from embpack.kernels.backends import round_with_feedback
from embpack.kernels.rounding import Levels
from embpack.quantizers.gptq import ldl_of
from embpack.quantizers.trellis import ROW_ERROR, TierCoder
from embpack.targets import targets_taking


def plain(width):
    return Transform(torch.zeros(width), *torch.randn(2, width).sign())


def skewed_hessian(width):
    inputs = (torch.randn(width, width) * torch.logspace(0, -1.5, width)).double()
    return inputs @ inputs.T + 0.05 * torch.eye(width)


def textbook_gptq(rows, hessian, levels):
    """Algorithm 1 of the GPTQ paper, with the Cholesky factor of the inverse Hessian."""
    upper = torch.linalg.cholesky(torch.linalg.inv(hessian), upper=True)
    rows, codes = rows.double().clone(), torch.empty(rows.shape, dtype=torch.uint8)
    for j in range(rows.shape[1]):
        codes[:, j] = nearest = (rows[:, j, None] - levels).abs().argmin(1)
        rows[:, j:] -= ((rows[:, j] - levels[nearest]) / upper[j, j])[:, None] * upper[j, j:]
    return codes


def feedback_of(hessian):
    return ldl_of(torch.linalg.cholesky(hessian.flip(0, 1)).T.flip(0, 1))


def costs(errors, hessian):
    return (errors.double() @ hessian * errors).sum(-1)


@pytest.mark.parametrize(("bits", "width"), [(1, 12), (2, 7), (3, 5)])
def test_the_path_is_the_best_of_all(bits, width):
    every = torch.tensor(list(itertools.product(range(1 << bits), repeat=width)), dtype=torch.uint8)
    rows = torch.randn(19, width) * 70
    _, levels, _ = round_with_feedback(rows, Levels(bits, trellis=True))
    best = torch.cdist(rows.double(), trellis_levels(every, bits).double()).amin(1)
    torch.testing.assert_close((rows - levels).norm(dim=1), best.float())


@pytest.mark.parametrize("bits", TRELLIS_LEVELS)
def test_every_instruction_set_gives_the_same_codes_and_their_levels(bits):
    rows, feedback, results = torch.randn(21, 100) * 40, feedback_of(skewed_hessian(100)), []
    for path in kernels.available_instruction_sets()[:-1]:
        with kernels.use_instruction_set(path):
            codes, levels, _ = round_with_feedback(rows, Levels(bits, trellis=True), feedback)
        assert torch.equal(trellis_levels(codes, bits), levels)
        results.append(codes)
    assert all(torch.equal(codes, results[0]) for codes in results)


@pytest.mark.parametrize("levels", [None, torch.tensor(packed.LEVELS) / 16])
def test_codes_on_a_grid_are_those_of_the_textbook_gptq(levels):
    rows, hessian = torch.randn(50, 70) * 3, skewed_hessian(70)
    codes, rounded, _ = round_with_feedback(rows, Levels(4, levels), feedback_of(hessian))
    levels = torch.arange(16) - 7.5 if levels is None else levels
    expected = textbook_gptq(rows, hessian, levels)
    assert (codes == expected).all(1).float().mean() > 0.9  # a tie changes the rest of its row
    assert torch.equal(rounded, levels[codes.long()])


def test_each_row_keeps_the_candidate_that_costs_least():
    rows, hessian = torch.randn(50, 32), skewed_hessian(32)
    tried = rounding.Candidates(torch.rand(6, 50) + 0.2, torch.randn(6, 50) / 4)
    tried.scales[0] = 0
    feedback = feedback_of(hessian)
    _, values, best = round_with_feedback(rows, Levels(3), feedback, tried)
    alone = (rounding.Candidates(s[None], o[None]) for s, o in zip(*tried, strict=True))
    each = torch.stack([round_with_feedback(rows, Levels(3), feedback, c).values for c in alone])
    assert torch.equal(best.long(), costs(rows - each, hessian).argmin(0))
    assert torch.equal(values, each[best.long(), torch.arange(50)])


@pytest.mark.parametrize(
    "grid",
    [
        Levels(3),
        Levels(4, torch.tensor(packed.LEVELS) / 16),
        Levels(3, trellis=True),
        Levels(2, torch.tensor([1.0, 3, 5]), torch.randint(3, (99, 8), dtype=torch.uint8), True),
        Levels(3, torch.arange(8) + 0.5, torch.randint(8, (512, 4), dtype=torch.uint8)),
    ],
)
def test_pytorchs_loop_for_gpus_rounds_as_the_core_does(grid):
    rows, feedback = (
        torch.randn(40, 64) * (40 if grid.trellis else 2),
        feedback_of(skewed_hessian(64)),
    )
    tried = (
        None if grid.trellis else rounding.Candidates(torch.rand(3, 40) + 0.5, torch.zeros(3, 40))
    )
    ours, cores = (
        f(rows, grid, feedback, tried) for f in (rounding.round_with_feedback, round_with_feedback)
    )
    same = (ours.codes == cores.codes).all(1)
    assert same.float().mean() > 0.9
    torch.testing.assert_close(ours.values[same], cores.values[same])


@pytest.mark.parametrize("bits", TRELLIS_LEVELS)
def test_the_error_is_the_one_that_allocation_assumes(bits):
    weight = torch.randn(200, 512)
    table = TierCoder(plain(512), codes="trellis").table(weight, torch.full((200,), bits))
    error = (table.dequantize() - weight).square().mean()
    assert error == pytest.approx(ROW_ERROR["trellis"][bits], rel=0.04)


@pytest.mark.parametrize("bits", [3, 4, 5])
def test_feedback_keeps_the_whole_gain_of_the_trellis(bits):
    weight, hessian = torch.randn(200, 256), skewed_hessian(256)
    coder = TierCoder(plain(256), hessian.clone(), codes="trellis")
    errors = coder.table(weight, torch.full((200,), bits)).dequantize() - weight
    assert coder.pivots.sum() < 0.5 * hessian.trace()
    assert costs(errors, hessian).mean() < 1.15 * ROW_ERROR["trellis"][bits] * coder.pivots.sum()


@pytest.mark.parametrize(("budget", "share"), [(2.25, 0.75), (4.25, 0.63)])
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
    assert targets_taking([table.format]) == []
    with pytest.raises(InputError, match="trellis codes"):
        _ = table.tiers
