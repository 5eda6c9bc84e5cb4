"""Calls and habits that torch accepts work here too, with torch's results."""

import contextlib
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import transformer_kernels as tk

from ..support.cases import attention_inputs
from ..test_operators import CALLS, leaves, on_kernels

attention = tk.scaled_dot_product_attention


@pytest.mark.parametrize("name", CALLS)
def test_a_gradient_of_zeros_that_has_no_memory(backend, name):
    inputs = leaves(name)
    outputs = CALLS[name][0](*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    used = outputs if name == "rotary" else outputs[:1]  # each of its outputs has its own input
    sum(output.sgn().sum() for output in used).backward()
    assert all(leaf.grad.eq(0).all() for leaf in inputs)


@pytest.mark.parametrize("name", ["key_padding_mask", "float key_padding_mask", "attn_mask"])
@pytest.mark.parametrize("need_weights", [False, True])
def test_a_mask_may_be_refilled_before_backward(backend, name, need_weights):
    query, key, value = attention_inputs(torch.float32)
    mask = torch.rand(37 if name == "attn_mask" else 2, 43) > 0.5
    mask = torch.where(mask, -math.inf, 0.0) if name.startswith("float") else mask
    options = {name.split()[-1]: mask, "need_weights": need_weights}
    outs = [attention(query.requires_grad_(), key, value, **options) for _ in range(2)]
    first, second = (out[0].square().sum() for out in outs)
    (expected,) = torch.autograd.grad(first, query)
    mask.zero_()
    assert torch.equal(torch.autograd.grad(second, query)[0], expected)


@pytest.mark.parametrize("create_graph", [False, True])
def test_linear_saves_only_what_torch_saves(backend, create_graph):
    x, weight, bias = torch.randn(2, 5, 8), torch.randn(8, 8), torch.randn(8)
    found = []
    for linear in (tk.linear, F.linear):
        leaf, trained, shift = (t.clone().requires_grad_() for t in (x, weight, bias))
        hidden, moved = leaf * 2, trained * 2
        hidden += linear(hidden, weight, shift)  # a frozen weight needs no input
        loss = (hidden + linear(x, moved, shift)).square().sum()
        moved.mul_(2), shift.detach().zero_()
        found.append(torch.autograd.grad(loss, (leaf, trained, shift), create_graph=create_graph))
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-5)


def test_a_graph_that_saved_a_cache_learns_of_a_write(backend):
    token, lengths = torch.randn(2, 2, 8), torch.tensor([1, 3])
    caches, gain = [torch.randn(2, 2, 5, 8) for _ in range(2)], torch.ones((), requires_grad=True)
    losses = [(cache * gain).sum() for cache in caches]
    tk.decode_attention(token, *caches, lengths)
    torch.autograd.grad(losses, gain, retain_graph=True)
    tk.decode_attention(token, *caches, lengths, key=token, value=token)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def block(x):
    x = tk.layer_norm(tk.linear(x, x[0, 0, :8], activation="gelu"), 8)
    return tk.softmax(attention(x, x, x, dropout_p=0.2)).sin().sum()


def partly_on_torch(x):
    with tk.use_backend("torch"):
        y = block(x)
    return block(x * y) + y


ROUTES = {
    "default": contextlib.nullcontext,
    "kernels": on_kernels,
    "torch": lambda: tk.use_backend("torch"),
}


@pytest.mark.parametrize("forward", ROUTES)
@pytest.mark.parametrize("backward", ROUTES)
@pytest.mark.parametrize("function", [block, partly_on_torch])
def test_a_checkpoint_is_recomputed_where_it_ran(device, forward, backward, function):
    x, losses = torch.randn(2, 2, 9, 8, requires_grad=True), []
    for run in (function, lambda x: checkpoint(function, x, use_reentrant=False)):
        torch.manual_seed(1)
        with ROUTES[forward]():
            losses.append(run(x))
    with ROUTES[backward]():
        assert torch.equal(*(torch.autograd.grad(loss, x)[0] for loss in losses))


@pytest.mark.parametrize(("forward", "backward"), [("torch", "kernels"), ("default", "torch")])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_recomputation_sees_the_pin_of_its_forward_pass(forward, backward, use_reentrant):
    pins = []

    def function(x):
        pins.append(tk.ops.routing.pinned())
        return x.sin().sum()

    with ROUTES[forward]():
        loss = checkpoint(function, torch.ones(3, requires_grad=True), use_reentrant=use_reentrant)
    with ROUTES[backward]():
        loss.backward()
    assert pins == [None if forward == "default" else forward] * 2


