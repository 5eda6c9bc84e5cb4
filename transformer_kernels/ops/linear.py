"""A matrix product followed by one pass for its bias, activation and dropout."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import kernels, products
from ..backends import torch as composed
from ..backends.products import as_matrix
from ..errors import ArgumentError
from . import autocast, checks, int8_weight, layout, routing
from .dropout import dropout
from .registration import (
    Gradients,
    backward_needs_torch,
    differentiable_operator,
    has_data,
    operator,
    torch_gradients,
)
from .seed import draw_seed
from .signature import once_per_signature

ACTIVATIONS = (None, *(name for name in composed.ACTIVATIONS if name != "identity"))


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """`dropout(activation(input @ weight.T + bias))`.

    `activation` is None, "relu", "gelu" (the exact one, with erf), "gelu_tanh" or "silu".
    """
    dropout_p = checks.probability("dropout_p", dropout_p)
    if int8_weight.is_int8(weight) and activation in ACTIVATIONS and isinstance(input, Tensor):
        return dropout(int8_weight.linear(input, weight, bias, activation or "identity"), dropout_p)
    route, casts = _plan((input, weight, bias), activation, dropout_p != 0.0)
    if casts:
        input, weight, bias = autocast.lowered(input, weight, bias)
    backend, seed = "torch", None
    if not input.is_nested:
        shape, sizes = input.shape, weight.shape
        fits = len(sizes) == 2 and len(shape) > 0 and shape[-1] == sizes[1]
        if not fits or (bias is not None and bias.shape != (sizes[0],)):
            bias, fits = _unusual_shapes(input, weight, bias)
        if fits:
            columns, depth = sizes
            rows = input.numel() // depth if depth else math.prod(shape[:-1])
            backend = route.for_product(input, rows, depth, columns)
            seed = draw_seed(dropout_p, input) if dropout_p else None
    if backend != "torch":
        name = activation or "identity"
        return _forward(backend, route.training, input, weight, bias, seed, dropout_p, name)[0]
    if activation is None and not dropout_p:
        return F.linear(input, weight, bias)
    return composed.linear(input, weight, bias, seed, dropout_p, activation or "identity")


@once_per_signature
def _plan(
    input: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, has_dropout: bool
) -> tuple[routing.Route, bool]:
    """The route, and whether autocast casts an operand."""
    if activation not in ACTIVATIONS:
        raise ArgumentError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
    dtype, casts = check_operands(input, weight, bias)
    obstacle = None if dtype.is_floating_point else f"the kernels do not multiply {dtype}"
    rival = None if has_dropout else "linear+activation" if activation else "linear"
    route = routing.route(
        "linear", input, weight, bias, obstacle=obstacle, rival=rival, dtype=dtype
    )
    return route, casts and route.backend != "torch"


def check_operands(
    input: Tensor, weight: Tensor, bias: Tensor | None, prefix: str = ""
) -> tuple[torch.dtype, bool]:
    """The product's dtype, and whether autocast casts to it. `prefix` starts the two names."""
    checks.tensor("input", input)
    dtype = autocast.lowered_dtype(input)
    casts = dtype != input.dtype
    for name, operand in (("weight", weight), ("bias", bias)):
        if operand is None and name == "bias":
            continue
        checks.tensor(prefix + name, operand, input)  # type: ignore[arg-type]
        assert operand is not None
        if type(operand) in routing.PLAIN_TYPES:  # a quantised subclass has its own rules
            if autocast.lowered_dtype(operand) != dtype:
                raise ArgumentError(
                    f"{prefix}{name} has dtype {operand.dtype}, but must have {dtype}"
                )
            casts = casts or operand.dtype != dtype
    return dtype, casts


def check_shapes(
    input: Tensor, weight: Tensor, bias: Tensor | None, prefix: str = ""
) -> Tensor | None:
    """Of a matrix and one bias for each of its rows. Returns the bias as a vector."""
    checks.dimensions(prefix + "weight", weight, "out_features", "in_features")
    _check_depth(input, weight, prefix)
    if bias is not None:
        if 1 < bias.dim() <= input.dim() and bias.numel() == bias.size(-1):
            bias = bias.reshape(-1)
        checks.shape(prefix + "bias", bias, (weight.size(0),))
    return bias


def _check_depth(input: Tensor, weight: Tensor, prefix: str = "") -> None:
    if input.dim() == 0 or input.size(-1) != weight.size(-1):
        raise ArgumentError(
            f"input's last dimension must be {prefix}weight's, {weight.size(-1)}, "
            f"but its shape is {tuple(input.shape)}"
        )


