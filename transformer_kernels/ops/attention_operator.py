"""Routes an `Attention` call whose shapes are checked, and runs it under autograd.

The options are the fields of `Attention`, and are declared nowhere else: the operator's schema,
what is saved for backward, and the layout of each tensor all follow from that declaration.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..backends import gpu, kernels, torch_fused
from ..backends import torch as composed
from ..backends.interface import (
    ATTENTION_STATS,
    MAX_HEAD_SIZE,
    UNBOUNDED,
    Attention,
    has_score_options,
)
from . import autocast, checks, layout, routing
from .registration import (
    Gradients,
    backward_needs_torch,
    differentiable_operator,
    has_data,
    operator,
    save_call,
    saved_call,
    tensor_count,
    torch_gradients,
)
from .seed import draw_seed
from .signature import once_per_signature

_DIFFERENTIABLE = ("query", "key", "value", "mask", "sinks")
_TENSOR_COUNT = tensor_count(Attention)
_TORCHS_HEAD_ALIGNMENT = 8
_FEW_QUERIES = range(2, 32)  # one query has a kernel of its own


def head_size_obstacle(dim: int, value_dim: int, like: Tensor) -> str | None:
    is_wide = max(dim, value_dim) > MAX_HEAD_SIZE // 2
    if is_wide and like.is_cuda and like.dtype == torch.float32 and gpu.is_small(like.device.index):
        return f"this card has too little shared memory for float32 heads over {MAX_HEAD_SIZE // 2}"
    if 0 < dim <= MAX_HEAD_SIZE and 0 < value_dim <= MAX_HEAD_SIZE:
        return None
    return f"the kernels take head sizes from 1 to {MAX_HEAD_SIZE}"


def run_attention(call: Attention, need_weights: bool) -> tuple[Tensor, Tensor | None]:
    """The output and the weights. A call with dropout and no seed draws one if it needs to."""
    query = call.query
    batch, heads, queries, dim = query.shape
    _, kv_heads, keys, value_dim = call.value.shape
    band = None  # as torch's kernels would be asked for it
    if not need_weights and _is_ordinary(call):
        band = "plain" if call.right else "causal"
    route = attention_route(
        call[:_TENSOR_COUNT], dim, value_dim, band, heads != kv_heads, call.dropout_p != 0
    )
    backend = route.at(batch * heads * queries * keys)
    if call.dropout_p and call.seed is None:
        # Torch's GPU kernels fuse their own dropout, for a call that they win or that ours refuse.
        is_torchs = backend != route.backend or head_size_obstacle(dim, value_dim, query)
        if query.is_cpu or not is_torchs:
            call = call._replace(seed=draw_seed(call.dropout_p, query))
    if route.training:
        call = _with_own_masks(call)
    if backend == "torch":
        with autocast.disabled(query):
            return composed.attention(call) if need_weights else (on_torch(call), None)
    is_stackable = heads != kv_heads and band == "plain" and call.mask is None and call.seed is None
    if is_stackable and backend == "cpp" and not is_compiling() and queries in _FEW_QUERIES:
        # The heads that share a key head run as one, whose queries then fill a tile.
        stacked = call._replace(
            query=query.reshape(batch, kv_heads, heads // kv_heads * queries, dim)
        )
        out, _, _ = _forward(backend, route.training, False, stacked)
        return out.reshape(batch, heads, queries, value_dim), None
    out, weights, _ = _forward(backend, route.training, need_weights, call)
    return out, weights


def _is_ordinary(call: Attention) -> bool:
    """Whether the call is dense, and has no option beyond those of torch's attention."""
    if call.cu_seqlens_q is not None or call.seed is not None or call.scale <= 0:
        return False
    if has_score_options(call):
        return False
    return call.left == UNBOUNDED and not call.lower_right and call.right in (0, UNBOUNDED)


@once_per_signature
def attention_route(*facts: Any) -> routing.Route:
    *tensors, dim, value_dim, band, is_grouped, has_dropout = facts
    call = Attention(*tensors)
    checks.floating("query", call.query)
    for name, tensor in (("key", call.key), ("value", call.value)):
        checks.floating(name, tensor, call.query)
        checks.same_dtype(name, tensor, call.query)
    rival = None
    if band and dim == value_dim and dim % _TORCHS_HEAD_ALIGNMENT == 0:
        form = _torchs_form(call, band, is_grouped, has_dropout)
        rival = form and attention_rival(dim, form)
    obstacle = head_size_obstacle(dim, value_dim, call.query)
    if routing.needs_grad(call.alibi_slopes):
        obstacle = "the kernels give no gradient to the ALiBi slopes"
    return routing.route("attention", *tensors, obstacle=obstacle, rival=rival)


def _torchs_form(call: Attention, band: str, is_grouped: bool, has_dropout: bool) -> str | None:
    """The call's form in the measured tables, if one fused kernel of torch's gives our result."""
    is_masked = call.mask is not None or call.key_padding is not None
    if call.mask is not None and call.mask.dtype != torch.bool:  # a large bias breaks torch's
        return None
    if call.query.is_cpu:
        if has_dropout:
            return None
    elif is_grouped and (is_masked or call.query.dtype == torch.float32):
        return None
    if has_dropout:
        return "padded dropout" if is_masked else "dropout"
    if is_masked:
        return "padded" if call.mask is None else "masked"
    return band


