"""Attention's backward pass, which takes one of three forms.

| keys | kernels | products |
|---|---|---|
| they fit one tile | `backward_keys` alone | 5 |
| more, in one pass | `backward_keys` adds up the queries' gradient with atomics | 5 |
| more, in two passes | `backward_queries`, and then `backward_keys` | 7 |

The tile table says which of the last two is faster. Only the last repeats bit for bit.
"""

import torch
from torch import Tensor

from ... import tables
from ...gpu import blocks_to_fill
from ...interface import Attention
from ..dot import split_heads
from ..launch import Kernel, broadcast_strides, ceil_div
from .backward_bias import backward_bias
from .backward_keys import backward_keys
from .backward_queries import backward_queries
from .config import Variant, describe, has_tiles, prepare, splits_ahead
from .gradients import Pointers, Strides
from .mask_spans import prepare_mask
from .tile_table import Tiles

_BODIES = {
    "short": backward_keys,
    "delta": backward_queries,
    "one_pass": backward_keys,
    "queries": backward_queries,
    "keys": backward_keys,
    "bias": backward_bias,
}


@tables.cached
def _prepared(name: str, variant: Variant, bias_shape: int = 0) -> tuple[Kernel, Tiles]:
    return prepare(name, _BODIES[name], variant, bias_shape)


@tables.cached
def _form(variant: Variant, is_deterministic: bool) -> str:
    if variant.length_class and has_tiles("short", variant):
        return "short"
    return "one_pass" if not is_deterministic and has_tiles("one_pass", variant) else "keys"


def attention_backward(
    grad_query: Tensor,
    grad_key: Tensor,
    grad_value: Tensor,
    grad_mask: Tensor | None,
    grad_sinks: Tensor | None,
    grad_out: Tensor,
    grad_weights: Tensor | None,
    out: Tensor,
    stats: Tensor,
    weights: Tensor | None,
    call: Attention,
) -> None:
    query, key, value = call.query, call.key, call.value
    if splits_ahead(call):
        query, key, value, grad_out = map(split_heads, (query, key, value, grad_out))
    mask, spans = (None, None) if call.mask is None else prepare_mask(call.mask)
    strides = Strides(
        query.stride(),
        key.stride(),
        value.stride(),
        broadcast_strides(mask),
        None if call.alibi_slopes is None else call.alibi_slopes.stride(),
        out.stride(),
        grad_out.stride(),
        grad_query.stride(),
        grad_key.stride(),
        grad_value.stride(),
    )
    variant, sizes = describe(call, mask, spans is not None, weights is not None, strides)
    sequences, _, _, max_queries, max_keys = sizes[:5]
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    form = _form(variant, is_deterministic)
    full_stats = query_sums = None
    if form != "short" or grad_mask is not None:
        full_stats = torch.empty_like(stats)
    if form == "one_pass":
        query_sums = stats.new_empty(grad_query.shape)
    offsets = (call.cu_seqlens_q, call.cu_seqlens_k)
    ptrs = Pointers(
        *(query, key, value, mask, spans, call.key_padding, *offsets, call.seed),
        *(call.alibi_slopes, call.sinks, out, stats, weights),
        *(grad_out, grad_weights, grad_query, grad_key, grad_value, grad_mask),
        *(grad_sinks, full_stats, query_sums),
    )
    if form != "short":
        kernel, tiles = _prepared("delta" if form == "one_pass" else "queries", variant)
        programs = sequences * variant.heads * (ceil_div(max_queries, tiles.queries) or 1)
        kernel.launch(programs, ptrs, strides, *sizes)
        ptrs = ptrs._replace(grad_query=None)
    kernel, tiles = _prepared(form, variant)
    programs = sequences * variant.kv_heads * (ceil_div(max_keys, tiles.keys) or 1)
    kernel.launch(programs, ptrs, strides, *sizes)
    if query_sums is not None:
        torch.mul(query_sums, sizes[7] * sizes[9], out=grad_query)
    if grad_mask is not None and max_keys:
        batches, heads, rows, _ = grad_mask.shape
        kernel, tiles = _prepared("bias", variant, 4 * (batches > 1) + 2 * (heads > 1) + (rows > 1))
        key_tiles = ceil_div(max_keys, tiles.keys)
        owners = batches * heads * ceil_div(rows, tiles.queries) * key_tiles
        terms = (
            sequences * variant.heads * ceil_div(max_queries, tiles.queries) * key_tiles // owners
        )
        splits = 1 if is_deterministic else max(1, min(terms, blocks_to_fill(out) // owners))
        kernel.launch(owners * splits, ptrs, strides, *sizes)
