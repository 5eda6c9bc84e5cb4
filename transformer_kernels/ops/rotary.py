"""Rotary position embedding. The map is linear, so backward is the same kernel, transposed."""

from typing import Any

import torch
from torch import Tensor

from ..backends import kernels
from ..backends import torch as composed
from ..errors import ArgumentError
from . import checks, layout, routing
from .registration import (
    Gradients,
    backward_needs_torch,
    differentiable_operator,
    has_data,
    torch_gradients,
)
from .signature import once_per_signature


def rotary(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """`x * cos + turned(x) * sin` for query and key, (batch, heads, length, dim), in their dtype.

    `turned` takes each pair (a, b) to (-b, a). A pair is dimensions i and i + width / 2, or two
    neighbours if `interleaved`. The tables are (batch or 1, length, width), with an entry for each
    dimension. Dimensions past `width` are left as they are.
    """
    route = _plan((query, key, cos, sin))
    check_shapes(query, key, cos, sin)
    if route.backend == "torch":
        return _composed(query, key, cos, sin, interleaved)
    return _forward(route.backend, route.training, query, key, cos, sin, bool(interleaved), False)


@once_per_signature
def _plan(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> routing.Route:
    for name, tensor in (("query", query), ("key", key), ("cos", cos), ("sin", sin)):
        checks.floating(name, tensor, query)
    checks.same_dtype("key", key, query)
    return routing.route("rotary", query, key, cos, sin)


def check_shapes(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> None:
    checks.dimensions("query", query, "batch", "heads", "length", "dim")
    checks.dimensions("key", key, "batch", "heads", "length", "dim")
    checks.dimensions("cos", cos, "batch", "length", "width")
    (batch, _, length, dim), (tables, _, width) = query.shape, cos.shape
    checks.shape("key", key, (batch, key.size(1), length, dim))
    checks.shape("cos", cos, (1 if tables == 1 else batch, length, width))
    checks.shape("sin", sin, cos.shape)
    if width % 2 or not 0 < width <= dim:
        raise ArgumentError(f"cos must have an even width from 2 to query's {dim}, not {width}")


def _composed(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> tuple[Tensor, Tensor]:
    return composed.rotary(query, cos, sin, interleaved), composed.rotary(
        key, cos, sin, interleaved
    )


def rotary_forward(
    backend: str,
    training: bool,
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    transposed: bool,
) -> tuple[Tensor, Tensor]:
    dim = query.size(-1)
    outs = out_query, out_key = layout.empty_heads(query, dim), layout.empty_heads(key, dim)
    if not has_data(out_query):  # the kernel's first output must not be empty
        out_query, out_key, query, key = out_key, out_query, key, query
    if has_data(out_query):
        query, key, cos, sin = map(layout.unit_stride, (query, key, cos, sin))
        kernels(backend).rotary(out_query, out_key, query, key, cos, sin, interleaved, transposed)
    return outs


def _save(ctx: Any, args: Any, outputs: tuple[Tensor, Tensor]) -> None:
    ctx.interleaved, ctx.shapes = args.interleaved, (args.query.shape, args.key.shape)
    learns_tables = args.cos.requires_grad or args.sin.requires_grad
    ctx.save_for_backward(args.cos, args.sin, *((args.query, args.key) if learns_tables else ()))


def _gradients(ctx: Any, wanted: Any, *grads: Any) -> Gradients:
    cos, sin, *inputs = ctx.saved_tensors
    given = grads[0] if grads[1] is None else grads[1]
    if inputs or backward_needs_torch(*grads):
        # The inputs' gradients do not depend on the inputs, so zeros can stand in for them.
        query, key = inputs or [
            torch.zeros(shape, dtype=given.dtype, device=cos.device, requires_grad=True)
            for shape in ctx.shapes
        ]
        return torch_gradients(
            lambda **tensors: _composed(**tensors, interleaved=ctx.interleaved),
            grads,
            query=query,
            key=key,
            cos=cos,
            sin=sin,
        )
    # An output that was not used passes as one with no heads.
    heads = [given[:, :0] if grad is None else grad for grad in grads]
    found = _forward(ctx.backend, False, heads[0], heads[1], cos, sin, ctx.interleaved, True)
    pairs = zip(("query", "key"), found, grads, strict=True)
    return {name: result for name, result, grad in pairs if grad is not None}


_forward = differentiable_operator(rotary_forward, _save, _gradients)
