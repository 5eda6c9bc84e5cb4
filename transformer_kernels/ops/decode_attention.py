"""Attention of one new token against a key-value cache."""

import math
from typing import Any

import torch
from torch import Tensor

from ..backends import kernels, torch_fused
from ..backends.interface import Decode
from ..errors import ArgumentError
from . import autocast, checks, layout, routing
from .attention_operator import head_size_obstacle
from .registration import Outputs, needs_grad, operator


def decode_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    lengths: Tensor,
    *,
    key: Tensor | None = None,
    value: Tensor | None = None,
    cache_index: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Attend from `query`, (batch, heads, dim), to each sequence's first `lengths` positions.

    The caches are (rows, kv_heads, capacity, dim). `key` and `value`, (batch, kv_heads, dim), are
    written at position `lengths` and attended to as well; the caller then advances `lengths`.

    `cache_index` names the cache row of each sequence, (batch,), or of each of its positions,
    (batch, capacity), so that beams share their history without a copy. Two sequences must not
    write to the same place. Returns (batch, heads, value_dim).
    """
    checks.floating("query", query)
    checks.dimensions("query", query, "batch", "heads", "dim")
    batch, heads, dim = query.shape
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        checks.tensor(name, cache, query)
        checks.same_dtype(name, cache, query)
        checks.dimensions(name, cache, "rows", "kv_heads", "capacity", "dim")
        if cache.stride(3) != 1 and cache.size(3) > 1:
            raise ArgumentError(f"{name}'s last dimension must have stride 1")
    rows, kv_heads, capacity, value_dim = value_cache.shape
    if key_cache.shape[:3] != value_cache.shape[:3]:
        raise ArgumentError("key_cache and value_cache may differ only in their last dimension")
    checks.shape("key_cache", key_cache, (rows, kv_heads, capacity, dim))
    checks.head_groups("key_cache", heads, kv_heads)
    lengths = checks.indices("lengths", lengths, query)
    checks.shape("lengths", lengths, (batch,))
    if key is not None or value is not None:
        _check_appended("key", key, query, (batch, kv_heads, dim))
        _check_appended("value", value, query, (batch, kv_heads, value_dim))
    if cache_index is not None:
        cache_index = checks.indices("cache_index", cache_index, query)
        if cache_index.shape == (batch,):
            cache_index = cache_index[:, None].expand(batch, capacity)
        checks.shape("cache_index", cache_index, (batch, capacity))
    if rows < (batch if cache_index is None else min(batch, 1)):
        raise ArgumentError(f"key_cache has {rows} rows for a batch of {batch}")
    scale = 1 / math.sqrt(dim or 1) if scale is None else checks.number("scale", scale)
    call = Decode(query, key_cache, value_cache, lengths, key, value, cache_index, scale)

    obstacle = head_size_obstacle(key_cache, value_cache)
    if needs_grad(query, key_cache, value_cache, key, value):
        obstacle = "the decode kernels have no backward pass"
    backend = routing.choose("decode_attention", *call[:-1], obstacle=obstacle)
    if backend == "torch":
        with autocast.disabled(query):
            return torch_fused.decode_attention(call)
    (out,) = _forward(backend, *call)
    if key is not None and not torch.compiler.is_compiling():
        # A graph that saved a cache must learn of the write, as it would of torch's own.
        torch.autograd.graph.increment_version((key_cache, value_cache))
    return out


def _check_appended(name: str, token: Any, query: Tensor, shape: tuple[int, ...]) -> None:
    checks.tensor(name, token, query)
    checks.same_dtype(name, token, query)
    checks.shape(name, token, shape)


def _decode_attention(backend: str, *fields: Any) -> Outputs:
    query, key_cache, value_cache, lengths, key, value, cache_index, scale = fields
    out = query.new_empty((*query.shape[:2], value_cache.size(3)))
    if backend and out.numel():
        if key is not None:
            key, value = layout.unit_stride(key), layout.unit_stride(value)
        query, lengths = layout.unit_stride(query), lengths.contiguous()
        call = Decode(query, key_cache, value_cache, lengths, key, value, cache_index, scale)
        kernels(backend).decode_attention(out, call)
    return (out,)


_forward = operator(_decode_attention, Decode, mutates=("key_cache", "value_cache"))
