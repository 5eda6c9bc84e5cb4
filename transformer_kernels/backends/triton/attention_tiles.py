"""What attention's kernels share: finding a sequence, loading tiles, masking, and the tile walk.

A program owns one tile of queries or of keys, and walks the tiles of the other kind in two loops:
first those that hide nothing and need no checks, then the edge tiles. Empty tiles are in neither.
Under a band alone that is arithmetic; a mask or key padding is summarised once into a plan.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import UNBOUNDED, Attention
from .dropout import dropout_rate
from .launch import WITH_ASSERTIONS, broadcast_strides, ceil_div, dot_precision, launch
from .rows import Tile, apply_mask
from .tiles import Tiles, longest

LOG2_E = tl.constexpr(1.4426950408889634)
_UNBOUNDED = tl.constexpr(UNBOUNDED)


class Sequence(NamedTuple):
    batch: Any
    first_query: Any
    queries: Any
    first_key: Any
    keys: Any
    behind: Any  # query i sees the keys from i - behind to i + ahead
    ahead: Any


def strides_of(*tensors: Tensor) -> tuple[tuple[int, ...], ...]:
    return tuple(tensor.stride()[:3] for tensor in tensors)


def shared_arguments(call: Attention, tiles: Tiles) -> dict[str, Any]:
    """The arguments that all three kernels end with."""
    queries, keys = longest(call)
    packed = call.cu_seqlens_q is not None
    return {
        "Plan": None,
        "plan_strides": None,
        "Mask": call.mask,
        "mask_strides": broadcast_strides(call.mask),
        "Padding": call.key_padding,
        "Offsets": (call.cu_seqlens_q, call.cu_seqlens_k) if packed else None,
        "Seed": call.seed,
        "rate": dropout_rate(call.dropout_p),
        "sequences": sequence_count(call),
        "heads": call.query.size(1),
        "all_queries": call.query.size(2),
        "all_keys": call.key.size(2),
        "max_queries": queries,
        "max_keys": keys,
        "left": call.left,
        "right": call.right,
        "scale": call.scale,
        "GROUP": call.query.size(1) // call.key.size(1),
        "LOWER_RIGHT": call.lower_right,
        "DIM": call.key.size(3),
        "VALUE_DIM": call.value.size(3),
        "PRECISION": dot_precision(call.query.dtype),
        "QUERIES": tiles.queries,
        "KEYS": tiles.keys,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        **(WITH_ASSERTIONS if packed else {}),
    }


# Lengths change from call to call, and must not each cause a compilation.
SIZES = ["sequences", "all_queries", "all_keys", "max_queries", "max_keys", "left", "right"]


def sequence_count(call: Attention) -> int:
    """A packed call has one more than it lists: the tokens past its last offset."""
    return call.query.size(0) if call.cu_seqlens_q is None else call.cu_seqlens_q.size(0)


def tile_count(length: int, tile: int) -> int:
    return max(1, ceil_div(length, tile))


@triton.jit
def locate(heads: Tile, length: Tile, TILE: tl.constexpr) -> tl.tuple:
    """The program's sequence, head and tile. A head's tiles are neighbours, so they share L2."""
    tiles = tl.maximum(1, tl.cdiv(length, TILE))
    line = tl.program_id(0) // tiles
    return (
        (line // heads).to(tl.int64),
        (line % heads).to(tl.int64),
        tl.program_id(0) % tiles,
        tiles,
    )


@triton.jit
def _stretch(Offsets: Tile, index: Tile, last: Tile, tokens: Tile, most: Tile) -> tl.tuple:
    """A packed sequence's start and length, kept inside the buffer whatever the offsets say."""
    begin = tl.load(Offsets + index)
    end = tl.load(Offsets + tl.minimum(index + 1, last))
    is_valid = (begin >= 0) & (begin <= end) & (end <= tokens) & ((index > 0) | (begin == 0))
    tl.device_assert(is_valid, "cu_seqlens must rise from 0 to at most the number of tokens")
    tl.device_assert(end - begin <= most, "max_seqlen is below a length in cu_seqlens")
    return tl.where(is_valid, begin, 0).to(tl.int64), tl.where(is_valid, end - begin, 0)


@triton.jit
def find_sequence(
    index: Tile, Offsets: tl.tuple, sizes: tl.tuple, band: tl.tuple, LOWER_RIGHT: tl.constexpr
) -> Sequence:
    sequences, all_queries, all_keys, max_queries, max_keys = sizes
    if Offsets is None:
        batch, first_query, queries, first_key, keys = index, 0, all_queries, 0, all_keys
    else:
        batch = index * 0
        first_query, queries = _stretch(Offsets[0], index, sequences - 1, all_queries, max_queries)
        first_key, keys = _stretch(Offsets[1], index, sequences - 1, all_keys, max_keys)
    shift = keys - queries if LOWER_RIGHT else 0
    behind, ahead = tl.minimum(band[0] - shift, _UNBOUNDED), tl.minimum(band[1] + shift, _UNBOUNDED)
    return Sequence(batch, first_query, queries, first_key, keys, behind, ahead)


