"""`accelerate` reaches `F.scaled_dot_product_attention` and `nn.Dropout` in anyone's modules."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as renamed
from torch.utils.checkpoint import checkpoint

import transformer_kernels as tk

from ..support.backends import operators_run
from .comparison import assert_same, padding, randomized
from .hand_written import Attention

pytestmark = pytest.mark.usefixtures("device", "attention_at_any_size")

OURS = "transformer_kernels::attention_forward"


def helper(*heads):
    return renamed(*heads)


class Processor:
    def __call__(self, *heads):
        return torch.nn.functional.scaled_dot_product_attention(*heads)


class ThroughHelper(Attention):
    def attend(self, *heads):
        return helper(*heads)


class ThroughProcessor(Attention):
    def __init__(self, width):
        super().__init__(width)
        self.processor = Processor()

    def attend(self, *heads):
        return self.processor(*heads)


@pytest.mark.parametrize("cls", [Attention, ThroughHelper, ThroughProcessor])
def test_the_call_is_reached(cls):
    theirs, x = randomized(cls(16)), torch.randn(2, 7, 16)
    ours = tk.accelerate(copy.deepcopy(theirs))
    assert_same(ours, theirs, x)
    for model in (ours, theirs):
        with operators_run() as operators:
            model(x)
        assert (OURS in operators) == (model is ours)


def test_small_inputs_and_single_tokens_are_left_to_torch_in_inference(monkeypatch):
    monkeypatch.undo()
    ours = tk.accelerate(Attention(16)).cpu().eval()
    for shape, is_reached in [((2, 7), False), ((4096, 1), False), ((16, 64), True)]:
        with operators_run() as operators:
            ours(torch.randn(*shape, 16, device="cpu"))
        assert (OURS in operators) == is_reached


class Call(nn.Module):
    def forward(self, *args, **options):
        return F.scaled_dot_product_attention(*args, **options)


def kept():
    return ~padding([9, 4], 9)[:, None, None]


# name: (the call's options, whether our kernel takes it)
CALLS = {
    "padding": (lambda: {"attn_mask": kept()}, True),
    "expanded padding": (lambda: {"attn_mask": kept().expand(2, 1, 5, 9)}, True),
    "one row for all": (lambda: {"attn_mask": kept()[1:]}, True),
    "bias and scale": (lambda: {"attn_mask": torch.randn(4, 5, 9), "scale": 0.7}, True),
    "a mask subclass": (lambda: {"attn_mask": causal_lower_right(5, 9)}, False),
}


@pytest.mark.parametrize("name", CALLS)
def test_options(name):
    ours, options = tk.accelerate(Call()), CALLS[name][0]()
    heads = (torch.randn(2, 4, 5, 8), *torch.randn(2, 2, 4, 9, 8))
    assert_same(ours, Call(), *heads, **options)
    if CALLS[name][1]:
        with operators_run() as operators:
            ours(*heads, **options)
        assert OURS in operators


def test_float64_and_jagged_tensors_run_as_stock():
    ours, x = tk.accelerate(Call()), torch.randn(2, 2, 5, 8, dtype=torch.float64)
    assert torch.equal(ours(x, x, x), Call()(x, x, x))
    rows = [torch.randn(3, 2, 8), torch.randn(5, 2, 8)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    assert torch.equal(ours(x, x, x).values(), Call()(x, x, x).values())


def test_a_wrong_call_raises_torchs_error_and_leaves_no_mode_behind():
    ours, heads = tk.accelerate(Call()), (torch.randn(2, 2, 5, 8), *torch.randn(2, 2, 2, 5, 4))
    modes = torch._C._len_torch_function_stack()
    with pytest.raises(RuntimeError) as error:
        ours(*heads)
    assert error.type is RuntimeError
    assert torch._C._len_torch_function_stack() == modes


def test_attention_dropout_has_torchs_rate():
    ours, x = tk.accelerate(Call()), torch.zeros(8, 4, 64, 64)
    with operators_run() as operators:
        weights = ours(x, x, torch.eye(64).expand_as(x), dropout_p=0.25)
    assert OURS in operators
    assert weights.eq(0).float().mean().item() == pytest.approx(0.25, abs=0.005)
    assert weights.max().item() == pytest.approx(1 / 64 / 0.75)


def test_the_dropout_module():
    ours, x = (
        tk.accelerate(nn.Dropout(0.25)),
        torch.ones(400, 400, device="cpu", requires_grad=True),
    )
    with operators_run() as operators:
        out = ours(x)
    out.sum().backward()
    assert "transformer_kernels::dropout" in operators
    assert out.eq(0).float().mean().item() == pytest.approx(0.25, abs=0.005)
    assert out.max().item() == pytest.approx(1 / 0.75)
    assert torch.equal(x.grad, out)
    assert ours(x.t()).stride() == x.t().stride()
    assert ours.eval()(x) is x


class Checkpointing(Attention):
    reentrant = False

    def attend(self, *heads):
        return checkpoint(super().attend, *heads, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["inside", "around"])
def test_a_checkpoint_repeats_the_dropout(where, reentrant):
    """With fixed queries and keys the output is linear in the values, whatever is dropped."""
    module = (Checkpointing if where == "inside" else Attention)(16, 0.5)
    module.reentrant, module.out.bias, module.qkv.bias = reentrant, None, None
    module.qkv.weight.data[:32] = 0
    model = tk.accelerate(nn.Sequential(module, nn.Dropout()))
    x = torch.randn(16, 32, 16, requires_grad=True)
    out = model(x) if where == "inside" else checkpoint(model, x, use_reentrant=reentrant)
    out.sum().backward()
    torch.testing.assert_close((x * x.grad).sum(), out.sum(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_compile_in_one_graph(is_checkpointed):
    torch.compiler.reset()
    theirs, x = randomized(Attention(16)), torch.randn(2, 7, 16, requires_grad=True)
    ours, graphs = tk.accelerate(copy.deepcopy(theirs)), []

    def run(x):
        return checkpoint(ours, x, use_reentrant=False) if is_checkpointed else ours(x)

    def noting(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    torch.testing.assert_close(torch.compile(run, fullgraph=True, backend=noting)(x), theirs(x))
    assert ("transformer_kernels.attention_forward" in graphs[0]) != is_checkpointed


class Breaking(Attention):
    def attend(self, *heads):
        torch._dynamo.graph_break()
        return F.scaled_dot_product_attention(*heads)


def test_compile_across_a_graph_break():
    theirs, modes = randomized(Breaking(16)), torch._C._len_torch_function_stack()
    ours = tk.accelerate(copy.deepcopy(theirs))
    ours.compile(backend="eager")
    for _ in range(2):
        assert_same(ours, theirs, torch.randn(2, 7, 16))
    assert torch._C._len_torch_function_stack() == modes


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_torchs_call(strict):
    theirs, x = randomized(Attention(16)), torch.randn(2, 7, 16)
    exported = torch.export.export(tk.accelerate(copy.deepcopy(theirs)), (x,), strict=strict)
    assert "aten.scaled_dot_product_attention" in exported.graph_module.code
    assert list(exported.state_dict) == list(theirs.state_dict())
    torch.testing.assert_close(exported.module()(-x), theirs(-x))
