"""A matrix product followed by one pass for its bias, activation and dropout."""

import math
from typing import Any

from torch import Tensor

from ..backends import kernels, products
from ..backends import torch as composed
from ..errors import ArgumentError
from . import autocast, checks, layout, routing
from .seed import draw_seed
from .registration import (
    Outputs,
    backward_needs_torch,
    differentiable_operator,
    needs_grad,
    operator,
    torch_gradients,
    wanted,
)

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
    dropout_p = checks.probability("dropout_p", dropout_p)
    input, weight, bias = checked_operands(input, weight, bias)
    backend = routing.choose("linear", input, weight, bias)
    args = (input, weight, bias, draw_seed(dropout_p, input), dropout_p, activation or "identity")
    if backend == "torch":
        return composed.linear(*args)
    return _forward(backend, needs_grad(input, weight, bias), *args)[0]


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
        checks.shape(bias_name, bias, (weight.size(0),))
    return input, weight, bias


def _matrix(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.size(-1))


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
    out = input.new_empty((*input.shape[:-1], weight.size(0)))
    # GELU's derivative needs the product; ReLU's can be read off the output.
    kept = layout.empty(out) if training and activation.startswith("gelu") else None
    if backend and out.numel():
        rows, bias = _matrix(out), layout.contiguous(bias)
        if activation == "identity" and seed is None:
            products.product(_matrix(input), weight.t(), bias, out=rows)
        else:
            product = rows if kept is None else _matrix(kept)
            products.product(_matrix(input), weight.t(), out=product)
            kernels(backend).activation_forward(rows, product, bias, seed, dropout_p, activation)
    return out, kept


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
    new = input.new_empty if grad_out.numel() else input.new_zeros
    grad_input = new(input.shape) if wants_input else None
    grad_weight = new(weight.shape) if wants_weight else None
    grad_bias = new(weight.shape[:1]) if wants_bias else None
    if backend and grad_out.numel():
        grad_product = upstream = _matrix(grad_out).contiguous()
        if activation != "identity" or seed is not None:
            grad_product = layout.empty(upstream)
            saved = None if saved is None else _matrix(saved).contiguous()
            bias = layout.contiguous(bias)
            kernels(backend).activation_backward(
                grad_product, grad_bias, upstream, saved, bias, seed, dropout_p, activation
            )
        elif grad_bias is not None:
            products.column_sums(upstream, out=grad_bias)
        if grad_input is not None:
            products.product(grad_product, weight, out=_matrix(grad_input))
        if grad_weight is not None:
            products.product(grad_product.t(), _matrix(input), out=grad_weight)
    return grad_input, grad_weight, grad_bias


def _save(ctx: Any, args: tuple[Any, ...], outputs: Outputs) -> None:
    input, weight, bias, seed, ctx.dropout_p, ctx.activation = args
    out, kept = outputs
    if kept is not None:
        ctx.mark_non_differentiable(kept)
    ctx.save_for_backward(input, weight, bias, out if ctx.activation == "relu" else kept, seed)


def _gradients(ctx: Any, grad_out: Tensor, _: None) -> Outputs:
    input, weight, bias, saved, seed = ctx.saved_tensors
    options = (seed, ctx.dropout_p, ctx.activation)
    if backward_needs_torch(grad_out):
        return torch_gradients(
            lambda x, w, b: (composed.linear(x, w, b, *options),),
            (input, weight, bias),
            (grad_out,),
        )
    return _backward(ctx.backend, grad_out, input, weight, bias, saved, *options, *wanted(ctx)[:3])


_forward = differentiable_operator(_linear_forward, _save, _gradients)
_backward = operator(_linear_backward)
