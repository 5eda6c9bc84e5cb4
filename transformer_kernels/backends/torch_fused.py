"""Attention on torch's fused kernels, for calls that ours do not serve.

`F.scaled_dot_product_attention` takes one mask and differs from us in a few corners. This module
merges the masks and mends those corners. Its dropout has torch's random bits.
"""

import math
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import torch as composed
from .interface import UNBOUNDED, Attention, Decode, has_score_options
from .torch_internals import mode_obstacle

# Beside a larger bias on a whole row, a float32 log-sum-exp loses the row's sum. Torch's backward
# is then wrong, and its GPU kernels overflow at `finfo.min`.
_LARGEST_ROW_BIAS = 2.0**14


def attention(call: Attention) -> Tensor | None:
    """The output, or None if torch's kernels would not give our result."""
    if (
        call.seed is not None
        or has_score_options(call)
        or call.scale <= 0
        or call.dropout_p == 1
        or not (call.query.numel() and call.value.numel())
    ):
        return None
    if mode_obstacle():
        return None
    if call.cu_seqlens_q is None:
        return _dense(call)
    return _packed(call) if composed.is_eager(call.query) else None


def decode_attention(call: Decode) -> Tensor:
    dense = composed.append_and_gather(call)
    # Only the composed form has second derivatives, and with few queries it is small.
    out = None if any(t.requires_grad for t in dense[:3]) else attention(dense)
    out = composed.attention(dense)[0] if out is None else out
    return out if call.query.dim() == 4 else out[:, :, 0]


def _may_overflow(tensor: Tensor) -> bool:
    """Whether it may hold a NaN, or a value whose product with another is not finite."""
    if not (tensor.is_cpu and composed.is_eager(tensor)):
        return True
    tensor = tensor.detach()
    return not max(tensor.amax().item(), -tensor.amin().item()) < 2.0**60


def _is_only_causal(call: Attention) -> bool:
    if call.mask is not None or call.key_padding is not None:
        return False
    is_upper_left = not call.lower_right or call.query.size(2) == call.key.size(2)
    return call.left == UNBOUNDED and call.right == 0 and is_upper_left


def _merged_mask(call: Attention) -> Tensor | None:
    visible = composed.visible_keys(call)
    if call.key_padding is not None:
        unpadded = ~call.key_padding[:, None, None, :]
        visible = unpadded if visible is None else visible & unpadded
    if call.mask is None or visible is None:
        return visible if call.mask is None else call.mask
    if call.mask.dtype == torch.bool:
        return call.mask & visible
    return torch.where(visible, call.mask, -math.inf)


def _dense(call: Attention) -> Tensor | None:
    query, key, value = call[:3]
    if query.is_cpu and key.size(3) != value.size(3):  # torch has no fused kernel for this
        return None
    options: dict[str, Any] = {"dropout_p": call.dropout_p, "scale": call.scale}
    if key.size(1) != query.size(1):
        options["enable_gqa"] = True
    if _is_only_causal(call):
        options["is_causal"] = True
    mask = None if "is_causal" in options else _merged_mask(call)
    if mask is not None and mask.is_floating_point():
        if _has_large_row_bias(call, mask):
            return None
        if mask.dtype != query.dtype:
            mask = mask.to(torch.promote_types(query.dtype, torch.float32))
    if call.key_padding is not None:
        padded = call.key_padding[:, None, :, None]
        key, value = (t.masked_fill(padded, 0.0) if _may_overflow(t) else t for t in (key, value))
    attend = _on_a_cpu if query.is_cpu else _on_an_accelerator
    return attend(query, key, value, mask, options)


def _has_large_row_bias(call: Attention, bias: Tensor) -> bool:
    """True also if that cannot be known. On a GPU, knowing costs a wait, and saves the scores."""
    is_training = torch.is_grad_enabled() and any(t.requires_grad for t in (*call[:3], bias))
    if bias.is_cpu and not is_training:
        return False
    if not composed.is_eager(bias):
        return True
    row_bias = bias.detach().amax(-1).nan_to_num(neginf=0.0)
    return bool((row_bias.abs() > _LARGEST_ROW_BIAS).any())


