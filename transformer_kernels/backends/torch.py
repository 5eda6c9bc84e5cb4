"""Every op composed from torch's operators: any device, any dtype, any order of derivative."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference import dropout as specification
from .interface import UNBOUNDED, Attention, Decode, decode_capacity
from .torch_internals import assert_async, dispatch_mode_count, mode_obstacle

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda input: input,
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda input: F.gelu(input, approximate="tanh"),
    "silu": F.silu,
}


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def is_eager(tensor: Tensor) -> bool:
    """Whether Python may branch on the values of `tensor`: nothing traces or transforms it."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or tensor.is_meta
        or mode_obstacle()
        or dispatch_mode_count()
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


# The hash of `reference/dropout.py`, in wrapping int32 since torch has no uint32 arithmetic.
_GOLDEN, _MIX_1, _MIX_2 = (
    int(word.view("int32"))
    for word in (specification.GOLDEN, specification.MIX_1, specification.MIX_2)
)


def _fold(words: Tensor, shift: int) -> Tensor:
    return words ^ ((words >> shift) & (2 ** (32 - shift) - 1))


def _mix(words: Tensor) -> Tensor:
    return _fold(_fold(_fold(words, 16) * _MIX_1, 15) * _MIX_2, 16)


def _dropout_at(input: Tensor, seed: Tensor, p: float, rows: Tensor, columns: Tensor) -> Tensor:
    seed_low, seed_high = seed.int(), (seed >> 32).int()
    row_hashes = _mix(_mix(rows.int() ^ seed_low) + seed_high + (rows >> 32).int() * _GOLDEN)
    counter = _mix(seed_low) + seed_high + columns.int() * _GOLDEN
    column_hashes = _fold(counter, 16) * _MIX_1
    bits = row_hashes * (_fold(column_hashes, 15) | 1) + column_hashes
    return input * (bits >= specification.threshold(p)) * specification.scale(p)


def dropout(input: Tensor, seed: Tensor | None, p: float) -> Tensor:
    """With a seed, the mask is that of our kernels. Without one, it is torch's, and much faster."""
    if seed is None:
        return F.dropout(input, p) if p else input
    leading = input.shape[:-1]
    rows = torch.arange(math.prod(leading), device=input.device).view(*leading, 1)
    return _dropout_at(input, seed, p, rows, torch.arange(input.shape[-1], device=input.device))


def _masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores
    return torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask


def _softmax_or_zeros(scores: Tensor) -> Tensor:
    if scores.size(-1) == 0:
        return scores
    fully_masked = scores.detach().amax(-1, keepdim=True) == -math.inf
    if fully_masked.is_cpu and is_eager(fully_masked) and not fully_masked.any():
        return scores.softmax(-1)
    return scores.masked_fill(fully_masked, 0.0).softmax(-1).masked_fill(fully_masked, 0.0)


def softmax(
    input: Tensor, mask: Tensor | None, scale: float, is_causal: bool, dtype: torch.dtype
) -> Tensor:
    if mask is None and not is_causal:
        if scale == 1:
            return input.softmax(-1, dtype)
        return (_widened(input) * scale).softmax(-1).to(dtype)
    only_hides = scale == 1 and dtype == input.dtype and (mask is None or mask.dtype == torch.bool)
    scores = _masked(input if only_hides else _widened(input) * scale, mask)
    if is_causal:
        past = torch.ones(input.shape[-2:], dtype=torch.bool, device=input.device).tril()
        scores = _masked(scores, past)
    return _softmax_or_zeros(scores).to(dtype)


def softmax_backward(grad_out: Tensor, out: Tensor, scale: float) -> Tensor:
    weighted = _widened(grad_out) * out
    return (weighted - out * weighted.sum(-1, keepdim=True)) * scale


def layer_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    dtype: torch.dtype,
) -> Tensor:
    if (
        input.dtype == dtype
        and (weight is None or weight.dtype == dtype)
        and (bias is None or bias.dtype == dtype)
    ):  # torch's kernels widen for themselves
        return _normalized(input, weight, bias, eps, rms)
    wide = _widened(input)
    weight = None if weight is None else weight.to(wide.dtype)
    bias = None if bias is None else bias.to(wide.dtype)
    return _normalized(wide, weight, bias, eps, rms).to(dtype)


def _normalized(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rms: bool
) -> Tensor:
    shape = (input.shape[-1],)
    if rms:
        return torch.rms_norm(input, shape, weight, eps)
    return torch.layer_norm(input, shape, weight, bias, eps)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
) -> Tensor:
    return dropout(ACTIVATIONS[activation](F.linear(input, weight, bias)), seed, dropout_p)


