"""Dropout on its own. It keeps only its seed for the backward pass, and no mask."""

from typing import Any

from torch import Tensor

from ..backends import kernels
from ..backends import torch as composed
from ..backends.products import as_matrix
from . import layout, routing
from .registration import Gradients, backward_needs_torch, differentiable_operator, has_data
from .seed import draw_seed
from .signature import once_per_signature


def dropout(input: Tensor, p: float) -> Tensor:
    """For the module layer, where there is nothing to fuse it with."""
    if p == 0.0:
        return input
    route = _plan((input,))
    seed = None if input.is_nested else draw_seed(p, input)
    if seed is None or route.backend == "torch":
        return composed.dropout(input, seed, p)
    return _forward(route.backend, route.training, input, seed, p)


@once_per_signature
def _plan(input: Tensor) -> routing.Route:
    return routing.route("dropout", input)


def _dropout(backend: str, training: bool, input: Tensor, seed: Tensor, p: float) -> Tensor:
    out = layout.empty(input)
    if has_data(out):
        rows = as_matrix(input.contiguous())
        kernels(backend).activation_forward(as_matrix(out), rows, None, seed, p, "identity")
    return out


def _save(ctx: Any, args: Any, out: Tensor) -> None:
    ctx.p = args.p
    ctx.save_for_backward(args.seed)


def _gradients(ctx: Any, wanted: Any, grad_out: Tensor) -> Gradients:
    (seed,) = ctx.saved_tensors
    if backward_needs_torch(grad_out):
        return {"input": composed.dropout(grad_out, seed, ctx.p)}
    return {"input": _forward(ctx.backend, False, grad_out, seed, ctx.p)}


_forward = differentiable_operator(_dropout, _save, _gradients)
