"""What an attention kernel is compiled for, and the entry point that all of them share."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...interface import Attention
from ..dot import splits_operands
from ..dropout import dropout_rate
from ..launch import Kernel, kernel, power_of_two
from .tile_table import SHORT, STYLES, Tiles, tiles_for

# The kinds of tile, each of which has a loop of its own.
CLEAR = tl.constexpr(0)  # hides nothing, so it needs no checks
EDGE = tl.constexpr(1)  # meets the band's edge, the end of the keys or a dense mask
GAPS = tl.constexpr(2)  # reads the key padding too, which is not one run of keys


class Variant(NamedTuple):
    """All that selects the kernels of a call. Lengths enter only as `length_class`."""

    device: int
    dtype: torch.dtype
    splits_operands: bool
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    length_class: int  # a power of two that bounds the keys of a sequence, or 0 if they are many
    mask_dtype: torch.dtype | None
    has_spans: bool
    has_padding: bool
    has_dropout: bool
    is_packed: bool
    lower_right: bool
    has_alibi: bool
    softcap: float
    scale_sign: int
    stride_alignment: int
    key_alignment: int  # of the rows of returned weights, or 0 if there are none


@dataclass(frozen=True)
class Config:
    """The constants of one kernel."""

    HEADS: int
    GROUP: int  # query heads for each key head
    DIM: int
    VALUE_DIM: int
    BLOCK_M: int  # queries in a tile
    BLOCK_N: int  # keys in a tile
    SPLITS_OPERANDS: bool
    LOWER_RIGHT: bool
    SOFTCAP: float
    HAS_BIAS: bool  # a float mask, ALiBi or a soft cap
    MASKS_EVERY_TILE: bool
    SPLITS_STATS: bool  # keeps the row's maximum and sum apart, instead of one log-sum-exp
    FIRST_KIND: int
    LAST_KIND: int
    SCALE_SIGN: int
    STRIDE_ALIGNMENT: int
    KEY_ALIGNMENT: int
    BIAS_SHAPE: int  # a bit each for batch, heads and queries, set where the gradient has them

    def __post_init__(self) -> None:
        # Triton takes a bare integer for a constant everywhere but in a shape.
        vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})


class Sizes(NamedTuple):
    """The scalars of a launch, as a kernel's body receives them."""

    sequences: Any
    total_queries: Any
    total_keys: Any
    max_queries: Any
    max_keys: Any
    left: Any
    right: Any
    scale: Any  # its magnitude, or 1 for zero: `SCALE_SIGN` is applied to the operands
    threshold: Any
    keep_scale: Any


def _entry(
    ptrs: tl.tuple,
    strides: tl.tuple,
    sequences: tl.int32,
    total_queries: tl.int32,
    total_keys: tl.int32,
    max_queries: tl.int32,
    max_keys: tl.int32,
    left: tl.int32,
    right: tl.int32,
    scale: tl.float32,
    threshold: tl.int32,
    keep_scale: tl.float32,
    C: tl.constexpr,
    BODY: tl.constexpr,
) -> None:
    lengths = (sequences, total_queries, total_keys, max_queries, max_keys)
    unfolded = strides  # Triton 3.6 loses a nested stride of 1 unless it is assigned once
    BODY(ptrs, unfolded, Sizes(*lengths, left, right, scale, threshold, keep_scale), C)


