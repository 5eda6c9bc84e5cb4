"""The registered operators, and the derivatives that no kernel takes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import transformer_kernels as tk

pytestmark = pytest.mark.usefixtures("device")


def offsets():
    return torch.tensor([0, 2, 5], dtype=torch.int32)


def labels():
    return torch.tensor([0, 3, -100, 1, 2])


# name: (function, shapes of its inputs)
CALLS = {
    "softmax": (
        lambda x, mask: tk.softmax(x, mask=mask, scale=0.5, is_causal=True),
        [(2, 5, 8), (8,)],
    ),
    "layer_norm": (lambda x, w, b: tk.layer_norm(x, 8, w, b), [(5, 8), (8,), (8,)]),
    "rms_norm": (lambda x, w: tk.rms_norm(x, 8, w, 1e-6), [(5, 8), (8,)]),
    "add_layer_norm": (
        lambda *args: tk.add_layer_norm(*args, dropout_p=0.2, return_sum=True),
        [(5, 8), (5, 8), (8,), (8,)],
    ),
    "add_rms_norm": (
        lambda *args: tk.add_rms_norm(*args, 1e-6, dropout_p=0.2, return_sum=True),
        [(5, 8), (5, 8), (8,)],
    ),
    "gated_activation": (lambda x: tk.gated_activation(*x.chunk(2, -1)), [(2, 5, 8)]),
    "rotary": (
        lambda query, key: tk.rotary(query, key, *torch.linspace(-1, 1, 60).view(2, 1, 5, 6)),
        [(2, 2, 5, 8), (2, 1, 5, 8)],
    ),
    "rotary with learned tables": (
        lambda x, cos, sin: tk.rotary(x, x, cos, sin, interleaved=True),
        [(2, 2, 5, 8), (2, 5, 8), (2, 5, 8)],
    ),
    "linear": (
        lambda *args: tk.linear(*args, activation="gelu", dropout_p=0.2),
        [(2, 5, 8), (6, 8), (6,)],
    ),
    "dropout": (lambda x: tk.ops.dropout(x, 0.3), [(5, 8)]),
    "attention": (
        lambda x, bias: tk.scaled_dot_product_attention(x, x, x, bias, 0.2, need_weights=True),
        [(2, 2, 5, 8), (5, 5)],
    ),
    "varlen_attention": (
        lambda *qkv: tk.varlen_attention(*qkv, offsets(), offsets(), 3, 3, 0.2),
        [(5, 2, 8)] * 3,
    ),
    "cross_entropy": (lambda x: tk.cross_entropy(x, labels(), label_smoothing=0.1), [(5, 8)]),
    "linear_cross_entropy": (
        lambda x, w: tk.linear_cross_entropy(x, w, labels()),
        [(5, 8), (6, 8)],
    ),
    "linear_cross_entropy rows": (
        lambda x, w: tk.linear_cross_entropy(x, w, labels(), reduction="none"),
        [(5, 8), (6, 8)],
    ),
}


def on_kernels():
    return tk.use_backend("triton" if torch.cuda.is_available() else "cpp")


def loss_of(name, inputs):
    torch.manual_seed(1)
    outputs = CALLS[name][0](*inputs)
    return sum(out.sin().sum() for out in (outputs if isinstance(outputs, tuple) else [outputs]))


def leaves(name):
    return [torch.randn(shape, requires_grad=True) for shape in CALLS[name][1]]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "transformer_kernels":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name, monkeypatch):
    # Every output is compared, and a back end may leave a part of attention's `stats` unused.
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    inputs = leaves(name)
    with on_kernels(), Recorder() as recorder:
        loss = loss_of(name, inputs)
        forward_calls = len(recorder.calls)
        loss.backward()
    assert forward_calls > 0
    for index, (op, args) in enumerate(recorder.calls):

        def fresh(tensor, is_forward=index < forward_calls):
            return tensor.detach().clone().requires_grad_(is_forward and tensor.requires_grad)

        torch.library.opcheck(op, tree_map_only(torch.Tensor, fresh, args))


def test_decode_attention_declares_that_it_writes_the_cache():
    token, lengths = torch.randn(2, 2, 8), torch.tensor([1, 3], dtype=torch.int32)

    def step(keys, values):
        return tk.decode_attention(token, keys, values, lengths, key=token, value=token)

    caches = [torch.randn(2, 2, 5, 8) for _ in range(2)]
    copies = [cache.clone() for cache in caches]
    with Recorder() as recorder:
        expected = step(*caches)
    torch.library.opcheck(*recorder.calls[0])
    torch.testing.assert_close(
        (torch.compile(step, fullgraph=True)(*copies), copies), (expected, caches)
    )


@pytest.mark.parametrize("name", CALLS)
def test_second_derivatives(name):
    inputs, found = leaves(name), []
    for backend in (on_kernels(), tk.use_backend("torch")):
        with backend:
            grads = torch.autograd.grad(loss_of(name, inputs), inputs, create_graph=True)
            found.append((grads, torch.autograd.grad(sum(g.square().sum() for g in grads), inputs)))
    torch.testing.assert_close(*found, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("name", CALLS)
def test_float64_passes_gradcheck(name):
    inputs = [leaf.detach().double().requires_grad_() for leaf in leaves(name)]
    assert torch.autograd.gradcheck(lambda *args: loss_of(name, args), inputs, fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_batched_gradients_and_backward_twice(name):
    inputs = leaves(name)
    with on_kernels():
        loss = loss_of(name, inputs)
    once = torch.autograd.grad(loss, inputs, retain_graph=True)
    assert all(map(torch.equal, torch.autograd.grad(loss, inputs, retain_graph=True), once))
    batched = torch.autograd.grad(loss, inputs, torch.tensor([1.0, 2.0]), is_grads_batched=True)
    torch.testing.assert_close(
        batched, [torch.stack([g, 2 * g]) for g in once], atol=1e-4, rtol=1e-4
    )


def test_outputs_may_be_changed_in_place():
    x, weight = torch.randn(2, 3, 8, requires_grad=True), torch.randn(8, 8)
    with on_kernels():
        tk.layer_norm(tk.linear(x, weight).relu_(), 8).mul_(2).sin().sum().backward()
    plain = torch.nn.functional.layer_norm((x @ weight.t()).relu(), (8,)).mul(2).sin().sum()
    torch.testing.assert_close(x.grad, torch.autograd.grad(plain, x)[0], atol=1e-4, rtol=1e-4)
