"""Softmax with a fused scale, mask and causal mask."""

from typing import Any

import torch
from torch import Tensor

from ..backends import kernels
from ..backends import torch as composed
from ..errors import ArgumentError
from . import autocast, checks, layout, routing
from .registration import (
    Gradients,
    backward_needs_torch,
    differentiable_operator,
    has_data,
    operator,
)
from .signature import once_per_signature


def softmax(
    input: Tensor,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    mask: Tensor | None = None,
    scale: float = 1.0,
    is_causal: bool = False,
) -> Tensor:
    """`softmax(input * scale + mask)` along `dim`.

    `mask` broadcasts to `input`: a bool one keeps where True, and a float one is added. `is_causal`
    hides column j from row i < j of the last two dimensions. A row that they hide wholly is zero.
    """
    scale, dim = checks.number("scale", scale), checks.integer("dim", dim)
    is_plain = mask is None and scale == 1.0 and not is_causal
    is_inner = dim != -1 and isinstance(input, Tensor) and dim != max(input.dim() - 1, 0)
    route, out_dtype, casts = _plan((input, mask), dtype, is_plain, is_inner)
    if input.is_nested:
        if mask is not None or is_causal:
            raise ArgumentError("a nested input takes no mask or is_causal")
        return torch.softmax(input if scale == 1.0 else input * scale, dim, dtype)
    rank = input.dim()
    if is_inner and not -rank <= dim < rank:
        raise IndexError(f"dim must be between {-rank} and {rank - 1}, not {dim}")
    backend = route.at(input.numel())
    if backend == "torch" and is_plain:
        return torch.softmax(input, dim, dtype)
    if rank == 0:
        return softmax(input[None], dim, dtype, mask=mask, scale=scale, is_causal=is_causal)[0]
    if is_causal and (is_inner or rank < 2):
        raise ArgumentError("is_causal needs a softmax along the last of two or more dims")
    if casts:
        input = input.to(out_dtype)
    if mask is not None:
        mask = checks.mask("mask", mask, input.shape, input)
    if is_inner:
        input = input.transpose(dim, -1)
        if mask is not None:
            mask = checks.mask("mask", mask.transpose(dim, -1), input.shape, input)
    if backend == "torch":
        out = composed.softmax(input, mask, scale, bool(is_causal), out_dtype)
    else:
        out = _forward(backend, route.training, input, mask, scale, bool(is_causal), out_dtype)
    return out.transpose(dim, -1).contiguous() if is_inner else out


@once_per_signature
def _plan(
    input: Tensor, mask: Tensor | None, dtype: torch.dtype | None, is_plain: bool, is_inner: bool
) -> tuple[routing.Route, torch.dtype, bool]:
    """The route, the result's dtype, and whether the input is cast to that first."""
    checks.tensor("input", input)
    casts = False
    if dtype is None:
        checks.floating("input", input)
        dtype = autocast.result_dtype("softmax.int", input, input.dtype)
    elif not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ArgumentError(f"dtype must be a floating-point dtype, not {dtype}")
    else:
        casts = dtype != torch.float32 or input.dtype not in routing.KERNEL_DTYPES
    scores = input.to(dtype) if casts else input
    if mask is not None:
        mask = checks.mask_values("mask", mask, scores)
    rival = ("inner softmax" if is_inner else "softmax") if is_plain else None
    return routing.route("softmax", scores, mask, rival=rival), dtype, casts


def softmax_forward(
    backend: str,
    training: bool,
    input: Tensor,
    mask: Tensor | None,
    scale: float,
    is_causal: bool,
    dtype: torch.dtype,
) -> Tensor:
    out = layout.empty(input, dtype)
    if has_data(out):
        mask = None if mask is None else layout.unit_stride(mask)
        kernels(backend).softmax_forward(out, input.contiguous(), mask, scale, is_causal)
    return out


def softmax_backward(
    backend: str, grad_out: Tensor, out: Tensor, scale: float, dtype: torch.dtype
) -> Tensor:
    grad_input = layout.empty(out, dtype)
    if has_data(grad_input):
        kernels(backend).softmax_backward(
            grad_input, grad_out.contiguous(), out.contiguous(), scale
        )
    return grad_input


def _save(ctx: Any, args: Any, out: Tensor) -> None:
    ctx.scale, ctx.input_dtype = args.scale, args.input.dtype
    ctx.mask_shape = None if args.mask is None else args.mask.shape
    ctx.save_for_backward(out)


def _gradients(ctx: Any, wanted: Any, grad_out: Tensor) -> Gradients:
    (out,) = ctx.saved_tensors
    # The mask's gradient is that of the scores: taken before the scale, and summed in float32.
    scale, dtype = (1.0, torch.float32) if wanted.mask else (ctx.scale, ctx.input_dtype)
    if backward_needs_torch(grad_out):
        grad = composed.softmax_backward(grad_out, out, scale)
    else:
        grad = _backward(ctx.backend, grad_out, out, scale, dtype)
    if wanted.mask:
        return {"input": grad * ctx.scale, "mask": grad.sum_to_size(ctx.mask_shape)}
    return {"input": grad}


_forward = differentiable_operator(softmax_forward, _save, _gradients)
_backward = operator(softmax_backward)