def gated_activation(
    gate: Tensor, up: Tensor, seed: Tensor | None, dropout_p: float, activation: str
) -> Tensor:
    return dropout(ACTIVATIONS[activation](gate) * up, seed, dropout_p)


def rotary(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    width = cos.size(-1)
    x = input[..., :width]
    if interleaved:
        turned = torch.stack((-x[..., 1::2], x[..., 0::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-x[..., width // 2 :], x[..., : width // 2]), -1)
    out = (x * cos[:, None] + turned * sin[:, None]).to(input.dtype)
    return out if width == input.size(-1) else torch.cat((out, input[..., width:]), -1)


def _locate(cu_seqlens: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, and its position there."""
    sequence = (tokens[:, None] >= cu_seqlens[1:]).sum(-1)
    return sequence, tokens - cu_seqlens[sequence]


def require(valid: Tensor, message: str) -> None:
    """Without waiting for a GPU. Other devices may have no assertions of their own."""
    assert_async(valid if valid.is_cuda or valid.is_meta else valid.cpu(), message)


def check_offsets(call: Attention) -> None:
    for name, offsets, tokens, longest in (
        ("cu_seqlens_q", call.cu_seqlens_q, call.query.shape[2], call.max_queries),
        ("cu_seqlens_k", call.cu_seqlens_k, call.key.shape[2], call.max_keys),
    ):
        assert offsets is not None
        lengths = offsets.diff()
        valid = ((lengths >= 0) & (lengths <= longest)).all()
        require(
            valid & (offsets[0] == 0) & (offsets[-1] <= tokens),
            f"{name} must rise from 0 to at most the number of tokens, "
            "in steps of at most max_seqlen",
        )


class _Places(NamedTuple):
    """Where each query and key lies. Without packing, the last three are None."""

    queries: Tensor  # the position of the key that each query faces
    keys: Tensor
    query_sequences: Tensor | None = None
    key_sequences: Tensor | None = None
    is_used: Tensor | None = None  # of each query


def _places(call: Attention) -> _Places:
    queries, keys = call.query.shape[2], call.key.shape[2]
    rows = torch.arange(queries, device=call.query.device)
    columns = torch.arange(keys, device=call.query.device)
    if call.cu_seqlens_q is None or call.cu_seqlens_k is None:
        return _Places(rows + (keys - queries) if call.lower_right else rows, columns)
    check_offsets(call)
    is_used = rows < call.cu_seqlens_q[-1]
    query_sequences, rows = _locate(call.cu_seqlens_q, rows)
    key_sequences, columns = _locate(call.cu_seqlens_k, columns)
    if call.lower_right:
        rows = rows + F.pad((call.cu_seqlens_k - call.cu_seqlens_q).diff(), (0, 1))[query_sequences]
    return _Places(rows, columns, query_sequences, key_sequences, is_used)


def visible_keys(call: Attention) -> Tensor | None:
    """Which keys the band and the packing leave to each query."""
    has_band = call.left < UNBOUNDED or call.right < UNBOUNDED
    if not has_band and call.cu_seqlens_q is None:
        return None
    at, visible = _places(call), None
    if at.query_sequences is not None and at.is_used is not None:
        visible = (at.query_sequences[:, None] == at.key_sequences) & at.is_used[:, None]
    if has_band:
        ahead = at.keys - at.queries[:, None]
        band = (ahead >= -call.left) & (ahead <= call.right)
        visible = band if visible is None else visible & band
    return visible


def _scores(call: Attention, products: Tensor) -> Tensor:
    scores = products * call.scale
    if call.softcap:
        scores = call.softcap * (scores / call.softcap).tanh()
    if call.alibi_slopes is not None:
        at, slopes = _places(call), call.alibi_slopes[:, :, None]
        if at.query_sequences is not None:  # the unused tokens are one more sequence
            slopes = F.pad(call.alibi_slopes, (0, 0, 0, 1))[at.query_sequences].t()[None]
        scores = scores - slopes[..., None] * (at.keys - at.queries[:, None]).abs()
    scores = _masked(_masked(scores, call.mask), visible_keys(call))
    if call.key_padding is not None:
        scores = _masked(scores, ~call.key_padding[:, None, None, :])
    return scores


def attention(call: Attention) -> tuple[Tensor, Tensor]:
    """The output and the weights."""
    query, key, value = _widened(call.query), _widened(call.key), _widened(call.value)
    batch, heads, queries, _ = query.shape
    if call.key_padding is not None:
        padded = call.key_padding[:, None, :, None]
        key, value = key.masked_fill(padded, 0.0), value.masked_fill(padded, 0.0)
    if key.shape[1] != heads:
        key, value = (t.repeat_interleave(heads // t.shape[1], 1) for t in (key, value))
    scores = _scores(call, query @ key.mT)
    if call.sinks is None:
        weights = _softmax_or_zeros(scores)
    else:
        sinks = call.sinks[:, None, None].expand(batch, heads, queries, 1)
        weights = _softmax_or_zeros(torch.cat([scores, sinks], -1))[..., :-1]
    if call.seed is not None:
        rows = torch.arange(batch * queries * heads, device=query.device)
        rows = rows.view(batch, queries, heads, 1).transpose(1, 2)
        weights = _dropout_at(weights, call.seed, call.dropout_p, rows, _places(call).keys)
    else:
        weights = dropout(weights, None, call.dropout_p)
    return (weights @ value).to(call.query.dtype), weights.to(call.query.dtype)


def append_and_gather(call: Decode) -> Attention:
    """Writes the new tokens, and gives the dense call that remains."""
    query, new_key, new_value = (
        t if t is None or t.dim() == 4 else t[:, :, None]
        for t in (call.query, call.key, call.value)
    )
    assert query is not None
    batch, _, tokens, _ = query.shape
    cache_rows, _, page, _ = call.key_cache.shape
    capacity, sequences = decode_capacity(call), torch.arange(batch, device=query.device)[:, None]
    lengths = call.lengths[:, None] + (0 if new_key is None else tokens)
    require(((call.lengths >= 0) & (lengths[:, 0] <= capacity)).all(), "lengths must fit the cache")
    used = int(lengths.max()) if batch and lengths.is_cpu and is_eager(lengths) else capacity
    positions = torch.arange(used, device=query.device)
    own = lengths - tokens + torch.arange(tokens, device=query.device)
    behind = own[:, :, None] - positions
    unused = (positions >= lengths) | (behind[:, :1] > call.left).all(1)
    if call.starts is not None:
        unused = unused | (positions < call.starts[:, None])

    def places(at: Tensor, is_unused: Tensor | None = None) -> tuple[Tensor, Tensor]:
        rows = sequences
        if call.cache_index is not None:
            rows = call.cache_index[sequences, at // page if call.is_paged else at]
        rows = rows if is_unused is None else rows * ~is_unused
        require(
            ((rows >= 0) & (rows < cache_rows)).all(), "cache_index must name rows of the cache"
        )
        return rows, at % page if call.is_paged else at

    rows, slots = places(positions, unused)
    if new_key is not None and new_value is not None:
        new_rows, new_slots = places(own)
        call.key_cache[new_rows, :, new_slots] = new_key.transpose(1, 2)
        call.value_cache[new_rows, :, new_slots] = new_value.transpose(1, 2)
    caches = call.key_cache, call.value_cache
    is_saved = torch.is_grad_enabled() and any(t.requires_grad for t in (query, *caches))
    if call.cache_index is None and not is_saved:  # the next step would overwrite a saved view
        key, value = (cache[:batch, :, :used] for cache in caches)
    else:
        key, value = (cache[rows, :, slots].transpose(1, 2) for cache in caches)
    mask = None
    if call.bias is not None:
        mask = call.bias[:, behind.clamp(0, call.bias.shape[1] - 1)].transpose(0, 1)
    if call.alibi_slopes is not None:
        alibi = -call.alibi_slopes[:, :, None, None] * behind[:, None].abs()
        mask = alibi if mask is None else mask + alibi
    if tokens > 1:
        band = ((behind <= call.left) & (behind >= -call.right))[:, None]
        mask = band if mask is None else _masked(mask, band)
    options: Any = {"sinks": call.sinks, "scale": call.scale, "softcap": call.softcap}
    return Attention(query, key, value, mask, unused, **options)


def shield_ignored(logits: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """`logits`, with no gradient for an ignored row. Torch's is NaN if the row holds a NaN."""
    if not (logits.requires_grad and torch.is_grad_enabled()) or target.shape != logits.shape[:1]:
        return logits
    ignored = (target == ignore_index)[:, None]
    if not is_eager(logits):
        return logits.masked_fill(ignored, 0.0)
    if logits.is_cpu and not ignored.any():
        return logits
    logits = logits.view_as(logits)  # its gradient is ours alone, so it needs no copy
    logits.register_hook(lambda grad: None if grad is None else grad.masked_fill_(ignored, 0.0))
    return logits


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    label_smoothing: float,
    ignore_index: int,
) -> Tensor:
    """The loss of each row, in float32 at least."""
    # Smoothing sums over the classes, past the range of float16.
    if class_weight is not None or (label_smoothing and logits.dtype == torch.float16):
        logits = _widened(logits)
    losses = F.cross_entropy(
        shield_ignored(logits, target, ignore_index),
        target,
        None if class_weight is None else class_weight.to(logits.dtype),
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    return _widened(losses)
