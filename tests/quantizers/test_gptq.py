import pytest
import torch

from embpack.formats import GRIDS
from embpack.quantizers import Settings, Statistics, fit
from embpack.quantizers.hessian import Hessian
from embpack.quantizers.yaqa import trusted
from embpack.targets import formats_of


def correlated_inputs(width):
    """Two samples of one distribution, with a few strong directions and an outlier channel."""
    mixing = torch.randn(width, width) * torch.rand(width, 1) ** 3
    x = torch.randn(2, 1000, width) @ mixing
    x[..., width // 2] *= 100
    return x


def moment_of(x):
    return x.double().T @ x.double() / len(x)


def output_error(table, weight, x):
    return (x @ (table.dequantize() - weight).T).square().mean()


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(("bits", "group_size"), [(2, 32), (3, 16), (4, 32), (6, "row"), (8, 64)])
def test_products_on_fresh_inputs_are_closer_than_with_range_search(grid, bits, group_size):
    weight, (seen, fresh) = torch.randn(60, 172), correlated_inputs(172)
    settings = Settings(bits=bits, group_size=group_size, grid=grid)
    calibrated = fit(weight, settings, Statistics(hessian=moment_of(seen)))
    plain = fit(weight, settings)
    assert calibrated.format == plain.format
    assert output_error(calibrated, weight, fresh) < 0.3 * output_error(plain, weight, fresh)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("width", [1, 3, 50])
def test_zero_constant_tiny_and_huge_rows(grid, width):
    weight = torch.randn(5, width)
    weight[0], weight[1], weight[3], weight[4] = 0, 0.75, weight[2] * 1e-7, weight[2] * 1e6
    statistics = Statistics(hessian=moment_of(torch.randn(500, width)), looked_up=True)
    rows = fit(weight, Settings(bits=4, grid=grid), statistics).dequantize()
    assert not rows[0].any()
    torch.testing.assert_close(rows[1], weight[1], rtol=0.01, atol=0)
    assert ((rows - weight).norm(dim=1)[2:] < 0.12 * weight.norm(dim=1)[2:]).all()


@pytest.mark.parametrize("samples", [0, 1, 5])
def test_a_singular_moment_still_gives_a_usable_table(samples):
    weight, x = torch.randn(40, 64), torch.randn(samples, 64)
    x[:, ::3] = 0
    table = fit(weight, Settings(bits=4), Statistics(hessian=x.T @ x))
    assert (table.dequantize() - weight).norm() < 0.2 * weight.norm()


@pytest.mark.parametrize("settings", [{"bits": 3}, {"budget": 4, "codes": "trellis"}])
def test_feedback_across_rows_lowers_the_cost_that_both_sides_give(settings):
    weight, hessian = torch.randn(250, 64), moment_of(correlated_inputs(64)[0])
    gradients = torch.randn(2000, 10) @ torch.randn(10, 250) + torch.randn(2000, 250) / 4
    (sums := Hessian(250, block=128)).add(gradients)
    costs = []
    for gram in (sums.blocks(), None):
        table = fit(weight, Settings(**settings), Statistics(hessian=hessian, gram=gram))
        errors = gradients.double() @ (table.dequantize() - weight).double()
        costs.append((errors @ hessian * errors).sum())
    assert costs[0] < 0.5 * costs[1]


@pytest.mark.parametrize("shared", [0, 1])
def test_rows_feed_back_only_what_both_halves_of_the_tokens_show(shared):
    gradients = shared * torch.randn(400, 10) @ torch.randn(10, 128) + torch.randn(400, 128)
    gram, half = (each.T @ each for each in (gradients, gradients[:200]))
    found = trusted(gram[None], half)
    if shared:
        torch.testing.assert_close(found[0], gram.lerp(gram.diag().diag(), 0.2))
    else:
        assert found is None


def test_a_target_can_forbid_negative_scales():
    weight, statistics = torch.randn(40, 64), Statistics(hessian=torch.eye(64))
    assert (fit(weight, Settings(bits=4), statistics).parts().scales < 0).any()
    assert (
        fit(weight, Settings(target=formats_of("executorch")), statistics).parts().scales >= 0
    ).all()


def test_the_weight_is_untouched_and_its_layout_does_not_matter():
    weight = torch.randn(64, 3000).T
    before, statistics = weight.clone(), Statistics(hessian=moment_of(torch.randn(99, 64)))
    table = fit(weight, Settings(bits=4), statistics)
    assert torch.equal(table.data, fit(weight.contiguous(), Settings(bits=4), statistics).data)
    assert torch.equal(weight, before)


def test_a_moment_that_is_not_finite_is_refused():
    with pytest.raises(ValueError, match="NaN or infinity"):
        fit(torch.randn(4, 8), Settings(bits=4), Statistics(hessian=torch.full((8, 8), torch.nan)))
