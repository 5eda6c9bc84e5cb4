"""A matrix product followed by one pass for its bias, activation and dropout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import kernels, products
from ..backends import torch as composed
from ..backends.products import as_matrix
from ..errors import ArgumentError
from . import autocast, checks, layout, routing
from .registration import (
    Outputs,
    backward_needs_torch,
    differentiable_operator,
    needs_grad,
    operator,
    torch_gradients,
    wanted,
)
from .seed import draw_seed

ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh")


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """`dropout(activation(input @ weight.T + bias))`.

    `activation` is None, "relu", "gelu" (the exact one, with erf) or "gelu_tanh".
    """
    if activation not in ACTIVATIONS:
        raise ArgumentError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
    if dropout_p == 0.0 and _torch_is_as_fast(input, weight, activation):
        try:
            return composed.linear(input, weight, bias, None, 0.0, activation or "identity")
        except (RuntimeError, TypeError):
            pass  # the checks below name the argument
    dropout_p = checks.probability("dropout_p", dropout_p)

    def stock() -> Tensor:
        return composed.linear(input, weight, bias, None, dropout_p, activation or "identity")

    if routing.is_nested("linear", input):
        return stock()
    try:
        input, weight, bias = checked_operands(input, weight, bias)
    except ArgumentError as error:  # such as integers, a weight vector, or a bias for each row
        return routing.left_to_torch("linear", error, stock, input, weight, bias)
    backend = routing.choose("linear", input, weight, bias)
    args = (input, weight, bias, draw_seed(dropout_p, input), dropout_p, activation or "identity")
    if backend == "torch":
        return composed.linear(*args)
    return _forward(backend, needs_grad(input, weight, bias), *args)[0]


def _torch_is_as_fast(input: Tensor, weight: Tensor, activation: str | None) -> bool:
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
        return False
    if not routing.counts_overhead():  # on a CPU the operator chooses by size, at run time
        return activation is None and not input.is_cpu and not routing.pinned()
    sizes = weight.shape
    if len(sizes) != 2 or sizes[1] == 0:
        return False
    rows = input.numel() // sizes[1]
    if activation and not routing.is_small(input, rows * sizes[0]):
        return False
    if not input.is_cpu:
        return True
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
    return not products.beats_torch(rows, sizes[1], sizes[0], dtype)


def checked_operands(
    input: Tensor, weight: Tensor, bias: Tensor | None, prefix: str = ""
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The operands of a projection, in autocast's dtype. `prefix` starts the parameters' names."""
    weight_name, bias_name = prefix + "weight", prefix + "bias"
    checks.floating("input", input)
    checks.floating(weight_name, weight, input)
    if bias is not None:
        checks.floating(bias_name, bias, input)
    input, weight, bias = autocast.lowered(input, weight, bias)
    checks.dimensions(weight_name, weight, "out_features", "in_features")
    checks.same_dtype(weight_name, weight, input)
    if input.dim() == 0 or input.size(-1) != weight.size(1):
        raise ArgumentError(
            f"input's last dimension must be {weight_name}'s, {weight.size(1)}, "
            f"but its shape is {tuple(input.shape)}"
        )
    if bias is not None:
        checks.same_dtype(bias_name, bias, input)
        if 1 < bias.dim() <= input.dim() and bias.numel() == bias.size(-1):
            bias = bias.reshape(-1)
        checks.shape(bias_name, bias, (weight.size(0),))
    return input, weight, bias


def _shaped(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    """Not a view in autograd's eyes, which would forbid changing the result in place."""
    return matrix if len(shape) == 2 else matrix.view(shape).detach()


def _linear_forward(
    backend: str,
    training: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
) -> Outputs:
    shape = (*input.shape[:-1], weight.size(0))
    # GELU's derivative needs the product; ReLU's can be read off the output.
    keeps_product = training and activation.startswith("gelu")
    if not backend or 0 in shape:
        return input.new_empty(shape), input.new_empty(shape) if keeps_product else None
    if activation == "identity" and seed is None:
        return _shaped(products.product(backend, as_matrix(input), weight.t(), bias), shape), None
    product = products.product(backend, as_matrix(input), weight.t())
    out, bias = layout.empty(product) if keeps_product else product, layout.contiguous(bias)
    kernels(backend).activation_forward(out, product, bias, seed, dropout_p, activation)
    return _shaped(out, shape), _shaped(product, shape) if keeps_product else None


def _linear_backward(
    backend: str,
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    saved: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
    wants_input: bool,
    wants_weight: bool,
    wants_bias: bool,
) -> Outputs:
    if not backend or grad_out.numel() == 0:
        shapes = (input.shape, weight.shape, weight.shape[:1])
        wants = (wants_input, wants_weight, wants_bias)
        return tuple(
            input.new_zeros(s) if want else None for s, want in zip(shapes, wants, strict=True)
        )
    grad_product = upstream = as_matrix(grad_out).contiguous()
    grad_input = grad_weight = None
    grad_bias = input.new_empty(weight.shape[:1]) if wants_bias else None
    if activation != "identity" or seed is not None:
        grad_product = layout.empty(upstream)
        saved = None if saved is None else as_matrix(saved).contiguous()
        kernels(backend).activation_backward(
            grad_product,
            grad_bias,
            upstream,
            saved,
            layout.contiguous(bias),
            seed,
            dropout_p,
            activation,
        )
    elif grad_bias is not None:
        torch.sum(upstream, 0, out=grad_bias)
    if wants_input:
        grad_input = _shaped(products.product(backend, grad_product, weight), input.shape)
    if wants_weight:
        grad_weight = products.product(backend, grad_product.t(), as_matrix(input))
    return grad_input, grad_weight, grad_bias


def _needed_by(factor: Tensor, other: Tensor) -> Tensor:
    """`other` if `factor` takes a gradient, and otherwise only its shape."""
    return other if factor.requires_grad else other.new_empty(()).expand(other.shape)


def _save(ctx: Any, args: tuple[Any, ...], outputs: Outputs) -> None:
    input, weight, bias, seed, ctx.dropout_p, ctx.activation = args
    out, kept = outputs
    if kept is not None:
        ctx.mark_non_differentiable(kept)
    if ctx.activation == "identity":
        # As torch does, keep only what a gradient needs: the caller may overwrite the rest.
        input, weight = _needed_by(weight, input), _needed_by(input, weight)
        bias = None
    ctx.save_for_backward(input, weight, bias, out if ctx.activation == "relu" else kept, seed)


def _gradients(ctx: Any, grad_out: Tensor, _: None) -> Outputs:
    input, weight, bias, saved, seed = ctx.saved_tensors
    options = (seed, ctx.dropout_p, ctx.activation)
    wants = wanted(ctx)[:3]
    if not backward_needs_torch(grad_out):
        return _backward(ctx.backend, grad_out, input, weight, bias, saved, *options, *wants)
    if ctx.activation != "identity":
        return torch_gradients(
            lambda x, w, b: (composed.linear(x, w, b, *options),),
            (input, weight, bias),
            (grad_out,),
        )
    grad = composed.dropout(grad_out, seed, ctx.dropout_p)
    with autocast.disabled(grad):
        return (
            grad @ weight if wants[0] else None,
            as_matrix(grad).t() @ as_matrix(input) if wants[1] else None,
            as_matrix(grad).sum(0) if wants[2] else None,
        )


_forward = differentiable_operator(_linear_forward, _save, _gradients)
_backward = operator(_linear_backward)
