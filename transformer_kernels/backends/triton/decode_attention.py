"""One new token against a cache. A program owns one split of one key head's positions.

The query heads that share the key head are the rows of one small product, so it is read once.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..gpu import decode_partials
from ..interface import Decode
from .attention_tiles import LOG2_E, load_rows, padded, store_rows
from .launch import WITH_ASSERTIONS, ceil_div, dot_precision, launch, power_of_two
from .rows import Tile, finite_or_zero, reciprocal_or_zero

_HEADS = 16  # the fewest rows that a tensor core takes
_TILE_BYTES = 16384  # of keys, and again of values, in each stage


@triton.jit
def _cache_rows(
    Index: Tile, strides: tl.tuple, sequence: Tile, positions: Tile, wanted: Tile, rows: Tile
) -> Tile:
    if Index is None:
        found = sequence + tl.zeros(positions.shape, tl.int64)
    else:
        Entries = Index + sequence * strides[0] + positions.to(tl.int64) * strides[1]
        found = tl.load(Entries, wanted, 0).to(tl.int64)
    # Clamped, so that a wrong index reads nothing out of bounds before it is reported.
    return tl.minimum(tl.maximum(found, 0), rows - 1), (found >= 0) & (found < rows)


@triton.jit
def _cache_offsets(strides: tl.tuple, rows: Tile, kv_head: Tile, positions: Tile) -> Tile:
    return rows * strides[0] + kv_head * strides[1] + positions.to(tl.int64) * strides[2]


@triton.jit
def _append(Place: Tile, Token: Tile, DIM: tl.constexpr) -> None:
    dims = tl.arange(0, padded(DIM))
    tl.store(Place + dims, tl.load(Token + dims, dims < DIM), dims < DIM)


@triton.jit(do_not_specialize=["rows", "capacity", "splits"])
def _decode(
    Out: Tile,
    Partials: Tile,
    Query: Tile,
    KeyCache: Tile,
    ValueCache: Tile,
    Key: Tile,
    Value: Tile,
    strides: tl.tuple,  # of those five
    Lengths: Tile,
    Index: Tile,
    index_strides: tl.tuple,
    rows: Tile,
    capacity: Tile,
    splits: Tile,
    scale: Tile,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    split, line = tl.program_id(0) % splits, (tl.program_id(0) // splits).to(tl.int64)
    kv_head, sequence = line // CHUNKS % KV_HEADS, line // CHUNKS // KV_HEADS
    members = line % CHUNKS * HEADS + tl.arange(0, HEADS)
    held = tl.load(Lengths + sequence)
    length = held if Key is None else held + 1
    fits = (held >= 0) & (length <= capacity)
    tl.device_assert(fits, "lengths must fit the cache")
    length = tl.where(fits, length, 0)
    share = tl.cdiv(tl.cdiv(length, splits), KEYS) * KEYS
    begin, end = split * share, tl.minimum(split * share + share, length)

    if Key is not None:
        if (begin < end) & (end == length):  # the split that reads the new token writes it
            row, is_known = _cache_rows(Index, index_strides, sequence, held, fits, rows)
            if is_known:
                Token = Key + sequence * strides[3][0] + kv_head * strides[3][1]
                _append(KeyCache + _cache_offsets(strides[1], row, kv_head, held), Token, DIM)
                Token = Value + sequence * strides[4][0] + kv_head * strides[4][1]
                _append(
                    ValueCache + _cache_offsets(strides[2], row, kv_head, held), Token, VALUE_DIM
                )
        tl.debug_barrier()

    queries = (Query + sequence * strides[0][0] + kv_head * GROUP * strides[0][1], strides[0][1])
    query = load_rows(queries, members, members < GROUP, DIM)
    top, total = tl.full((HEADS,), -float("inf"), tl.float32), tl.zeros((HEADS,), tl.float32)
    out = tl.zeros((HEADS, padded(VALUE_DIM)), tl.float32)
    all_known = tl.full((KEYS,), True, tl.int1)
    for first in range(begin, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        used = positions < end
        found, known = _cache_rows(Index, index_strides, sequence, positions, used, rows)
        all_known &= known
        key = load_rows(
            (KeyCache, 1), _cache_offsets(strides[1], found, kv_head, positions), used, DIM
        )
        offsets = _cache_offsets(strides[2], found, kv_head, positions)
        value = load_rows((ValueCache, 1), offsets, used, VALUE_DIM)
        scores = tl.dot(query, tl.trans(key), input_precision=PRECISION) * (scale * LOG2_E)
        scores = tl.where(used[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        base = finite_or_zero(new_top)
        powers, factor = tl.exp2(scores - base[:, None]), tl.exp2(top - base)
        top, total = new_top, total * factor + tl.sum(powers, 1)
        out = tl.dot(
            powers.to(value.dtype), value, out * factor[:, None], input_precision=PRECISION
        )
    tl.device_assert(all_known, "cache_index must name rows of the cache")

    first_head = (sequence * KV_HEADS + kv_head) * GROUP
    if Partials is None:
        out *= reciprocal_or_zero(total)[:, None]
        store_rows((Out + first_head * VALUE_DIM, VALUE_DIM), members, GROUP, out, VALUE_DIM)
    else:
        First, stride = (
            Partials + (first_head * splits + split) * (VALUE_DIM + 2),
            splits * (VALUE_DIM + 2),
        )
        store_rows((First, stride), members, GROUP, out, VALUE_DIM)
        tl.store(First + members * stride + VALUE_DIM, top, members < GROUP)
        tl.store(First + members * stride + VALUE_DIM + 1, total, members < GROUP)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    Out: Tile, Partials: Tile, splits: Tile, VALUE_DIM: tl.constexpr, SPLITS: tl.constexpr
) -> None:
    """A program merges the splits of one head."""
    head = tl.program_id(0).to(tl.int64)
    First, parts = Partials + head * splits * (VALUE_DIM + 2), tl.arange(0, SPLITS)
    tops = tl.load(First + parts * (VALUE_DIM + 2) + VALUE_DIM, parts < splits, -float("inf"))
    totals = tl.load(First + parts * (VALUE_DIM + 2) + VALUE_DIM + 1, parts < splits, 0.0)
    factors = tl.exp2(tops - finite_or_zero(tl.max(tops, 0)))
    out = tl.sum(
        load_rows((First, VALUE_DIM + 2), parts, parts < splits, VALUE_DIM) * factors[:, None], 0
    )
    dims = tl.arange(0, padded(VALUE_DIM))
    out *= reciprocal_or_zero(tl.sum(totals * factors, 0))
    tl.store(Out + head * VALUE_DIM + dims, out, dims < VALUE_DIM)


def decode_attention(out: Tensor, call: Decode) -> None:
    batch, heads, value_dim = out.shape
    rows, kv_heads, capacity, dim = call.key_cache.shape
    partials = decode_partials(out, call)
    splits, group = 1 if partials is None else partials.size(2), heads // kv_heads
    tensors = (call.query, call.key_cache, call.value_cache, call.key, call.value)
    launch(
        _decode,
        batch * kv_heads * ceil_div(group, _HEADS) * splits,
        out,
        partials,
        *tensors,
        tuple(tensor.stride()[:-1] for tensor in tensors if tensor is not None),
        call.lengths,
        call.cache_index,
        None if call.cache_index is None else call.cache_index.stride(),
        rows,
        capacity,
        splits,
        call.scale,
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        VALUE_DIM=value_dim,
        PRECISION=dot_precision(out.dtype),
        HEADS=_HEADS,
        KEYS=_TILE_BYTES // (power_of_two(max(dim, value_dim, 64)) * out.element_size()),
        num_stages=3 if out.element_size() == 2 else 1,
        **WITH_ASSERTIONS,
    )
    if partials is not None:
        launch(_merge, batch * heads, out, partials, splits, value_dim, power_of_two(splits))
