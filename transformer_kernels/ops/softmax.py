"""Softmax with a fused scale, mask and causal mask."""

from typing import Any

import torch
from torch import Tensor

from ..backends import kernels
from ..backends import torch as composed
from ..errors import ArgumentError
from . import autocast, checks, layout, routing
from .registration import (
    Outputs,
    backward_needs_torch,
    differentiable_operator,
    needs_grad,
    operator,
    wanted,
)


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
    if mask is None and scale == 1.0 and not is_causal and _torch_is_as_fast(input, dim):
        try:
            return torch.softmax(input, dim, dtype)
        except (RuntimeError, TypeError, IndexError):
            pass  # the checks below name the argument
    checks.tensor("input", input)
    if routing.is_nested("softmax", input):
        if mask is not None or is_causal:
            raise ArgumentError("a nested input takes no mask or is_causal")
        return torch.softmax(input if scale == 1.0 else input * scale, dim, dtype)
    scale = checks.number("scale", scale)
    if dtype is not None:
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise ArgumentError(f"dtype must be a floating-point dtype, not {dtype}")
        if dtype != torch.float32 or input.dtype not in routing.KERNEL_DTYPES:
            input = input.to(dtype)
    else:
        checks.floating("input", input)
        dtype = autocast.result_dtype("softmax.int", input, input.dtype)
    rank = input.dim()
    if rank == 0:
        return softmax(input[None], dim, dtype, mask=mask, scale=scale, is_causal=is_causal)[0]
    dim = checks.integer("dim", dim)
    if not -rank <= dim < rank:
        raise IndexError(f"dim must be between {-rank} and {rank - 1}, not {dim}")
    is_inner = dim % rank != rank - 1
    if is_causal and (is_inner or rank < 2):
        raise ArgumentError("is_causal needs a softmax along the last of two or more dims")
    if mask is not None:
        mask = checks.mask("mask", mask, input.shape, input)
    if not is_inner:
        return _along_last(input, mask, scale, bool(is_causal), dtype)
    input = input.transpose(dim, -1)
    if mask is not None:
        mask = checks.mask("mask", mask.transpose(dim, -1), input.shape, input)
    return _along_last(input, mask, scale, False, dtype).transpose(dim, -1).contiguous()


def _torch_is_as_fast(input: Tensor, dim: int) -> bool:
    """Along an inner dimension, torch strides across rows where we would transpose."""
    if routing.is_small(input):
        return True
    return isinstance(input, Tensor) and dim not in (-1, input.dim() - 1) and not routing.pinned()


def _along_last(
    input: Tensor, mask: Tensor | None, scale: float, is_causal: bool, dtype: torch.dtype
) -> Tensor:
    backend = routing.choose("softmax", input, mask)
    if backend == "torch":
        return composed.softmax(input, mask, scale, is_causal, dtype)
    return _forward(backend, needs_grad(input, mask), input, mask, scale, is_causal, dtype)[0]


def _softmax_forward(
    backend: str,
    training: bool,
    input: Tensor,
    mask: Tensor | None,
    scale: float,
    is_causal: bool,
    dtype: torch.dtype,
) -> Outputs:
    out = layout.empty(input, dtype)
    if backend and out.numel():
        mask = None if mask is None else layout.unit_stride(mask)
        kernels(backend).softmax_forward(out, input.contiguous(), mask, scale, is_causal)
    return (out,)


def _softmax_backward(
    backend: str, grad_out: Tensor, out: Tensor, scale: float, dtype: torch.dtype
) -> Outputs:
    grad_input = layout.empty(out, dtype)
    if backend and out.numel():
        kernels(backend).softmax_backward(
            grad_input, grad_out.contiguous(), out.contiguous(), scale
        )
    return (grad_input,)


def _save(ctx: Any, args: tuple[Any, ...], outputs: Outputs) -> None:
    input, mask, ctx.scale = args[:3]
    ctx.input_dtype = input.dtype
    ctx.mask_shape = None if mask is None else mask.shape
    ctx.save_for_backward(outputs[0])


def _gradients(ctx: Any, grad_out: Tensor) -> Outputs:
    (out,) = ctx.saved_tensors
    wants_mask = wanted(ctx)[1]
    # The mask's gradient is that of the scores: taken before the scale, and summed in float32.
    scale, dtype = (1.0, torch.float32) if wants_mask else (ctx.scale, ctx.input_dtype)
    if backward_needs_torch(grad_out):
        grad = composed.softmax_backward(grad_out, out, scale)
    else:
        (grad,) = _backward(ctx.backend, grad_out, out, scale, dtype)
    return (grad * ctx.scale, grad.sum_to_size(ctx.mask_shape)) if wants_mask else (grad,)


_forward = differentiable_operator(_softmax_forward, _save, _gradients)
_backward = operator(_softmax_backward)