def _unusual_shapes(
    input: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor | None, bool]:
    """The bias, and whether the kernels take these shapes.

    Torch also takes a vector as the weight, and any bias that broadcasts to the output.
    """
    if weight.dim() == 2:
        is_row = bias is None or (bias.dim() > 0 and bias.numel() == bias.size(-1) == len(weight))
        if is_row:
            return check_shapes(input, weight, bias), True
    elif weight.dim() != 1:
        checks.dimensions("weight", weight, "out_features", "in_features")
    _check_depth(input, weight)
    if bias is not None:
        checks.broadcasts("bias", bias, (*input.shape[:-1], *weight.shape[:-1]))
    routing.choose("linear", input, obstacle="the kernels take a matrix and a row of biases")
    return bias, False


def linear_forward(
    backend: str,
    training: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the product if the backward pass needs it."""
    shape = (*input.shape[:-1], weight.shape[0])
    # ReLU's derivative can be read off the output.
    keeps_product = training and activation not in ("identity", "relu")
    product = input.new_empty(shape)
    out = torch.empty_like(product) if keeps_product else product
    if has_data(out):
        is_plain = activation == "identity" and seed is None
        rows = as_matrix(product)
        products.product(backend, as_matrix(input), weight.t(), bias if is_plain else None, rows)
        if not is_plain:
            out_rows = as_matrix(out) if keeps_product else rows
            bias = layout.contiguous(bias)
            kernels(backend).activation_forward(out_rows, rows, bias, seed, dropout_p, activation)
    return out, product if keeps_product else None


def linear_backward(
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
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    runs = has_data(grad_out)
    new = input.new_empty if runs else input.new_zeros
    grad_input = new(input.shape) if wants_input else None
    grad_weight = new(weight.shape) if wants_weight else None
    grad_bias = new(weight.shape[0]) if wants_bias else None
    if not runs:
        return grad_input, grad_weight, grad_bias
    grad_product = upstream = as_matrix(grad_out).contiguous()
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
    if grad_input is not None:
        products.product(backend, grad_product, weight, out=as_matrix(grad_input))
    if grad_weight is not None:
        products.product(backend, grad_product.t(), as_matrix(input), out=grad_weight)
    return grad_input, grad_weight, grad_bias


def _needed_by(factor: Tensor, other: Tensor) -> Tensor:
    """`other` if `factor` takes a gradient, and otherwise only its shape."""
    return other if factor.requires_grad else other.new_empty(()).expand(other.shape)


def _save(ctx: Any, args: Any, outputs: tuple[Tensor, Tensor | None]) -> None:
    (out, product), input, weight, bias = outputs, args.input, args.weight, args.bias
    ctx.dropout_p, ctx.activation = args.dropout_p, args.activation
    if product is not None:
        ctx.mark_non_differentiable(product)
    if args.activation == "identity":
        # As torch does, keep only what a gradient needs: the caller may overwrite the rest.
        input, weight, bias = _needed_by(weight, input), _needed_by(input, weight), None
    saved = out if args.activation == "relu" else product
    ctx.save_for_backward(input, weight, bias, saved, args.seed)


def _gradients(ctx: Any, wanted: Any, grad_out: Tensor, _: None) -> Gradients:
    input, weight, bias, saved, seed = ctx.saved_tensors
    options = (seed, ctx.dropout_p, ctx.activation)
    if not backward_needs_torch(grad_out):
        wants = wanted.input, wanted.weight, wanted.bias
        grad_input, grad_weight, grad_bias = _backward(
            ctx.backend, grad_out, input, weight, bias, saved, *options, *wants
        )
        return {"input": grad_input, "weight": grad_weight, "bias": grad_bias}
    if ctx.activation != "identity":
        return torch_gradients(
            lambda input, weight, bias: (composed.linear(input, weight, bias, *options),),
            (grad_out,),
            input=input,
            weight=weight,
            bias=bias,
        )
    grad = composed.dropout(grad_out, seed, ctx.dropout_p)
    with autocast.disabled(grad):
        return {
            "input": grad @ weight if wanted.input else None,
            "weight": as_matrix(grad).t() @ as_matrix(input) if wanted.weight else None,
            "bias": as_matrix(grad).sum(0) if wanted.bias else None,
        }


_forward = differentiable_operator(linear_forward, _save, _gradients)
_backward = operator(linear_backward)