def _on_a_cpu(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    out = F.scaled_dot_product_attention(query, key, value, mask, **options)
    # It rightly gives zeros to a query that sees no key, but also to one whose scores are NaN.
    for source in (query, mask):
        if source is not None and source.is_floating_point():
            is_nan = source.detach().amax(-1, keepdim=True).isnan()
            if not composed.is_eager(is_nan) or is_nan.any():
                out = out.masked_fill(is_nan, math.nan)
    return out


def _on_an_accelerator(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    dtype, group = query.dtype, query.size(1) // key.size(1)
    if mask is None:
        return F.scaled_dot_product_attention(query, key, value, **options)
    # The kernels that take a mask take neither shared heads nor a bias of another dtype.
    if options.pop("enable_gqa", False):
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    if mask.is_floating_point():
        query, key, value = (t.to(mask.dtype) for t in (query, key, value))
        fully_masked = mask.detach().amax(-1, keepdim=True) == -math.inf
    else:
        fully_masked = ~mask.any(-1, keepdim=True)
    # They disagree about a query that sees no key, so it sees them all and is zeroed afterwards.
    mask = mask.masked_fill(fully_masked, mask.dtype == torch.bool)
    out = F.scaled_dot_product_attention(query, key, value, mask, **options)
    return out.masked_fill(fully_masked, 0.0).to(dtype)


def _packed(call: Attention) -> Tensor | None:
    """Sequences whose lengths are within a factor of two run as one padded batch."""
    assert call.cu_seqlens_q is not None and call.cu_seqlens_k is not None
    composed.check_offsets(call)
    offsets = call.cu_seqlens_q.cpu().long(), call.cu_seqlens_k.cpu().long()
    batches = defaultdict(list)
    lengths = zip(*(bounds.diff().tolist() for bounds in offsets), strict=True)
    for sequence, (queries, keys) in enumerate(lengths):
        if queries and keys:
            batches[(queries - 1).bit_length(), (keys - 1).bit_length()].append(sequence)
    if not batches:
        return None
    query_slots, key_slots = ([_slots(bounds, s) for s in batches.values()] for bounds in offsets)
    inputs = map(_gather, call[:3], (query_slots, key_slots, key_slots))
    unpacked = call._replace(cu_seqlens_q=None, cu_seqlens_k=None)
    outs = []
    for query, key, value, (_, padding) in zip(*inputs, key_slots, strict=True):
        key_padding = padding.to(query.device) if padding.any() else None
        dense = unpacked._replace(query=query, key=key, value=value, key_padding=key_padding)
        out = _dense(dense)
        out = composed.attention(dense)[0] if out is None else out
        outs.append(out.transpose(1, 2).flatten(0, 1))
    tokens, padding = (torch.cat([s[part].flatten() for s in query_slots]) for part in (0, 1))
    # Padding is written to a spare row, which is then cut off.
    total = call.query.size(2)
    rows = tokens.masked_fill(padding, total).to(call.query.device)
    out = outs[0].new_zeros(total + 1, *outs[0].shape[1:]).index_copy_(0, rows, torch.cat(outs))
    return out[:total].transpose(0, 1)[None]


def _slots(offsets: Tensor, sequences: list[int]) -> tuple[Tensor, Tensor]:
    """The token in each slot of a padded batch, and which slots are padding.

    The padding is on the left, so that every sequence's last query still faces its last key.
    """
    starts, ends = offsets[:-1][sequences, None], offsets[1:][sequences, None]
    tokens = ends + torch.arange(-int((ends - starts).max()), 0, device="cpu")
    return tokens.maximum(starts), tokens < starts


def _gather(packed: Tensor, batches: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """One lookup serves all the batches, since each lookup's gradient is as large as `packed`."""
    rows = torch.cat([tokens.flatten() for tokens, _ in batches]).to(packed.device)
    parts = packed[0].transpose(0, 1).index_select(0, rows).split([t.numel() for t, _ in batches])
    return [
        part.unflatten(0, tokens.shape).transpose(1, 2)
        for part, (tokens, _) in zip(parts, batches, strict=True)
    ]