@triton.jit
def head_of(Base: Tile, strides: tl.tuple, batch: Tile, head: Tile, first: Tile) -> tl.tuple:
    """One head's rows within one sequence, as (pointer, stride)."""
    return Base + batch * strides[0] + head * strides[1] + first * strides[2], strides[2]


@triton.constexpr_function
def padded(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


@triton.jit
def _addresses(head: tl.tuple, rows: Tile, DIM: tl.constexpr) -> tl.tuple:
    dims = tl.arange(0, padded(DIM))[None, :]
    return head[0] + rows.to(tl.int64)[:, None] * head[1] + dims, dims < DIM


@triton.jit
def load_rows(
    head: tl.tuple, rows: Tile, wanted: Tile, DIM: tl.constexpr, EDGE: tl.constexpr = True
) -> Tile:
    """Zeros where not `wanted`, which only an edge tile looks at."""
    Entries, in_head = _addresses(head, rows, DIM)
    if EDGE:
        values = tl.load(Entries, wanted[:, None] & in_head, 0.0)
    elif padded(DIM) == DIM:
        values = tl.load(Entries)
    else:
        values = tl.load(Entries, in_head, 0.0)
    return values


@triton.jit
def store_rows(head: tl.tuple, rows: Tile, length: Tile, values: Tile, DIM: tl.constexpr) -> None:
    Entries, in_head = _addresses(head, rows, DIM)
    tl.store(Entries, values, (rows < length)[:, None] & in_head)


@triton.jit
def zero_rows(
    head: tl.tuple, tile: Tile, tiles: Tile, length: Tile, TILE: tl.constexpr, DIM: tl.constexpr
) -> None:
    """This program's share of clearing `length` rows."""
    for first in range(tile * TILE, length.to(tl.int32), tiles * TILE):
        zeros = tl.zeros((TILE, padded(DIM)), tl.float32)
        store_rows(head, first + tl.arange(0, TILE), length, zeros, DIM)


@triton.jit
def present_keys(columns: Tile, s: Sequence, Padding: Tile) -> Tile:
    present = columns < s.keys
    if Padding is not None:
        present &= tl.load(Padding + s.batch * s.keys + columns, present, 1) == 0
    return present


@triton.jit
def load_keys(
    keys: tl.tuple,
    values: tl.tuple,
    columns: Tile,
    s: Sequence,
    Padding: Tile,
    EDGE: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tl.tuple:
    """Keys, values, and which are present. Padded ones are not read, so they may hold NaN."""
    present = present_keys(columns, s, Padding)
    key = load_rows(keys, columns, present, DIM, EDGE)
    return key, load_rows(values, columns, present, VALUE_DIM, EDGE), present


@triton.jit
def stats_of(Stats: Tile, s: Sequence, head: Tile, heads: Tile, all_queries: Tile) -> Tile:
    return Stats + (s.batch * heads + head) * 2 * all_queries + s.first_query


@triton.jit
def score_entries(Base: Tile, strides: tl.tuple, s: Sequence, head: Tile, at: tl.tuple) -> Tile:
    """Addresses in a tensor shaped like the scores. `at` is (queries, keys), either way round."""
    Head = Base + s.batch * strides[0] + head * strides[1]
    return Head + at[0].to(tl.int64) * strides[2] + at[1]


@triton.jit
def in_scores(s: Sequence, at: tl.tuple) -> Tile:
    return (at[0] < s.queries) & (at[1] < s.keys)


@triton.jit
def _in_band(s: Sequence, at: tl.tuple) -> Tile:
    return (at[1] >= at[0] - s.behind) & (at[1] <= at[0] + s.ahead)


@triton.jit
def scores_of(
    products: Tile,
    scale: Tile,
    present: Tile,
    Mask: Tile,
    mask_strides: tl.tuple,
    s: Sequence,
    head: Tile,
    at: tl.tuple,
    EDGE: tl.constexpr,
) -> Tile:
    """Scaled, and in an edge tile masked, for `power`.

    Scores are in powers of two, except under a mask: a bias of `finfo.min` would overflow there.
    """
    scores = products * (scale * LOG2_E if Mask is None else scale)
    if EDGE:
        if Mask is not None:
            Entries = score_entries(Mask, mask_strides, s, head, at)
            scores = apply_mask(scores, Entries, in_scores(s, at))
        scores = tl.where(present & _in_band(s, at), scores, -float("inf"))
    return scores


@triton.jit
def power(difference: Tile, Mask: Tile) -> Tile:
    return tl.exp2(difference if Mask is None else difference * LOG2_E)


@triton.jit
def band_walk(
    first: Tile,
    own_length: Tile,
    length: Tile,
    reach: tl.tuple,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
    CHECK_ALL: tl.constexpr,
) -> tl.tuple:
    """The walk of the tile at `first`, where position i meets i - reach[0] to i + reach[1].

    Returns the counts of clear and of edge tiles, the first tile, and the first clear tile.
    """
    last = tl.minimum(first + OWN, own_length) - 1
    lowest, end = tl.maximum(first - reach[0], 0), tl.minimum(last + reach[1] + 1, length)
    begin = lowest // OTHER
    count = tl.where((first <= last) & (lowest < end), tl.cdiv(end, OTHER) - begin, 0)
    clear_begin = tl.cdiv(tl.maximum(last - reach[0], 0), OTHER)
    clear_end = tl.maximum(tl.minimum(first + reach[1] + 1, length), 0) // OTHER
    clear = count * 0 if CHECK_ALL else tl.minimum(tl.maximum(clear_end - clear_begin, 0), count)
    return clear, count - clear, begin, clear_begin


@triton.jit
def walk_of(
    Plan: Tile, plan_strides: tl.tuple, s: Sequence, head: Tile, tile: Tile, by_band: tl.tuple
) -> tl.tuple:
    """A plan's line holds the two counts, and then clear and edge tiles in alternate places."""
    if Plan is None:
        walk = by_band
    else:
        Line = Plan + s.batch * plan_strides[0] + head * plan_strides[1]
        Line += tile.to(tl.int64) * plan_strides[2]
        walk = (tl.load(Line), tl.load(Line + 1), Line + 2)
    return walk


@triton.jit
def nth_tile(walk: tl.tuple, n: Tile, EDGE: tl.constexpr) -> Tile:
    if len(walk) == 3:
        tile = tl.load(walk[2] + 2 * n + EDGE)
    elif EDGE:
        tile = walk[2] + n + tl.where(walk[2] + n >= walk[3], walk[0], 0)
    else:
        tile = walk[3] + n
    return tile


@triton.jit
def _any(flags: Tile) -> Tile:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit(do_not_specialize=["queries", "keys", "behind", "ahead", "line_size"])
def _summarize(
    Plan: Tile,
    Mask: Tile,
    mask_strides: tl.tuple,
    Padding: Tile,
    heads: Tile,
    queries: Tile,
    keys: Tile,
    behind: Tile,
    ahead: Tile,
    line_size: Tile,
    BY_KEY: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    """A program sorts the tiles of one line into clear, edge and empty."""
    own_length, length = (keys, queries) if BY_KEY else (queries, keys)
    batch, head, tile, _ = locate(heads, own_length, OWN)
    s = Sequence(batch, 0, queries, 0, keys, behind, ahead)
    reach = (ahead, behind) if BY_KEY else (behind, ahead)
    in_band, on_edge, first, first_in_band = band_walk(
        tile * OWN, own_length, length, reach, OWN, OTHER, False
    )
    Line = Plan + tl.program_id(0).to(tl.int64) * line_size
    clear, edge = 0, 0
    for other_tile in range(first, first + in_band + on_edge):
        own, other = tile * OWN + tl.arange(0, OWN), other_tile * OTHER + tl.arange(0, OTHER)
        rows, columns = (other, own) if BY_KEY else (own, other)
        present = present_keys(columns, s, Padding)
        is_seen = _any(present)
        is_clear = (other_tile >= first_in_band) & (other_tile < first_in_band + in_band)
        is_clear &= ~_any(~present)
        if Mask is not None:
            at = (rows[:, None], columns[None, :])
            Entries, inside = score_entries(Mask, mask_strides, s, head, at), in_scores(s, at)
            bias = apply_mask(tl.zeros(Entries.shape, tl.float32), Entries, inside)
            is_seen &= _any(inside & (bias != -float("inf")))
            is_clear &= ~_any(inside & (bias != 0))
        is_edge = is_seen & ~is_clear
        tl.store(Line + 2 + tl.where(is_clear, 2 * clear, 2 * edge + 1), other_tile, is_seen)
        clear += is_clear.to(tl.int32)
        edge += is_edge.to(tl.int32)
    tl.store(Line, clear)
    tl.store(Line + 1, edge)


def make_plan(call: Attention, tiles: Tiles, by_key: bool) -> dict[str, Any]:
    """The `Plan` arguments. Two tiles a line are not worth a launch."""
    batch, _, queries, _ = call.query.shape
    keys, mask = call.key.size(2), call.mask
    sides = [
        (ceil_div(queries, tiles.queries), tiles.queries),
        (ceil_div(keys, tiles.keys), tiles.keys),
    ]
    (lines, own), (steps, other) = reversed(sides) if by_key else sides
    if (mask is None and call.key_padding is None) or steps <= 2 or lines == 0:
        return {}
    batches, heads = (1, 1) if mask is None else mask.shape[:2]
    batches = batches if call.key_padding is None else batch
    line_size = (
        ceil_div(2 + 2 * steps, 16) * 16
    )  # keeps the strides' divisibility, and so the binary
    plan = call.query.new_empty((batches, heads, lines, line_size), dtype=torch.int32)
    shift = keys - queries if call.lower_right else 0
    band = (min(call.left - shift, UNBOUNDED), min(call.right + shift, UNBOUNDED))
    args = (mask, broadcast_strides(mask), call.key_padding, heads, queries, keys, *band, line_size)
    launch(_summarize, batches * heads * lines, plan, *args, by_key, own, other, num_warps=8)
    return {"Plan": plan, "plan_strides": broadcast_strides(plan)}
