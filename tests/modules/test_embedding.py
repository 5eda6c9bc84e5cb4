import copy
import pickle

import pytest
import torch
from torch import nn

import transformer_kernels as tk
from transformer_kernels.integrations import embedding

IDS = torch.tensor([[3, 0, 3, 8], [1, 3, 0, 0]])


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(embedding, "SMALLEST", 0)


def pair(**options):
    theirs = nn.Embedding(9, 5, **options)
    return tk.accelerate(copy.deepcopy(theirs)), theirs


def loss(table, ids=IDS):
    out = table(ids)
    out += 1  # as models add their positions
    return (out * torch.arange(5)).pow(3).sum()


@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": 0}, {"padding_idx": -1}, {"dtype": torch.float64}]
)
@pytest.mark.parametrize("ids", [IDS, IDS.int().t(), IDS[0, 0]])
def test_gradients_of_each_order_equal_torchs(options, ids):
    ours, theirs = pair(**options)
    assert "Lookup" in ours(ids).grad_fn.name()
    found = []
    for table in (ours, theirs):
        (first,) = torch.autograd.grad(loss(table, ids), table.weight)
        (again,) = torch.autograd.grad(loss(table, ids), table.weight, create_graph=True)
        found.append((first, again, torch.autograd.grad(again.square().sum(), table.weight)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    "options", [{"max_norm": 0.5}, {"sparse": True}, {"scale_grad_by_freq": True}]
)
def test_other_options_are_torchs(options):
    tables = pair(**options)
    torch.testing.assert_close(*(torch.autograd.grad(loss(t), t.weight) for t in tables))


def test_no_ids():
    ours = pair()[0]
    assert not torch.autograd.grad(loss(ours, IDS[:0]), ours.weight)[0].any()


def test_other_tools_see_a_stock_table():
    ours, theirs = pair()
    expected = torch.autograd.grad(loss(theirs), theirs.weight)
    forms = [
        torch.fx.symbolic_trace(ours),
        torch.compile(ours, backend="aot_eager", fullgraph=True),
    ]
    for form in forms:
        torch.testing.assert_close(torch.autograd.grad(loss(form), ours.weight), expected)
    assert "forward" not in vars(pickle.loads(pickle.dumps(ours)))
    with pytest.raises(IndexError):
        ours(torch.tensor([9]))
