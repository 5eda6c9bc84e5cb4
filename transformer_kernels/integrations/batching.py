"""Decides, from a call's arguments, whether its padding is skipped or only hidden."""

from typing import Any

import torch
from torch import Tensor

from ..nn.drop_in import is_fusable
from ..nn.masks import is_worth_a_sync
from ..ops.packing import Packing
from .batch import Batch, can_count
from .layout import Arguments, Layout

MEMORY_MASK = "encoder_attention_mask"


def batch_of(
    stack: Any, fusion: Any, arguments: Arguments, shows_padding: bool, is_eager: bool
) -> Batch | None:
    """None unless its input and masks are those of a plain padded batch.

    `shows_padding` says whether anything could read a padded row of the result.
    """
    layout: Layout = fusion.layout
    tokens = arguments.get("input_ids")
    tokens = arguments.get("inputs_embeds") if tokens is None else tokens
    shape = None
    if tokens is not None:
        if not is_fusable(tokens) or tokens.dim() < 2 or not tokens.numel():
            return None
        shape = tuple(tokens.shape[:2])
    batch = Batch(layout.is_causal(stack), shape)
    if layout.needs_built_masks(stack, arguments):
        batch.has_built_masks = True
        return batch
    memory, has_cache = arguments.get("encoder_hidden_states"), layout.has_cache(stack, arguments)
    mask, memory_mask = arguments.get(layout.mask or ""), arguments.get(MEMORY_MASK)
    memory_mask = None if memory is None else memory_mask
    for given, like, may_be_longer in ((mask, tokens, has_cache), (memory_mask, memory, False)):
        if given is not None:
            if like is None or not is_padding_mask(given) or given.device != like.device:
                return None
            if given.size(0) != like.size(0) or not (
                may_be_longer or given.size(1) == like.size(1)
            ):
                return None
    padding, memory_padding = _padding(mask), _padding(memory_mask)
    positions = arguments.get("position_ids")
    if mask is None and positions is not None and fusion.splits and not has_cache:
        if shape is None or memory is not None or positions.dim() != 2:
            return None
        batch.hide(None, None, None)
        batch.split(positions)
        return batch
    if _packs(stack, layout, arguments, padding, memory_padding, tokens, shows_padding):
        batch.skip(
            _packing(padding, tokens), None if memory is None else _packing(memory_padding, memory)
        )
        return batch
    if is_eager and padding is not None and layout.is_banded(stack) and not stack.skip_padding:
        return None  # there, a query that sees no key takes the mean of all values
    lowest = torch.finfo(torch.float32).min if is_eager else None
    batch.hide(padding, memory_padding, lowest)
    return batch


def _padding(mask: Tensor | None) -> Tensor | None:
    """None if there is none. Only a CPU's mask is read to find that out."""
    if mask is None or (
        mask.is_cpu and not torch.compiler.is_compiling() and can_count(mask) and mask.all()
    ):
        return None
    return mask == 0


def _packing(padding: Tensor | None, like: Any) -> Packing:
    if padding is None:
        return Packing.whole(like.size(0), like.size(1), like.device)
    return Packing.of(padding)


def _packs(
    stack: Any,
    layout: Layout,
    arguments: Arguments,
    padding: Tensor | None,
    memory_padding: Tensor | None,
    tokens: Any,
    shows_padding: bool,
) -> bool:
    given = memory_padding if padding is None else padding
    if given is None or tokens is None or not can_count(given):
        return False
    if padding is not None and padding.size(1) != tokens.size(1):
        return False
    if not layout.may_pack(stack, arguments):
        return False
    if stack.skip_padding:
        return True
    if padding is None:  # nobody sees the memory's padded rows
        return is_worth_a_sync(arguments["encoder_hidden_states"])
    if shows_padding:
        return False
    if not is_worth_a_sync(padding[..., None].expand(-1, -1, stack.config.hidden_size)):
        return False
    return not _pools_padding(stack, layout, arguments, padding)


def _pools_padding(stack: Any, layout: Layout, arguments: Arguments, padding: Tensor) -> bool:
    """A classifier reads the first position, or a decoder's last that is not the padding token."""
    if not layout.is_causal(stack):
        return bool(padding[:, 0].any())
    ids, pad = arguments.get("input_ids"), stack.config.pad_token_id
    if ids is None or pad is None:
        return bool(padding[:, -1].any())
    last = (torch.arange(ids.size(1), device=ids.device) * (ids != pad)).argmax(1, keepdim=True)
    return bool(padding.gather(1, last).any())


def is_padding_mask(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 2 and is_fusable(mask)
