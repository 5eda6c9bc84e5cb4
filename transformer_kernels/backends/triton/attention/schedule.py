"""Which tiles a program visits, and of which kind each is.

A program owns a tile of queries or of keys. The band, the key padding and a dense mask each give it
two ranges of the other side: outside `visible` everything is hidden, and inside `clear` nothing is.
Their intersections decide the loops, so no loop looks a tile up in memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..launch import Pointer
from .config import CLEAR, EDGE, GAPS, Sizes
from .mask_spans import load_spans
from .sequence import Sequence

_SCAN = tl.constexpr(1024)  # positions that a program looks at in one step


class Range(NamedTuple):
    begin: Any
    end: Any


class Schedule(NamedTuple):
    counts: Any  # of tiles, by kind
    first: Any
    first_clear: Any


@triton.jit
def _intersect(one: Range, other: Range) -> Range:
    return Range(tl.maximum(one.begin, other.begin), tl.minimum(one.end, other.end))


@triton.jit
def _extend(found: Range, positions: tl.tensor, flags: tl.tensor) -> Range:
    """`found`, widened to hold each position whose flag is set."""
    begin = tl.minimum(found.begin, tl.min(tl.where(flags, positions, found.begin)))
    return Range(begin, tl.maximum(found.end, tl.max(tl.where(flags, positions + 1, 0))))


@triton.jit
def present_keys(padding_ptr: Pointer, seq: Sequence, keys: tl.tensor) -> tl.tensor:
    present = keys < seq.num_keys
    if padding_ptr is not None:
        present &= tl.load(padding_ptr + seq.batch * seq.num_keys + keys, present, 1) == 0
    return present


@triton.jit
def _unpadded_keys(padding_ptr: Pointer, seq: Sequence) -> tl.tuple:
    """From the first key that is present to the last, and whether any between them is not."""
    found, count = Range(seq.num_keys, seq.num_keys * 0), 0
    for start in range(0, seq.num_keys, _SCAN):
        keys = start + tl.arange(0, _SCAN)
        present = present_keys(padding_ptr, seq, keys)
        found = _extend(found, keys, present)
        count += tl.sum(present.to(tl.int32))
    return found, count < found.end - found.begin


@triton.jit
def _band(
    start: tl.tensor, BLOCK: tl.constexpr, length: tl.tensor, behind: tl.tensor, ahead: tl.tensor
) -> tl.tuple:
    """The visible and clear ranges of a tile whose position i meets i - behind to i + ahead."""
    last = tl.minimum(start + BLOCK, length) - 1
    visible = Range(start - behind, tl.where(start <= last, last + ahead + 1, 0))
    return visible, Range(last - behind, start + ahead + 1)


@triton.jit
def _tile_counts(visible: Range, clear: Range, BLOCK: tl.constexpr) -> tl.tuple:
    """The first visible tile and their count, and the same for the clear tiles."""
    first, first_clear = visible.begin // BLOCK, tl.cdiv(clear.begin, BLOCK)
    count = tl.where(visible.begin < visible.end, tl.cdiv(visible.end, BLOCK) - first, 0)
    clear_count = tl.maximum(tl.maximum(clear.end, 0) // BLOCK - first_clear, 0)
    return first, count, first_clear, tl.minimum(clear_count, count)


@triton.jit
def key_schedule(
    ptrs: tl.tuple,
    strides: tl.tuple,
    sizes: Sizes,
    seq: Sequence,
    head: tl.tensor,
    start: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """The schedule of the queries from `start`, and the range of the keys that are present."""
    present, has_gaps = Range(seq.num_keys * 0, seq.num_keys), C.FIRST_KIND == GAPS
    if ptrs.padding is not None and C.FIRST_KIND != GAPS:
        present, has_gaps = _unpadded_keys(ptrs.padding, seq)
    visible, clear = _band(start, C.BLOCK_M, seq.num_queries, seq.behind, seq.ahead)
    if ptrs.spans is not None:
        queries = tl.minimum(start + tl.arange(0, C.BLOCK_M), seq.num_queries - 1)
        begins, ends, clear_ends = load_spans(ptrs.spans, strides.mask, seq, head, queries, C)
        visible = _intersect(visible, Range(tl.min(begins), tl.max(ends)))
        clear = _intersect(clear, Range(tl.max(begins), tl.min(clear_ends)))
    first, count, first_clear, clear_count = _tile_counts(
        _intersect(visible, present), _intersect(clear, present), C.BLOCK_N
    )
    gap_count = tl.where(has_gaps, count, 0)
    clear_count = tl.where(has_gaps | (C.FIRST_KIND != CLEAR), 0, clear_count)
    counts = (clear_count, count - clear_count - gap_count, gap_count)
    return Schedule(counts, first, first_clear), present


@triton.jit
def query_schedule(
    ptrs: tl.tuple,
    strides: tl.tuple,
    seq: Sequence,
    head: tl.tensor,
    start: tl.tensor,
    present_count: tl.tensor,
    C: tl.constexpr,
) -> Schedule:
    """The schedule of the keys from `start`, of which `present_count` are present."""
    visible, clear = _band(start, C.BLOCK_N, seq.num_keys, seq.ahead, seq.behind)
    if ptrs.spans is not None:
        seeing, clear_sighted = Range(seq.num_queries, 0), Range(seq.num_queries, 0)
        clear_count = 0
        for first_query in range(0, seq.num_queries, _SCAN):
            queries = first_query + tl.arange(0, _SCAN)
            inside = queries < seq.num_queries
            at = tl.minimum(queries, seq.num_queries - 1)
            begins, ends, clear_ends = load_spans(ptrs.spans, strides.mask, seq, head, at, C)
            is_clear = inside & (begins <= start) & (clear_ends >= start + C.BLOCK_N)
            seeing = _extend(
                seeing, queries, inside & (begins < start + C.BLOCK_N) & (ends > start)
            )
            clear_sighted = _extend(clear_sighted, queries, is_clear)
            clear_count += tl.sum(is_clear.to(tl.int32))
        is_one_run = clear_count == clear_sighted.end - clear_sighted.begin
        visible = _intersect(visible, seeing)
        clear = _intersect(
            clear, Range(clear_sighted.begin, tl.where(is_one_run, clear_sighted.end, 0))
        )
    first, count, first_clear, clear_count = _tile_counts(
        _intersect(visible, Range(0, tl.where(present_count > 0, seq.num_queries, 0))),
        _intersect(clear, Range(0, tl.where(present_count == C.BLOCK_N, seq.num_queries, 0))),
        C.BLOCK_M,
    )
    if C.FIRST_KIND != CLEAR:
        clear_count *= 0
    return Schedule((clear_count, count - clear_count), first, first_clear)


@triton.jit
def tile_start(
    schedule: Schedule, n: tl.tensor, KIND: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Where the n-th tile of its kind starts. Edge tiles lie on both sides of the clear ones."""
    if KIND == CLEAR:
        tile = schedule.first_clear + n
    else:
        tile = schedule.first + n
        if KIND == EDGE:
            tile += tl.where(tile >= schedule.first_clear, schedule.counts[0], 0)
    return tile * BLOCK
