"""The attention of a block's node, between its projections.

Query, key and value lie side by side in one, two or three matrices of rows, as do their gradients.
"""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import load
from ..backends.interface import ATTENTION_STATS, Attention
from .attention import band_of
from .block_norm import inner_norm_backward, normalize
from .block_options import Name, Options
from .branches import AttentionBranch

_HEAD_NORMS = ("query_norm", "key_norm")


def attention_forward(
    options: Options, shape: torch.Size, projected: list[Tensor], training: bool
) -> tuple[Tensor, tuple[Any, ...], list[Tensor]]:
    """The result, what the backward pass needs, and the matrices that were attended to.

    `shape` is the input's. Normed heads are made again in backward, and so are not kept.
    """
    backend, _, branch = options[:3]
    matrices, is_packed = projected, branch.visibility.queries is not None
    if branch.rotary is not None or branch.query_norm is not None or branch.key_norm is not None:
        matrices = _normed_and_turned(options, shape, projected, False)[0]
    inner = branch.weights[-1].size(1)
    if branch.cache is not None:
        query = matrices[0][:, :inner].view(*shape[:-1], branch.heads, -1)
        out = branch.attend(query, *key_and_value(branch, shape, matrices))
        return out.reshape(-1, inner), (), matrices
    is_spread = is_packed and branch.needs_positions()
    inputs = _spread(branch, matrices) if is_spread else matrices
    hidden = inputs[0].new_empty((inputs[0].size(0), inner))
    out, query, key, value = _as_heads(branch, shape, [hidden, *inputs], is_spread)
    stats = None
    if training:
        batch, heads, queries, _ = query.shape
        stats = hidden.new_empty((batch, heads, ATTENTION_STATS, queries), dtype=torch.float32)
    call = _call(branch, options.inner_seed, query, key, value, is_spread)
    load(backend).attention_forward(out, stats, None, call)
    if is_spread:
        (hidden,) = _gathered(branch, [hidden])
    # The mask is saved so that autograd refuses one that was changed.
    return hidden, (hidden, stats, branch.visibility.mask, *projected), matrices


def attention_backward(
    options: Options,
    shape: torch.Size,
    grad_hidden: Tensor,
    grad_key_and_value: Sequence[Tensor | None],
    kept: Sequence[Any],
    wanted: Container[Name],
    further_grads: dict[Name, Any],
) -> list[Tensor]:
    """The projections' gradients. Those of a learned mask and the norms go into `further_grads`."""
    backend, _, branch = options[:3]
    hidden, stats, mask, *projected = kept
    matrices = projected
    norm_stats: dict[int, Any] = {}
    if branch.query_norm is not None or branch.key_norm is not None:
        matrices, norm_stats = _normed_and_turned(options, shape, projected, True)
    is_spread = branch.visibility.queries is not None and branch.needs_positions()
    if is_spread:
        hidden, grad_hidden = _spread(branch, [hidden]) + _spread(branch, [grad_hidden])
        matrices = _spread(branch, matrices)
    grads, grad_mask = list(map(torch.empty_like, matrices)), None
    if ("visibility", "mask") in wanted:
        grad_mask = further_grads["visibility", "mask"] = stats.new_zeros(mask.shape)
    out, query, key, value = _as_heads(branch, shape, [hidden, *matrices], is_spread)
    grad_out, grad_query, grad_key, grad_value = _as_heads(
        branch, shape, [grad_hidden, *grads], is_spread
    )
    load(backend).attention_backward(
        *(grad_query, grad_key, grad_value, grad_mask, None, grad_out, None, out, stats, None),
        _call(branch, options.inner_seed, query, key, value, is_spread),
    )
    if is_spread:
        grads = _gathered(branch, grads)
    for index, grad in enumerate(grad_key_and_value):
        if grad is not None:
            key_and_value(branch, shape, grads)[index].add_(grad)
    if branch.rotary is not None:
        _turn(options, shape, grads, transposed=True)
    for index, statistics in norm_stats.items():
        rows = projected[index].view(statistics.size(0), -1)
        grads[index] = inner_norm_backward(
            *(backend, branch, _HEAD_NORMS[index], grads[index].view(rows.shape), rows),
            *(statistics, wanted, further_grads),
        ).view(grads[index].shape)
    return grads


def key_and_value(
    branch: AttentionBranch, shape: torch.Size, matrices: Sequence[Tensor]
) -> list[Tensor]:
    """Views, as (..., kv_heads, dim), where the leading dimensions are their source's."""
    dim = branch.weights[-1].size(1) // branch.heads
    width, last = branch.kv_heads * dim, matrices[-1]
    pair = matrices[1:] if len(matrices) == 3 else (last[:, -2 * width : -width], last[:, -width:])
    if branch.memory is not None:
        shape = branch.memory.shape
    return [matrix.view(*shape[:-1], branch.kv_heads, dim) for matrix in pair]