def describe(
    call: Attention, mask: Tensor | None, has_spans: bool, has_weights: bool, strides: Any
) -> tuple[Variant, tuple[Any, ...]]:
    """The call's variant, and the values of `Sizes`."""
    query, scale = call.query, call.scale
    sequences, heads, queries, dim = query.shape
    _, kv_heads, keys, value_dim = call.value.shape
    max_queries, max_keys, offsets = queries, keys, call.cu_seqlens_q
    if offsets is not None:  # it has one more sequence than it lists: the tokens past the last
        sequences, max_queries, max_keys = offsets.size(0), call.max_queries, call.max_keys
    alignment = 1
    if (dim | value_dim) % 16:  # Triton knows only of multiples of 16, but 8 give wide loads too
        alignment = math.gcd(
            8, *(s for four in strides if four and len(four) == 4 for s in four[:3])
        )
    variant = (
        query.get_device(),
        query.dtype,
        splits_operands(query.dtype),
        heads,
        kv_heads,
        dim,
        value_dim,
        0 if max_keys > SHORT else SHORT if max_keys > SHORT // 2 else SHORT // 2,
        None if mask is None else mask.dtype,
        has_spans,
        call.key_padding is not None,
        call.seed is not None,
        offsets is not None,
        call.lower_right,
        call.alibi_slopes is not None,
        call.softcap,
        (scale > 0) - (scale < 0),
        alignment,
        has_weights and math.gcd(8, keys),
    )
    lengths = (sequences, queries, keys, max_queries, max_keys)
    sizes = (*lengths, call.left, call.right, abs(scale) or 1.0, *dropout_rate(call.dropout_p))
    return tuple.__new__(Variant, variant), sizes


@functools.cache
def _entry_for(name: str) -> Any:
    return kernel(_entry, f"attention_{name}")


def splits_ahead(call: Attention) -> bool:
    """Whether the operands that loops read are worth splitting before the kernel."""
    if not splits_operands(call.query.dtype):
        return False
    return (call.key.size(2) if call.cu_seqlens_q is None else call.max_keys) > SHORT


def _changes_scores(variant: Variant) -> bool:
    return variant.has_alibi or variant.softcap != 0


def _tiles(name: str, variant: Variant) -> Tiles | None:
    is_masked = (
        variant.mask_dtype is not None or variant.key_alignment > 0 or _changes_scores(variant)
    )
    style = STYLES[max(variant.has_padding, 2 * variant.has_dropout, 3 * is_masked)]
    dim = max(64, power_of_two(max(variant.dim, variant.value_dim)))
    return tiles_for(variant.device, name, variant.dtype.itemsize, dim, style, variant.length_class)


def has_tiles(name: str, variant: Variant) -> bool:
    return _tiles(name, variant) is not None


def prepare(name: str, body: Any, variant: Variant, bias_shape: int = 0) -> tuple[Kernel, Tiles]:
    """The kernel that runs `body` with the tiles that the table lists under `name`."""
    tiles = _tiles(name, variant)
    assert tiles is not None
    has_bias = variant.mask_dtype not in (None, torch.bool) or _changes_scores(variant)
    last_kind = (GAPS if variant.has_padding else EDGE).value
    config = Config(
        HEADS=variant.heads,
        GROUP=variant.heads // variant.kv_heads,
        DIM=variant.dim,
        VALUE_DIM=variant.value_dim,
        BLOCK_M=tiles.queries,
        BLOCK_N=tiles.keys,
        SPLITS_OPERANDS=variant.splits_operands,
        LOWER_RIGHT=variant.lower_right,
        SOFTCAP=variant.softcap,
        HAS_BIAS=has_bias,
        MASKS_EVERY_TILE=variant.mask_dtype is not None and not variant.has_spans,
        SPLITS_STATS=has_bias or variant.dtype == torch.float32,
        # A short sequence has a tile or two, so one general loop beats a pipeline for each kind.
        FIRST_KIND=last_kind if variant.length_class else CLEAR.value,
        LAST_KIND=last_kind,
        SCALE_SIGN=variant.scale_sign,
        STRIDE_ALIGNMENT=variant.stride_alignment,
        KEY_ALIGNMENT=variant.key_alignment,
        BIAS_SHAPE=bias_shape,
    )
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": tiles.registers}
    entry = _entry_for(name)
    return Kernel(entry, asserts=variant.is_packed, C=config, BODY=body, **options), tiles
