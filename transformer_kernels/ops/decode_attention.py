"""Attention of a few new tokens against a key-value cache."""

import math

import torch
from torch import Tensor

from ..backends import kernels, torch_fused
from ..backends.interface import UNBOUNDED, Decode, decode_capacity
from ..errors import ArgumentError
from . import autocast, checks, layout, routing
from .attention import Window, band_of
from .attention_operator import head_size_obstacle
from .registration import has_data, operator, tensor_count
from .score_options import checked_score_options
from .signature import once_per_signature

# On a GPU, the CUDA kernel serves one token with these sizes of head group, and Triton the rest.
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
    block_table: Tensor | None = None,
    starts: Tensor | None = None,
    window: Window | None = None,
    is_causal: bool = True,
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend from `query`, (batch, heads, tokens, dim), to each sequence's cached positions.

    The caches are (rows, kv_heads, capacity, dim), and hold `lengths` positions of each sequence.
    `key` and `value`, (batch, kv_heads, tokens, dim), are written after those and attended to as
    well; the caller then advances `lengths`. The queries are the last positions, and are causal
    among themselves unless `is_causal` is False. With one token, that dimension may be left out.

    `cache_index` names the cache row of each sequence, (batch,), or of each of its positions,
    (batch, capacity), so that beams share their history without a copy. With `block_table`,
    (batch, blocks), each row is a block instead, and the table lists a sequence's blocks in order.
    Two sequences must not write to the same place.

    `starts`, (batch,), hides the positions before it, as left padding needs. `bias`, (heads, n), is
    added by a key's distance behind the query; its last entry serves all greater distances.
    `window`, `softcap`, `alibi_slopes` and `sinks` are as in `scaled_dot_product_attention`.
    """
    for name, tensor in (("query", query), ("key_cache", key_cache), ("value_cache", value_cache)):
        checks.tensor(name, tensor)
    if query.dim() != 3:
        checks.dimensions("query", query, "batch", "heads", "tokens", "dim")
    batch, heads, *tokens, dim = query.shape
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        checks.dimensions(name, cache, "rows", "kv_heads", "capacity", "dim")
        if cache.stride(3) != 1 and cache.size(3) > 1:
            raise ArgumentError(f"{name}'s last dimension must have stride 1")
    rows, kv_heads, capacity, value_dim = value_cache.shape
    if key_cache.shape[:3] != value_cache.shape[:3]:
        raise ArgumentError("key_cache and value_cache may differ only in their last dimension")
    checks.shape("key_cache", key_cache, (rows, kv_heads, capacity, dim))
    checks.head_groups("key_cache", heads, kv_heads)
    index = _checked_index(cache_index, block_table, query, capacity)
    if rows < (batch if index is None else min(batch, 1)):
        raise ArgumentError(f"key_cache has {rows} rows for a batch of {batch}")
    left, right = band_of(window, is_causal)
    call = Decode(
        *(query, key_cache, value_cache, _for_each_sequence("lengths", lengths, query)),
        *(key, value, index),
        starts=None if starts is None else _for_each_sequence("starts", starts, query),
        bias=None if bias is None else _checked_bias(bias, query),
        scale=1 / math.sqrt(dim or 1) if scale is None else checks.number("scale", scale),
        left=left,
        right=right,
        is_paged=block_table is not None,
    )
    if not torch.compiler.is_compiling() and decode_capacity(call) >= UNBOUNDED:
        raise ArgumentError(f"a sequence's cache must have fewer than {UNBOUNDED:,} positions")
    if softcap is not None or alibi_slopes is not None or sinks is not None:
        options = checked_score_options(query, batch, heads, softcap, alibi_slopes, sinks)
        call = call._replace(**options)
    suits_cuda = any(heads == n * kv_heads for n in _CUDA_GROUPS) and math.prod(tokens) == 1
    backend = _plan(call[:_TENSOR_COUNT], dim, value_dim, suits_cuda)
    if key is not None and value is not None:
        checks.shape("key", key, (batch, kv_heads, *tokens, dim))
        checks.shape("value", value, (batch, kv_heads, *tokens, value_dim))
    if backend == "torch":
        with autocast.disabled(query):
            return torch_fused.decode_attention(call)
    out = _forward(backend, call)
    if key is not None and not torch.compiler.is_compiling():
        # A graph that saved a cache must learn of the write, as it would of torch's own.
        torch.autograd.graph.increment_version((key_cache, value_cache))
    return out


def _for_each_sequence(name: str, positions: Tensor, query: Tensor) -> Tensor:
    positions = checks.indices(name, positions, query)
    checks.shape(name, positions, query.shape[:1])
    return positions.contiguous()


def _checked_index(
    cache_index: Tensor | None, block_table: Tensor | None, query: Tensor, capacity: int
) -> Tensor | None:
    batch = query.shape[0]
    if block_table is not None:
        if cache_index is not None:
            raise ArgumentError("give cache_index or block_table, not both")
        if capacity == 0:
            raise ArgumentError("with block_table, the cache's blocks must not be empty")
        block_table = checks.indices("block_table", block_table, query)
        checks.dimensions("block_table", block_table, "batch", "blocks")
        checks.shape("block_table", block_table, (batch, block_table.shape[1]))
        return block_table
    if cache_index is not None:
        cache_index = checks.indices("cache_index", cache_index, query)
        if cache_index.shape == (batch,):
            cache_index = cache_index[:, None].expand(batch, capacity)
        checks.shape("cache_index", cache_index, (batch, capacity))
    return cache_index


def _checked_bias(bias: Tensor, query: Tensor) -> Tensor:
    checks.floating("bias", bias, query)
    checks.dimensions("bias", bias, "heads", "distances")
    checks.shape("bias", bias, (query.shape[1], max(1, bias.shape[1])))
    return bias.to(torch.promote_types(query.dtype, torch.float32)).contiguous()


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
    starts: Tensor | None,
    bias: Tensor | None,
    dim: int,
    value_dim: int,
    suits_cuda: bool,
) -> str:
    checks.floating("query", query)
    floats = {"key_cache": key_cache, "value_cache": value_cache}
    if key is not None or value is not None:
        floats |= {"key": key, "value": value}
    for name, tensor in floats.items():
        checks.tensor(name, tensor, query)
        checks.same_dtype(name, tensor, query)
    obstacle = head_size_obstacle(dim, value_dim, query)
    if routing.needs_grad(query, *floats.values(), alibi_slopes, sinks, bias):
        obstacle = "the decode kernels have no backward pass"
    prefers = "triton" if query.is_cuda and not suits_cuda else None
    others = (*floats.values(), lengths, cache_index, alibi_slopes, sinks, starts, bias)
    return routing.route(
        "decode_attention", query, *others, obstacle=obstacle, prefers=prefers
    ).backend


def _decode_attention(backend: str, call: Decode) -> Tensor:
    out = call.query.new_empty(*call.query.shape[:-1], call.value_cache.shape[3])
    if has_data(out):
        query, key_cache, value_cache, lengths, key, value, *rest = call
        if key is not None and value is not None:
            key, value = layout.unit_stride(key), layout.unit_stride(value)
        query, lengths = layout.unit_stride(query), lengths.contiguous()
        call = Decode(query, key_cache, value_cache, lengths, key, value, *rest)  # type: ignore[arg-type]
        kernels(backend).decode_attention(out, call)
    return out


_forward = operator(_decode_attention, mutates=("key_cache", "value_cache"))
