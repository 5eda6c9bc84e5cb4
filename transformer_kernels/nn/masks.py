"""Torch's module masks, turned into what the blocks take. A stack does this once."""

from typing import Any

import torch
from torch import Tensor

from ..backends.torch_internals import mode_obstacle
from ..errors import ArgumentError
from ..ops import routing
from ..ops.attention import checked_padding
from ..ops.attention_operator import head_size_obstacle
from ..ops.branches import Visibility
from ..ops.packing import Packing, can_read_values

Padding = Tensor | Packing | None
"""What a stack takes as a key padding mask."""

# On a GPU, a batch with fewer elements saves less by skipping rows than the sync and copies cost.
_SMALLEST_WORTH_A_SYNC = 2**22


def as_bias(mask: Tensor | None, like: Tensor) -> Tensor | None:
    """A mask in the float form in which torch hands it to a child that users may have replaced."""
    if mask is None or mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)


def as_mask(padding: Padding) -> Tensor | None:
    return padding.padding if isinstance(padding, Packing) else padding


def hidden_positions(padding: Tensor) -> Tensor:
    return padding.isneginf() if padding.is_floating_point() else padding


def zero_padding(batch: Tensor, padding: Tensor, batch_first: bool) -> Tensor:
    hidden = hidden_positions(padding)
    return batch.masked_fill((hidden if batch_first else hidden.t())[..., None], 0.0)


def check_dtype(name: str, mask: Tensor) -> None:
    """Torch raises AssertionError for this, and for most wrong shapes."""
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise AssertionError(f"{name} must be bool or floating point, not {mask.dtype}")


def check_padding(padding: Tensor, shape: tuple[int, ...]) -> None:
    if padding.dtype is not torch.bool:
        check_dtype("key_padding_mask", padding)
    if padding.shape != shape:
        raise AssertionError(
            f"key_padding_mask has shape {tuple(padding.shape)}, not {tuple(shape)}"
        )


def kernel_mask(mask: Tensor, batch: int, heads: int, queries: int, keys: int) -> Tensor:
    """With four dimensions. True hides in a module's mask, and keeps in a kernel's."""
    check_dtype("attn_mask", mask)
    if mask.dim() not in (2, 3):
        raise AssertionError(f"attn_mask must have 2 or 3 dimensions, not {mask.dim()}")
    shape = (batch * heads, queries, keys)[-mask.dim() :]
    if mask.shape != shape:
        raise ArgumentError(f"attn_mask has shape {tuple(mask.shape)}, not {shape}")
    mask = mask if mask.is_floating_point() else ~mask
    return mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (batch, heads))


def visibility_of(
    heads: int,
    batch_first: bool,
    query: Tensor | Packing,
    key: Tensor | Packing,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
) -> Visibility:
    """For attention between two padded batches, or between two packings."""
    if isinstance(query, Packing) and isinstance(key, Packing):
        (batch, queries), (key_batch, keys) = query.padding.shape, key.padding.shape
        packings: tuple[Any, Any] = (query, key)
    else:
        assert isinstance(query, Tensor) and isinstance(key, Tensor)
        packings = (None, None)
        order = slice(2) if batch_first else slice(1, None, -1)
        (batch, queries), (key_batch, keys) = query.shape[order], key.shape[order]
    if key_batch != batch:
        raise ArgumentError("query and key must have the same batch size")
    if padding is not None:
        check_padding(padding, (batch, keys))
    if mask is not None and is_causal and padding is None:
        check_dtype("attn_mask", mask)
        mask = None  # here torch trusts the hint, and elsewhere the mask
    elif mask is not None:
        mask, is_causal = kernel_mask(mask, batch, heads, queries, keys), False
    if padding is not None and padding.dtype is not torch.bool and isinstance(query, Tensor):
        mask, padding = checked_padding(
            mask, padding, (batch, heads), keys, query
        )  # joins the mask
    return Visibility.of(mask, padding, is_causal, *packings, batch_first)


def is_worth_a_sync(batch: Tensor) -> bool:
    """Whether to count a batch's tokens when nobody asked for its padding to be skipped."""
    return can_read_values(batch) and (batch.is_cpu or batch.numel() >= _SMALLEST_WORTH_A_SYNC)


def is_look_ahead(mask: Tensor, length: int) -> bool:
    """Reads the mask on the host."""
    if mask.shape != (length, length) or mask.requires_grad or not can_read_values(mask):
        return False
    if mask.dtype != torch.bool and not mask.is_floating_point():
        return False
    future = torch.full_like(mask, True if mask.dtype == torch.bool else -torch.inf).triu(1)
    return torch.equal(mask, future)


def packing_of(batch: Tensor, padding: Padding, batch_first: bool, head_dim: int) -> Packing | None:
    """None if the mask is more than padding, or if its tokens cannot be counted now.

    A mask that does not fit also gives None, and is reported by the attention.
    """
    if batch.dim() != 3 or batch.is_meta or mode_obstacle():
        return None
    shape = batch.shape[:2] if batch_first else batch.shape[1::-1]
    if padding is None:
        return Packing.whole(shape[0], shape[1], batch.device)
    mask = padding.padding if isinstance(padding, Packing) else padding
    if mask.shape != shape or mask.device != batch.device:
        return None
    if isinstance(padding, Packing):
        return padding
    if mask.dtype == torch.bool:
        if torch.compiler.is_compiling():  # there, only our kernels gain from packed rows
            obstacle = head_size_obstacle(head_dim, head_dim, batch)
            return (
                None
                if routing.choose("attention", batch, obstacle=obstacle) == "torch"
                else Packing.of(mask)
            )
        return Packing.of(mask) if can_read_values(mask) else None
    if not mask.is_floating_point() or mask.requires_grad or not can_read_values(mask):
        return None
    hidden = mask.isneginf()
    return None if mask.masked_fill(hidden, 0.0).any() else Packing.of(hidden)
