"""Attention's two public forms, dense and packed, reduced to one `Attention` call."""

import math
from typing import Any, Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from ..backends.interface import UNBOUNDED, Attention
from ..errors import ArgumentError
from . import autocast, checks, routing
from .attention_operator import run_attention
from .score_options import checked_score_options

Window = tuple[int | None, int | None]


@overload
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    need_weights: Literal[False] = False,
    **options: Any,
) -> Tensor: ...


@overload
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    need_weights: Literal[True],
    **options: Any,
) -> tuple[Tensor, Tensor]: ...


def scaled_dot_product_attention(  # type: ignore[misc]
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    key_padding_mask: Tensor | None = None,
    window: Window | None = None,
    need_weights: bool = False,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """As `torch.nn.functional.scaled_dot_product_attention`, and all the masks combine.

    `key_padding_mask` is (batch, keys): True hides a key, and a float one is added.
    `window=(left, right)` keeps that many keys on each side of a query; None or -1 is no bound.
    `need_weights` returns `(output, weights)`: differentiable, and taken after dropout.
    A query that sees no key gives zeros.

    `softcap` turns each score into `softcap * tanh(score / softcap)`, before any bias or mask.
    `alibi_slopes`, (heads,) or (batch, heads), subtracts slope * distance from each score.
    `sinks`, (heads,), is a learned score that joins each row's softmax and has no value.
    """
    has_options = softcap is not None or alibi_slopes is not None or sinks is not None
    query, key, value = _lowered(query, key, value)
    if query.is_nested:
        routing.choose("attention", query)
        if key_padding_mask is not None or window is not None or need_weights or has_options:
            raise ArgumentError("a nested query takes only the arguments of torch's attention")
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    query_shape, key_shape, value_shape = query.shape, key.shape, value.shape
    if len(query_shape) < 2 or len(key_shape) < 2 or len(value_shape) < 2:
        raise ArgumentError("query, key and value must have shape (..., length, dim)")
    _check_sizes(query_shape, key_shape, value_shape, token_dim=-2)
    dropout_p = checks.probability("dropout_p", dropout_p)
    lower_right = False
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":  # spares Dynamo's import
        lower_right = attn_mask.variant.name == "LOWER_RIGHT"  # type: ignore[attr-defined]
        attn_mask, is_causal = None, True
    is_canonical = (
        len(query_shape) == len(key_shape) == len(value_shape) == 4
        and query_shape[0] == key_shape[0] == value_shape[0]
        and key_shape[1] == value_shape[1]
    )
    if is_canonical and key_shape[1] != query_shape[1]:
        is_canonical = enable_gqa
        if enable_gqa:
            checks.head_groups("key", query_shape[1], key_shape[1])
    leading: tuple[int, ...] = (query_shape[0], query_shape[1])
    if not is_canonical:
        leading, key, value = _broadcast_heads(query, key, value, enable_gqa)
    queries, keys = query_shape[-2], key_shape[-2]
    if attn_mask is not None:
        attn_mask = checks.mask("attn_mask", attn_mask, (*leading, queries, keys), query)
    if key_padding_mask is not None:
        attn_mask, key_padding_mask = checked_padding(
            attn_mask, key_padding_mask, leading, keys, query
        )
    if not is_canonical:
        query = query.expand(*leading, -1, -1)
        query, key, value = (_four_dims(t, leading) for t in (query, key, value))
        attn_mask = None if attn_mask is None else _four_dims(attn_mask, leading)
        if key_padding_mask is not None:
            key_padding_mask = _padding_rows(key_padding_mask, leading)
    left, right = band_of(window, is_causal)
    call = Attention(
        query,
        key,
        value,
        attn_mask,
        key_padding_mask,
        scale=_scale(scale, query_shape[-1]),
        left=left,
        right=right,
        lower_right=lower_right,
        dropout_p=dropout_p,
    )
    if has_options:
        if len(leading) != 2:
            raise ArgumentError("softcap, alibi_slopes and sinks need (batch, heads, length, dim)")
        options = checked_score_options(query, leading[0], leading[1], softcap, alibi_slopes, sinks)
        call = call._replace(**options)
    out, weights = run_attention(call, bool(need_weights))
    if len(leading) != 2:
        out = out.reshape(*leading, queries, value.size(-1))
        weights = None if weights is None else weights.reshape(*leading, queries, keys)
    return out if weights is None else (out, weights)


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention within each of several sequences laid end to end, as (tokens, heads, dim).

    Sequence i is rows `cu_seqlens[i]` to `cu_seqlens[i + 1]`; rows past the last come out zero.
    `max_seqlen_*` are upper bounds. Keys and values may have fewer heads than queries. As in
    FlashAttention, `is_causal` and `window` align a sequence's last query with its last key.
    `softcap`, `alibi_slopes` and `sinks` are as in `scaled_dot_product_attention`.
    """
    query, key, value = _lowered(query, key, value)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.dimensions(name, tensor, "tokens", "heads", "dim")
    query_shape = query.shape
    _check_sizes(query_shape, key.shape, value.shape, token_dim=0)
    checks.shape("value", value, (*key.shape[:2], value.size(2)))
    checks.head_groups("key", query.size(1), key.size(1))
    cu_seqlens_q = checks.indices("cu_seqlens_q", cu_seqlens_q, query)
    cu_seqlens_k = checks.indices("cu_seqlens_k", cu_seqlens_k, query)
    if cu_seqlens_q.dim() != 1 or cu_seqlens_q.size(0) == 0:
        raise ArgumentError("cu_seqlens_q must have shape (sequences + 1,)")
    if cu_seqlens_k.shape != cu_seqlens_q.shape:
        raise ArgumentError("cu_seqlens_q and cu_seqlens_k must have the same shape")
    dropout_p = checks.probability("dropout_p", dropout_p)
    left, right = band_of(window, is_causal)
    call = Attention(
        query.transpose(0, 1)[None],
        key.transpose(0, 1)[None],
        value.transpose(0, 1)[None],
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_queries=checks.smaller(checks.integer("max_seqlen_q", max_seqlen_q), query.size(0)),
        max_keys=checks.smaller(checks.integer("max_seqlen_k", max_seqlen_k), key.size(0)),
        scale=_scale(scale, query_shape[-1]),
        left=left,
        right=right,
        lower_right=True,
        dropout_p=dropout_p,
    )
    if softcap is not None or alibi_slopes is not None or sinks is not None:
        sizes = (cu_seqlens_q.size(0) - 1, query_shape[1])
        call = call._replace(**checked_score_options(query, *sizes, softcap, alibi_slopes, sinks))
    return run_attention(call, need_weights=False)[0].squeeze(0).transpose(0, 1)


def _lowered(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            checks.tensor(name, tensor)
    return autocast.lowered(query, key, value)


def _check_sizes(queries: torch.Size, keys: torch.Size, values: torch.Size, token_dim: int) -> None:
    if keys[-1] != queries[-1]:
        raise ArgumentError(f"key has head size {keys[-1]}, but query has {queries[-1]}")
    if values[token_dim] != keys[token_dim]:
        raise ArgumentError(f"value has length {values[token_dim]}, but key has {keys[token_dim]}")
    if not is_compiling() and (queries[token_dim] >= UNBOUNDED or keys[token_dim] >= UNBOUNDED):
        raise ArgumentError(f"query and key must have fewer than {UNBOUNDED:,} tokens")


def _scale(scale: float | None, dim: int) -> float:
    return 1 / math.sqrt(dim or 1) if scale is None else checks.number("scale", scale)


def band_of(window: Window | None, is_causal: bool) -> tuple[int, int]:
    if window is None:
        return UNBOUNDED, 0 if is_causal else UNBOUNDED
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ArgumentError(f"window must be (left, right), not {window!r}")
    sides = [-1 if side is None else checks.integer("window", side) for side in window]
    if min(sides) < -1:
        raise ArgumentError(f"window's sides must be None, -1 or counts, not {window!r}")
    left, right = (UNBOUNDED if side == -1 else min(side, UNBOUNDED) for side in sides)
    return left, 0 if is_causal else right


def _broadcast_heads(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[torch.Size, Tensor, Tensor]:
    """The output's leading shape, and key and value expanded to it, save for their shared heads."""
    shapes = [query.shape[:-2], key.shape[:-2], value.shape[:-2]]
    if enable_gqa:
        if not all(shapes):
            raise ArgumentError("enable_gqa needs query, key and value with a heads dim")
        checks.head_groups("key", shapes[0][-1], shapes[1][-1])
        checks.head_groups("value", shapes[0][-1], shapes[2][-1])
        shapes = [torch.Size((*shape[:-1], shapes[0][-1])) for shape in shapes]
    try:
        leading = (
            shapes[0] if shapes[0] == shapes[1] == shapes[2] else torch.broadcast_shapes(*shapes)
        )
    except RuntimeError:
        raise ArgumentError(
            f"key {tuple(key.shape)} and value {tuple(value.shape)} do not broadcast with query "
            f"{tuple(query.shape)}; fewer key heads need enable_gqa=True"
        ) from None
    if len(leading) >= 2 and key.dim() > 2 and value.dim() > 2 and key.size(-3) == value.size(-3):
        return (
            leading,
            key.expand(*leading[:-1], -1, -1, -1),
            value.expand(*leading[:-1], -1, -1, -1),
        )
    if enable_gqa:
        key, value = (t.repeat_interleave(leading[-1] // t.size(-3), -3) for t in (key, value))
    return leading, key.expand(*leading, -1, -1), value.expand(*leading, -1, -1)


def _four_dims(tensor: Tensor, leading: tuple[int, ...]) -> Tensor:
    """As (batch, heads, rows, columns). A lone leading dimension is the batch."""
    if len(leading) < 2:
        return tensor[:, None] if leading else tensor[None, None]
    if len(leading) > 2 and any(size != 1 for size in tensor.shape[:-3]):
        tensor = tensor.expand(*leading[:-1], -1, -1, -1)
    return tensor.flatten(0, -4)


def checked_padding(
    attn_mask: Tensor | None, padding: Tensor, leading: tuple[int, ...], keys: int, query: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Check `key_padding_mask`. A float one moves into the attention mask."""
    checks.tensor("key_padding_mask", padding, query)
    checks.shape("key_padding_mask", padding, (*leading[:1], keys))
    if padding.dtype == torch.bool:
        return attn_mask, padding
    sizes = (*leading[:1], *(1,) * (len(leading[1:]) + 1), keys)
    bias = checks.mask("key_padding_mask", padding.reshape(sizes), sizes, query)
    if attn_mask is None:
        return bias.clone(), None  # the caller may refill the padding before backward
    if attn_mask.dtype == torch.bool:
        return torch.where(attn_mask.clone(), bias, -math.inf), None
    return attn_mask + bias.to(torch.promote_types(bias.dtype, torch.float32)), None


def _padding_rows(padding: Tensor, leading: tuple[int, ...]) -> Tensor:
    """One row for each batch entry of `_four_dims`."""
    if len(leading) > 2:
        return padding.repeat_interleave(math.prod(leading[1:-1]), 0)
    return padding if leading else padding[None]
