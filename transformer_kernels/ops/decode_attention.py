"""Attention of one new token against a key-value cache."""

import math

import torch
from torch import Tensor

from ..backends import kernels, torch_fused
from ..backends.interface import Decode
from ..errors import ArgumentError
from . import autocast, checks, layout, routing
from .attention_operator import head_size_obstacle
from .registration import has_data, operator, tensor_count
from .score_options import checked_score_options
from .signature import once_per_signature

# On a GPU, the CUDA kernel serves these counts of query heads to a key head, and Triton the rest.
_CUDA_GROUPS = (1, 2, 4)
_TENSOR_COUNT = tensor_count(Decode)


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
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend from `query`, (batch, heads, dim), to each sequence's first `lengths` positions.

    The caches are (rows, kv_heads, capacity, dim). `key` and `value`, (batch, kv_heads, dim), are
    written at position `lengths` and attended to as well; the caller then advances `lengths`.

    `cache_index` names the cache row of each sequence, (batch,), or of each of its positions,
    (batch, capacity), so that beams share their history without a copy. Two sequences must not
    write to the same place. Returns (batch, heads, value_dim).

    `softcap`, `alibi_slopes` and `sinks` are as in `scaled_dot_product_attention`.
    """
    for name, tensor in (("query", query), ("key_cache", key_cache), ("value_cache", value_cache)):
        checks.tensor(name, tensor)
    checks.dimensions("query", query, "batch", "heads", "dim")
    batch, heads, dim = query.shape
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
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
    if cache_index is not None:
        cache_index = checks.indices("cache_index", cache_index, query)
        if cache_index.shape == (batch,):
            cache_index = cache_index[:, None].expand(batch, capacity)
        checks.shape("cache_index", cache_index, (batch, capacity))
    if rows < (batch if cache_index is None else min(batch, 1)):
        raise ArgumentError(f"key_cache has {rows} rows for a batch of {batch}")
    scale = 1 / math.sqrt(dim or 1) if scale is None else checks.number("scale", scale)
    call = Decode(query, key_cache, value_cache, lengths, key, value, cache_index, scale=scale)
    if softcap is not None or alibi_slopes is not None or sinks is not None:
        options = checked_score_options(query, batch, heads, softcap, alibi_slopes, sinks)
        call = call._replace(**options)
    backend = _plan(call[:_TENSOR_COUNT], dim, value_dim, heads // (kv_heads or 1))
    if key is not None and value is not None:
        checks.shape("key", key, (batch, kv_heads, dim))
        checks.shape("value", value, (batch, kv_heads, value_dim))
    if backend == "torch":
        with autocast.disabled(query):
            return torch_fused.decode_attention(call)
    out = _forward(backend, call)
    if key is not None and not torch.compiler.is_compiling():
        # A graph that saved a cache must learn of the write, as it would of torch's own.
        torch.autograd.graph.increment_version((key_cache, value_cache))
    return out


@once_per_signature
def _plan(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    lengths: Tensor,
    key: Tensor,
    value: Tensor,
    cache_index: Tensor | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    dim: int,
    value_dim: int,
    group: int,
) -> str:
    checks.floating("query", query)
    floats = {"key_cache": key_cache, "value_cache": value_cache}
    if key is not None or value is not None:
        floats |= {"key": key, "value": value}
    for name, tensor in floats.items():
        checks.tensor(name, tensor, query)
        checks.same_dtype(name, tensor, query)
    obstacle = head_size_obstacle(dim, value_dim, query)
    if routing.needs_grad(query, *floats.values(), alibi_slopes, sinks):
        obstacle = "the decode kernels have no backward pass"
    prefers = "triton" if query.is_cuda and all(group != n for n in _CUDA_GROUPS) else None
    others = (*floats.values(), lengths, cache_index, alibi_slopes, sinks)
    return routing.route(
        "decode_attention", query, *others, obstacle=obstacle, prefers=prefers
    ).backend


def _decode_attention(backend: str, call: Decode) -> Tensor:
    batch, heads, _ = call.query.shape
    out = call.query.new_empty(batch, heads, call.value_cache.shape[3])
    if has_data(out):
        query, key_cache, value_cache, lengths, key, value, *rest = call
        if key is not None and value is not None:
            key, value = layout.unit_stride(key), layout.unit_stride(value)
        query, lengths = layout.unit_stride(query), lengths.contiguous()
        call = Decode(query, key_cache, value_cache, lengths, key, value, *rest)  # type: ignore[arg-type]
        kernels(backend).decode_attention(out, call)
    return out


_forward = operator(_decode_attention, mutates=("key_cache", "value_cache"))