def _normed_and_turned(
    options: Options, shape: torch.Size, projected: Sequence[Tensor], wants_stats: bool
) -> tuple[list[Tensor], dict[int, Any]]:
    """The matrices to attend to, and the statistics of each that was normed.

    Without norms, query and key are turned in place.
    """
    backend, _, branch = options[:3]
    matrices, stats, dim = list(projected), {}, branch.weights[-1].size(1) // branch.heads
    norms = branch.query_norm, branch.key_norm
    if norms[0] is not None or norms[1] is not None:
        for index, (norm, matrix) in enumerate(zip(norms, projected, strict=False)):
            if norm is None:
                matrices[index] = matrix.clone()
                continue
            heads = matrix.view(-1, dim)
            heads, stats[index] = normalize(backend, norm, heads, heads.dtype, wants_stats)
            matrices[index] = heads.view(matrix.shape)
    if branch.rotary is not None:
        _turn(options, shape, matrices, transposed=False)
    return matrices, stats


def _turn(options: Options, shape: torch.Size, matrices: list[Tensor], transposed: bool) -> None:
    branch = options.branch
    query, key = _as_heads(branch, shape, matrices, False, (branch.heads, branch.kv_heads))
    cos, sin, interleaved = branch.rotary
    load(options.backend).rotary(query, key, query, key, cos, sin, interleaved, transposed)


def _spread(branch: Any, matrices: Sequence[Tensor]) -> list[Tensor]:
    """Packed rows at their places in the batch. The first matrix has a row for each query."""
    seen = branch.visibility
    packings = (seen.queries, seen.keys, seen.keys)
    return [p.unpack(matrix).flatten(0, 1) for p, matrix in zip(packings, matrices, strict=False)]


def _gathered(branch: Any, matrices: Sequence[Tensor]) -> list[Tensor]:
    """Undoes `_spread`."""
    seen = branch.visibility
    pairs = zip((seen.queries, seen.keys, seen.keys), matrices, strict=False)
    return [packing.pack(matrix.unflatten(0, packing.padding.shape)) for packing, matrix in pairs]


def _as_heads(
    branch: AttentionBranch,
    shape: torch.Size,
    matrices: Sequence[Tensor],
    is_spread: bool,
    counts: Sequence[int] = (),
) -> list[Tensor]:
    """Views as (batch, heads, length, dim): by default of the output, query, key and value."""
    packing, dim = branch.visibility.queries, branch.weights[-1].size(1) // branch.heads
    is_batch_major = branch.visibility.batch_first or packing is not None
    if packing is None:
        batch = shape[0 if is_batch_major else 1]
    else:
        batch = packing.batch if is_spread else 1
    views, column = [], 0
    for heads in counts or (branch.heads, branch.heads, branch.kv_heads, branch.kv_heads):
        matrix = matrices[0]
        rows, width = matrix.shape
        length = rows // batch
        strides = (length * width, dim, width, 1)
        if not is_batch_major:
            strides = (width, dim, batch * width, 1)
        start = matrix.storage_offset() + column
        views.append(matrix.as_strided((batch, heads, length, dim), strides, start))
        column += heads * dim
        if column == width:
            matrices, column = matrices[1:], 0
    return views


def inference_call(
    branch: AttentionBranch, shape: torch.Size, matrices: Sequence[Tensor]
) -> tuple[Tensor, Attention]:
    """The kernel's output and call, for the output's matrix and the projected ones."""
    out, query, key, value = _as_heads(branch, shape, matrices, False)
    return out, _call(branch, None, query, key, value, False)


def _call(
    branch: Any, seed: Tensor | None, query: Tensor, key: Tensor, value: Tensor, is_spread: bool
) -> Attention:
    mask, padding, is_causal, queries, keys, _ = branch.visibility
    left, right = band_of(branch.window, is_causal)
    is_packed = queries is not None and not is_spread
    if is_spread:
        padding = keys.padding
    return Attention(
        query,
        key,
        value,
        mask=mask,
        key_padding=None if padding is None else padding.contiguous(),
        cu_seqlens_q=queries.offsets if is_packed else None,
        cu_seqlens_k=keys.offsets if is_packed else None,
        seed=seed,
        max_queries=min(queries.padding.size(1), query.size(2)) if is_packed else 0,
        max_keys=min(keys.padding.size(1), key.size(2)) if is_packed else 0,
        scale=query.size(3) ** -0.5 if branch.scale is None else float(branch.scale),
        left=left,
        right=right,
        lower_right=is_packed,
        dropout_p=float(branch.dropout_p),
        softcap=float(branch.softcap or 0),
    )