def test_a_checkpoint_may_be_recomputed_on_another_thread(device):
    x = torch.randn(2, 2, 9, 8, requires_grad=True)
    with on_kernels(), ThreadPoolExecutor(1) as pool:
        pool.submit(checkpoint(block, x, use_reentrant=False).backward).result()
    assert x.grad.abs().sum() > 0


def heads(x):
    if x.layout == torch.jagged:
        return x.unflatten(-1, (2, 128)).transpose(1, 2)
    return x.reshape(2, -1, 2, 128).transpose(1, 2).contiguous()


NESTED_CALLS = {
    "linear": lambda f, x, w: f.linear(x, w, w[0]),
    "layer_norm": lambda f, x, w: f.layer_norm(x, (256,), w[0], w[1]),
    "rms_norm": lambda f, x, w: f.rms_norm(x, (256,), w[0]),
    "softmax": lambda f, x, w: f.softmax(x, -1),
    "attention": lambda f, x, w: f.scaled_dot_product_attention(*[heads(x)] * 3).transpose(1, 2),
    "add_layer_norm": lambda f, x, w: (
        tk.add_layer_norm(x, x, *w[:2]) if f is tk else F.layer_norm(x + x, (256,), *w[:2])
    ),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("rows", [3, 300], ids=["small", "large"])
@pytest.mark.parametrize(
    ("name", "layout"),
    [(name, torch.jagged) for name in NESTED_CALLS]
    + [(name, torch.strided) for name in NESTED_CALLS if name != "rms_norm"],
)
def test_nested_tensors(device, name, layout, rows):
    x = torch.nested.nested_tensor([torch.randn(n, 256) for n in (rows, 2)], layout=layout)
    weight = torch.randn(256, 256)
    torch.testing.assert_close(*(NESTED_CALLS[name](f, x, weight).unbind() for f in (tk, F)))


@pytest.mark.parametrize(
    ("weight", "bias"),
    [((300, 512), shape) for shape in [(1, 300), (), (1,), (200, 300), (200, 1)]]
    + [((512,), None)],
)
@pytest.mark.parametrize("dropout_p", [0.0, 1e-9])
def test_every_shape_that_torchs_linear_takes(device, weight, bias, dropout_p):
    shapes = [shape for shape in ((200, 512), weight, bias) if shape is not None]
    inputs = [(torch.randn(shape) / 16).requires_grad_() for shape in shapes]
    outs = tk.linear(*inputs, activation="gelu", dropout_p=dropout_p), F.gelu(F.linear(*inputs))
    found = [(out, *torch.autograd.grad(out.mean(), inputs)) for out in outs]
    torch.testing.assert_close(*found)


def test_a_bias_of_one_row_runs_on_the_kernels(backend):
    x, weight, bias = torch.randn(3, 5, 8), torch.randn(6, 8), torch.randn(1, 6)
    torch.testing.assert_close(tk.linear(x, weight, bias), F.linear(x, weight, bias))


@pytest.mark.parametrize("kind", [torch.int64, torch.complex64])
def test_linear_takes_torchs_other_dtypes(kind):
    x = torch.randint(9, (400, 400)).to(kind)
    assert torch.equal(tk.linear(x, x), F.linear(x, x))


def test_torchs_options_for_the_fused_loss_are_accepted(device):
    x, weight, target = torch.randn(6, 4), torch.randn(5, 4), torch.randint(5, (6,))
    loss = tk.linear_cross_entropy(x, weight, target, options=None)
    torch.testing.assert_close(loss, F.cross_entropy(x @ weight.t(), target))


def test_autocast_on_mps():
    with FakeTensorMode():
        query = torch.empty(2, 2, 5, 8, device="mps")
        key = torch.empty(2, 2, 5, 8, device="mps", dtype=torch.float16)
        torch.set_autocast_enabled("mps", True)  # `torch.autocast` needs the device to exist
        try:
            out = attention(query, key, key, need_weights=True)[0]
        finally:
            torch.set_autocast_enabled("mps", False)
    assert out.dtype == torch.float16


def test_a_mask_of_fixed_size_fits_a_symbolic_input(device):
    def masked(x):
        return tk.softmax(x, mask=torch.arange(8, device=x.device) > 2)

    x = torch.randn(3, 8)
    compiled = torch.compile(masked, backend="eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(x), masked(x))
