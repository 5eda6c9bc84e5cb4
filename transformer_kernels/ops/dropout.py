"""Dropout on its own. It keeps only its seed for the backward pass, and no mask."""

import math
from typing import Any

from torch import Tensor

from ..backends import kernels
from ..backends import torch as composed
from . import layout, routing
from .registration import Outputs, backward_needs_torch, differentiable_operator, needs_grad
from .seed import draw_seed


def dropout(input: Tensor, p: float) -> Tensor:
    """For the module layer, where there is nothing to fuse it with."""
    seed = None if routing.is_nested("dropout", input) else draw_seed(p, input)
    if seed is None:
        return composed.dropout(input, None, p)
    backend = routing.choose("dropout", input)
    if backend == "torch":
        return composed.dropout(input, seed, p)
    return _forward(backend, needs_grad(input), input, seed, p)[0]


def _dropout(backend: str, training: bool, input: Tensor, seed: Tensor, p: float) -> Outputs:
    out = layout.empty(input)
    if backend and out.numel():
        shape = (math.prod(input.shape[:-1]), input.size(-1))
        rows = input.contiguous().view(shape)
        kernels(backend).activation_forward(out.view(shape), rows, None, seed, p, "identity")
    return (out,)


def _save(ctx: Any, args: tuple[Any, ...], outputs: Outputs) -> None:
    _, seed, ctx.p = args
    ctx.save_for_backward(seed)


def _gradients(ctx: Any, grad_out: Tensor) -> Outputs:
    (seed,) = ctx.saved_tensors
    if backward_needs_torch(grad_out):
        return (composed.dropout(grad_out, seed, ctx.p),)
    return _forward(ctx.backend, False, grad_out, seed, ctx.p)


_forward = differentiable_operator(_dropout, _save, _gradients)
