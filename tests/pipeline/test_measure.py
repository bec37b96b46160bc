import pytest
import torch
from torch import nn

from embpack.api.models import make_request
from embpack.pipeline.measure import measure
from embpack.pipeline.plan import plan
from embpack.tasks import task_of


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 8), nn.Linear(8, 20, bias=False)
        self.head.weight = self.table.weight
        self.dropout = nn.Dropout(0.9)

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.dropout(self.table(input_ids)))


def observe(model, batches):
    request, task = (
        make_request({"calibration": batches, "only": "*", "tiers": (4, 8)}),
        task_of(model),
    )
    (found,) = measure(task, plan(task, request)).weights.values()
    return found.statistics


def test_statistics_are_those_of_the_unpadded_positions():
    model, ids, mask = Tied(), torch.randint(20, (6, 9)), torch.rand(6, 9) < 0.6
    batches = ({"input_ids": i, "attention_mask": m} for i, m in zip(ids, mask, strict=True))
    found = observe(model, ({key: value[None] for key, value in b.items()} for b in batches))
    x = model.table.weight.detach()[ids[mask]].double()
    torch.testing.assert_close(found.hessian, x.T @ x / len(x))
    predicted = (x @ model.table.weight.detach().double().T).softmax(1).mean(0)
    seen = torch.bincount(ids[mask], minlength=20) / len(x)
    torch.testing.assert_close(found.importance, (predicted + seen) / 2, atol=1e-6, rtol=0)
    assert model.training


def test_a_bag_counts_its_ids():
    bag = nn.EmbeddingBag(5, 3)
    batches = [(torch.tensor([1, 1, 4]), torch.tensor([0, 2])), torch.tensor([[1]])]
    found = observe(bag, batches)
    assert found.hessian is None
    assert found.importance.tolist() == [0, 0.75, 0, 0, 0.25]


def test_few_tokens_do_not_make_a_wide_table_look_cheap():
    """Its cost is the sum of the pivots, and most of a Hessian of low rank's are near 0."""
    model = nn.Sequential(nn.Embedding(300, 256), nn.Linear(256, 300))
    costs = []
    for tokens in (128, 8192):
        calls = torch.randint(300, (tokens // 64, 1, 64)).unbind()
        request, task = make_request({"size": "auto", "calibration": calls}), task_of(model)
        fisher = measure(task, plan(task, request)).weights["0"].fisher
        costs.append(float(fisher.pivots.sum() / fisher.diagonal.sum()))
    assert costs[0] > costs[1]


def test_a_failing_batch_leaves_no_hooks():
    model = Tied()
    with pytest.raises(IndexError):
        observe(model, [torch.tensor([[20]])])
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


def test_no_batches_and_overflow_are_refused():
    model = Tied()
    with pytest.raises(ValueError, match="no texts or batches"):
        observe(model, [])
    model.table.weight.data[3] = 1e30
    with pytest.raises(ValueError, match="NaN or infinity"):
        observe(model, [torch.tensor([[3]])])