def attention_rival(dim: int, form: str) -> str:
    return f"attention/head {64 if dim <= 64 else 128 if dim <= 128 else 256}/{form}"


def _with_own_masks(call: Attention) -> Attention:
    """Torch saves a bool mask as a new float one, so its callers may refill it before backward."""
    if call.key_padding is not None:
        call = call._replace(key_padding=layout.copy(call.key_padding))
    if call.mask is not None and call.mask.dtype == torch.bool:
        call = call._replace(mask=layout.copy(call.mask))
    return call


def on_torch(call: Attention) -> Tensor:
    """The output, from torch's fused kernels wherever they give our result."""
    out = torch_fused.attention(call)
    if out is None:
        return composed.attention(call)[0]
    if out.requires_grad and not call.dropout_p and composed.is_eager(out):
        return _TwiceDifferentiable.apply(out, *call)
    return out


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes on the output of a fused kernel of torch's, which has no second derivative."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *fields: Any) -> Tensor:
        save_call(ctx, Attention(*fields))
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return grad_out, *(None,) * len(Attention._fields)
        (call,) = saved_call(ctx)
        return None, *map(_composed_gradients(call, grad_out, None).get, Attention._fields)


def _composed_gradients(call: Attention, *grads: Tensor | None) -> Gradients:
    return torch_gradients(
        lambda **inputs: composed.attention(call._replace(**inputs)),
        grads,
        **{name: getattr(call, name) for name in _DIFFERENTIABLE},
    )


def _for_kernels(call: Attention) -> Attention:
    """Tensors with heads need a dense last dimension, and the others must be contiguous."""
    tensors: Any = call[:_TENSOR_COUNT]
    for index, tensor in enumerate(tensors):
        if tensor is not None and not tensor.is_contiguous() and tensor is not call.alibi_slopes:
            dense: Any = layout.unit_stride(tensor) if tensor.dim() == 4 else tensor.contiguous()
            if dense is not tensor:
                call = call._replace(**{Attention._fields[index]: dense})
    return call


def attention_forward(
    backend: str, training: bool, need_weights: bool, call: Attention
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, the weights, and what the backward pass needs to know of each query."""
    query, weights, stats = call.query, None, None
    _, _, keys, value_dim = call.value.shape
    out = layout.empty_heads(query, value_dim)
    if need_weights or training:
        batch, heads, queries, _ = query.shape
        if need_weights:
            weights = query.new_empty(batch, heads, queries, keys)
        if training:
            stats = query.new_empty(batch, heads, ATTENTION_STATS, queries, dtype=torch.float32)
    if has_data(out):
        kernels(backend).attention_forward(out, stats, weights, _for_kernels(call))
    return out, weights, stats


def attention_backward(
    backend: str,
    grad_out: Tensor,
    grad_weights: Tensor | None,
    out: Tensor,
    weights: Tensor | None,
    stats: Tensor,
    wants_mask: bool,
    wants_sinks: bool,
    call: Attention,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    dim, grad_mask = call.query.shape[3], None
    grad_sinks = stats.new_zeros(call.query.shape[:3]) if wants_sinks else None
    grad_query, grad_key = layout.empty_heads(call.query, dim), layout.empty_heads(call.key, dim)
    grad_value = layout.empty_heads(call.value, call.value.shape[3])
    if wants_mask and call.mask is not None:
        grad_mask = out.new_zeros(call.mask.shape, dtype=torch.float32)
    if not has_data(grad_query):
        return grad_query, grad_key.zero_(), grad_value.zero_(), grad_mask, grad_sinks
    kernels(backend).attention_backward(
        grad_query,
        grad_key,
        grad_value,
        grad_mask,
        grad_sinks,
        layout.unit_stride(grad_out),
        layout.contiguous(grad_weights),
        layout.unit_stride(out),
        stats.contiguous(),
        layout.contiguous(weights),
        _for_kernels(call),
    )
    return grad_query, grad_key, grad_value, grad_mask, grad_sinks


def _save(ctx: Any, args: Any, outputs: tuple[Tensor, Tensor | None, Tensor]) -> None:
    out, weights, stats = outputs
    ctx.mark_non_differentiable(stats)
    save_call(ctx, args.call, out, weights, stats)


def _gradients(
    ctx: Any, wanted: Any, grad_out: Tensor | None, grad_weights: Tensor | None, _: None
) -> Gradients:
    call, out, weights, stats = saved_call(ctx)
    if backward_needs_torch(grad_out, grad_weights):
        return _composed_gradients(call, grad_out, grad_weights)
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    weights = None if grad_weights is None else weights
    *grads, by_query = _backward(
        ctx.backend, grad_out, grad_weights, out, weights, stats, wanted.mask, wanted.sinks, call
    )
    grad_sinks = None if by_query is None else by_query.sum((0, 2))
    return dict(zip(_DIFFERENTIABLE, (*grads, grad_sinks), strict=True))


_forward = differentiable_operator(attention_forward, _save, _gradients)
_backward = operator(attention_backward)
