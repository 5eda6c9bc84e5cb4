"""The autograd node of a residual block. It launches the kernels itself, on matrices of rows.

Under autocast the node casts its own operands, all in one launch, and writes each gradient in its
parameter's dtype. So no cast has a node or a backward launch of its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import load, thread
from ..backends.interface import ATTENTION_STATS, Attention
from ..backends.products import add_product, product, wide_product
from ..backends.torch_internals import copy_each, direct_apply
from .attention import band_of
from .branches import AttentionBranch, Norm, add_and_norm
from .layer_norm import layer_norm_backward
from .registration import backward_needs_torch, is_traced, torch_gradients
from .routing import use_backend
from .seed import replaying

Gradients = list[Tensor | None]

_INPUT = 5  # among the node's tensors, it follows the residual and the parameters of two norms


class Dtypes(NamedTuple):
    product: torch.dtype
    casts: bool  # whether an operand has another
    sum: torch.dtype
    norm: torch.dtype
    given: tuple[Any, ...]  # of the residual, the input and the memory


class Options(NamedTuple):
    backend: str
    dtypes: Dtypes
    branch: Any
    inner_seed: Tensor | None  # of the branch's own dropout
    dropout_p: float
    seed: Tensor | None
    norm: Norm | None
    return_sum: bool
    shares_input: bool  # whether the residual is the input
    pre_norm: Norm | None


def block_forward(
    ctx: Any,
    options: Options,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    pre_norm_weight: Tensor | None,
    pre_norm_bias: Tensor | None,
    *given: Any,
) -> tuple[Any, ...]:
    """`given` is the input, the memory, the weights and the biases. Without `ctx`, nothing is kept.

    Returns the output, the sum, and the copies that were made of the input and the memory. A second
    derivative reaches those two through their copies, so that the originals need not be kept.
    """
    backend, dtypes, branch, _, dropout_p, seed, norm, return_sum, shares_input, pre_norm = options
    count, training = len(branch.weights), ctx is not None
    operands: Sequence[Any] = given
    pre_stats = None
    if pre_norm is not None:
        residual = given[0].contiguous()
        normed, pre_stats = _normalize(backend, pre_norm, residual, dtypes.product, training)
        operands = (normed, *given[1:])
    if dtypes.casts:
        operands = _cast(operands, dtypes.product)
    input, memory = operands[:2]
    weights, biases = operands[2 : 2 + count], operands[2 + count :]
    rows = input.reshape(-1, input.size(-1))
    if type(branch) is AttentionBranch:
        hidden, kept = _attention_forward(options, input, rows, memory, weights, biases, training)
    else:
        hidden, kept = _feed_forward(options, rows, weights[0], biases[0], training)
    out = hidden.new_empty((*input.shape[:-1], weights[-1].size(0)))
    matrix = out.view(-1, out.size(-1))
    product(backend, hidden, weights[-1].t(), biases[-1], matrix)
    total = stats = None
    if norm is not None and residual is not None:
        if training or return_sum:
            total = torch.empty_like(out, dtype=dtypes.sum)
        addition = (total, residual.contiguous(), seed, dropout_p)
        out, stats = _normalize(backend, norm, out, dtypes.norm, training, *addition)
    else:
        if seed is not None:
            load(backend).activation_forward(matrix, matrix, None, seed, dropout_p, "identity")
        if residual is not None:
            out = out.add_(residual) if dtypes.sum is dtypes.product else residual + out
    if not training:
        return out, total if return_sum else None
    if input is given[0] and not given[2].requires_grad:
        input = input.clone()  # torch keeps no input for a frozen weight, so callers may reuse it
    if memory is not None:
        options = options._replace(branch=branch._replace(memory=None))
    ctx.options, ctx.out_dtype, ctx.pin = options, out.dtype, thread.pin
    ctx.set_materialize_grads(False)
    if pre_norm is not None:
        residual = given[0]
    elif shares_input or norm is None:
        residual = None  # any other is kept for second derivatives; the block before has it anyway
    ctx.save_for_backward(
        input,
        memory,
        residual,
        norm_weight,
        pre_norm_weight,
        total,
        stats,
        pre_stats,
        hidden,
        *weights,
        *kept,
    )
    is_copy = input is not given[0] and pre_norm is None
    copies = input if is_copy else None, None if memory is given[1] else memory
    return out, total if return_sum else None, *copies


def _normalize(
    backend: str,
    norm: Norm,
    input: Tensor,
    dtype: torch.dtype,
    training: bool,
    total: Tensor | None = None,
    residual: Tensor | None = None,
    seed: Tensor | None = None,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """The result and each row's statistics."""
    out, stats = torch.empty_like(input, dtype=dtype), None
    if training:
        stats = out.new_empty((out.numel() // out.size(-1), 2), dtype=torch.float32)
    weight = None if norm.weight is None else norm.weight.contiguous()
    bias = None if norm.bias is None else norm.bias.contiguous()
    load(backend).layer_norm_forward(
        out, total, stats, input, residual, weight, bias, seed, dropout_p, norm.eps, norm.rms
    )
    return out, stats


def _cast(tensors: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    cast, sources, copies = list(tensors), [], []
    for index, tensor in enumerate(tensors):
        if tensor is not None and tensor.dtype is not dtype:
            cast[index] = torch.empty_like(tensor, dtype=dtype)
            sources.append(tensor)
            copies.append(cast[index])
    if copies:
        copy_each(copies, sources)
    return cast


def _feed_forward(
    options: Options, rows: Tensor, weight: Tensor, bias: Tensor | None, training: bool
) -> tuple[Tensor, tuple[Any, ...]]:
    backend, _, branch, seed = options[:4]
    activation = branch.activation or "identity"
    projected = product(backend, rows, weight.t())
    # GELU's derivative needs the product; ReLU's can be read off the output.
    keeps_product = training and activation not in ("identity", "relu")
    hidden = torch.empty_like(projected) if keeps_product else projected
    bias = None if bias is None else bias.contiguous()
    load(backend).activation_forward(hidden, projected, bias, seed, branch.dropout_p, activation)
    return hidden, (projected, bias) if keeps_product else (None, None)


def _attention_forward(
    options: Options,
    input: Tensor,
    rows: Tensor,
    memory: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    training: bool,
) -> tuple[Tensor, tuple[Any, ...]]:
    backend, _, branch = options[:3]
    source = rows if memory is None else memory.reshape(-1, memory.size(-1))
    inner = weights[-1].size(1)
    weights, biases = weights[:-1], biases[:-1]
    if memory is not None and len(weights) == 1:
        weights, biases = _split(weights[0], inner), _split(biases[0], inner)
    projected = [product(backend, rows, weights[0].t(), biases[0])]
    for weight, bias in zip(weights[1:], biases[1:], strict=True):
        projected.append(product(backend, source, weight.t(), bias))
    hidden = projected[0].new_empty((rows.size(0), inner))
    out, query, key, value = _as_heads(branch, input, hidden, projected)
    stats = None
    if training:
        batch, heads, queries, _ = query.shape
        stats = hidden.new_empty((batch, heads, ATTENTION_STATS, queries), dtype=torch.float32)
    load(backend).attention_forward(out, stats, None, _call(options, query, key, value))
    return hidden, (stats, branch.visibility.mask, *projected)


def _split(joint: Any, queries: int) -> Sequence[Any]:
    """The rows of a joint weight or bias that make the queries, and those that make the rest."""
    if joint is None:
        return None, None
    return joint.split_with_sizes((queries, joint.size(0) - queries))


def _as_heads(
    branch: AttentionBranch, input: Tensor, hidden: Tensor, projected: Sequence[Tensor]
) -> list[Tensor]:
    """The output, query, key and value as (batch, heads, length, dim), each by one view.

    `projected` holds the last three side by side, in one, two or three matrices.
    """
    visibility, dim = branch.visibility, hidden.size(1) // branch.heads
    is_batch_major = visibility.batch_first or visibility.queries is not None
    batch = 1 if visibility.queries is not None else input.size(0 if is_batch_major else 1)
    views, matrices, column = [], [hidden, *projected], 0
    for heads in (branch.heads, branch.heads, branch.kv_heads, branch.kv_heads):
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


def _call(options: Options, query: Tensor, key: Tensor, value: Tensor) -> Attention:
    branch = options.branch
    mask, padding, is_causal, queries, keys, _ = branch.visibility
    left, right = band_of(branch.window, is_causal)
    is_packed = queries is not None
    return Attention(
        query,
        key,
        value,
        mask=mask,
        key_padding=None if padding is None else padding.contiguous(),
        cu_seqlens_q=queries.offsets if is_packed else None,
        cu_seqlens_k=keys.offsets if is_packed else None,
        seed=options.inner_seed,
        max_queries=min(queries.padding.size(1), query.size(2)) if is_packed else 0,
        max_keys=min(keys.padding.size(1), key.size(2)) if is_packed else 0,
        scale=query.size(3) ** -0.5 if branch.scale is None else float(branch.scale),
        left=left,
        right=right,
        lower_right=is_packed,
        dropout_p=float(branch.dropout_p),
    )


def _block_backward(
    ctx: Any, grad_out: Any, grad_total: Tensor | None, *grad_copies: Tensor | None
) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if grad_out is None:
        shape = (*saved[0].shape[:-1], ctx.options.branch.weights[-1].size(0))
        grad_out = saved[0].new_zeros(shape, dtype=ctx.out_dtype)
    if is_traced() or backward_needs_torch(grad_out, grad_total):
        grads = _gradients_op_by_op(ctx, saved, grad_out, grad_total)
    else:
        outer, thread.pin = thread.pin, ctx.pin  # the pin also chooses the matrix product
        try:
            grads = _gradients(ctx, saved, grad_out.contiguous(), grad_total)
        finally:
            thread.pin = outer
    for index, grad in enumerate(grad_copies, _INPUT):
        if grad is not None:
            found = grads[index]
            grads[index] = grad if found is None else found + grad
    return None, *grads


def _gradients(
    ctx: Any, saved: Sequence[Any], grad_out: Tensor, grad_total: Tensor | None
) -> Gradients:
    options = ctx.options
    backend, dtypes, branch, _, dropout_p, seed, norm, _, shares_input, pre_norm = options
    input, memory, residual, norm_weight, pre_norm_weight, total, stats, pre_stats = saved[:8]
    hidden, *rest = saved[8:]
    weights, kept = rest[: len(branch.weights)], rest[len(branch.weights) :]
    dtype, residual_dtype = dtypes.product, dtypes.given[0]
    wants_residual, *wants_norms = ctx.needs_input_grad[1 : 1 + _INPUT]
    wants_input, wants_memory, *wants = ctx.needs_input_grad[1 + _INPUT :]
    grad_norm: Sequence[Tensor | None] = (None, None)
    if norm is not None:
        is_one_gradient = seed is None and residual_dtype is dtype
        grad_branch, grad_residual, *grad_norm = layer_norm_backward(
            *(backend, grad_out, grad_total, total, stats, norm_weight, seed, dropout_p, norm.rms),
            dtype,
            residual_dtype if wants_residual and not is_one_gradient else None,
            *_wanted_dtypes(norm, wants_norms[:2]),
        )
        grad_residual = grad_branch if is_one_gradient else grad_residual
        grad_branch = grad_branch.view(hidden.size(0), -1)
    else:
        grad_residual, upstream = grad_out, grad_out.view(hidden.size(0), -1)
        grad_branch = (
            upstream.to(dtype) if seed is None else torch.empty_like(upstream, dtype=dtype)
        )
        if seed is not None:
            load(backend).activation_forward(
                grad_branch, upstream, None, seed, dropout_p, "identity"
            )

    # Each parameter's gradient is allocated whole, and then filled, be it by two products.
    grads: list[Any] = []
    for parameter, is_wanted in zip((*branch.weights, *branch.biases), wants, strict=True):
        grads.append(parameter.new_empty(parameter.shape) if is_wanted else None)
    grad_weights, grad_biases = grads[: len(weights)], grads[len(weights) :]
    _fill(backend, grad_weights.pop(), grad_biases.pop(), grad_branch, hidden)
    grad_hidden = product(backend, grad_branch, weights.pop())
    if type(branch) is AttentionBranch:
        upstreams = _attention_backward(options, input, grad_hidden, hidden, *kept)
        if len(upstreams) > len(weights):
            joints = (weights[0], grad_weights[0], grad_biases[0])
            weights, grad_weights, grad_biases = (list(_split(t, hidden.size(1))) for t in joints)
    else:
        activation = branch.activation or "identity"
        upstreams = [torch.empty_like(grad_hidden)]
        load(backend).activation_backward(
            *(upstreams[0], grad_biases[0], grad_hidden),
            hidden if activation == "relu" else kept[0],
            *(kept[1], options.inner_seed, branch.dropout_p, activation),
        )
        grad_biases[0] = None

    # The input's gradient is added to the residual's, where those are one and the buffer is ours.
    sums: list[Any] = [None, None]
    if shares_input and norm is not None and pre_norm is None and wants_input:
        sums[0], wants_residual = grad_residual, False
    sources, wanted = (input, memory), (wants_input or any(wants_norms[2:]), wants_memory)
    sum_dtypes = (dtypes.given[1] if pre_norm is None else dtype, dtypes.given[2])
    for index, upstream in enumerate(upstreams):
        which = int(index > 0 and memory is not None)
        source, total = sources[which], sums[which]
        rows = source.reshape(-1, source.size(-1))
        _fill(backend, grad_weights[index], grad_biases[index], upstream, rows)
        if total is not None:
            add_product(backend, total.view(rows.shape), upstream, weights[index])
        elif wanted[which]:
            total = sums[which] = rows.new_empty(source.shape, dtype=sum_dtypes[which])
            wide_product(backend, total.view(rows.shape), upstream, weights[index])
    grad_residual = grad_residual if wants_residual else None
    grad_pre_norm: Sequence[Tensor | None] = (None, None)
    if pre_norm is not None and sums[0] is not None:
        sums[0], _, *grad_pre_norm = layer_norm_backward(
            *(backend, sums[0], grad_residual, residual, pre_stats, pre_norm_weight),
            *(None, 0.0, pre_norm.rms, residual.dtype, None),
            *_wanted_dtypes(pre_norm, wants_norms[2:]),
        )
        grad_residual = None
    return [grad_residual, *grad_norm, *grad_pre_norm, *sums, *grads]


def _wanted_dtypes(norm: Any, wants: Sequence[bool]) -> tuple[Any, Any]:
    return norm.weight.dtype if wants[0] else None, norm.bias.dtype if wants[1] else None


def _fill(
    backend: str,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    upstream: Tensor,
    rows: Tensor,
) -> None:
    """The gradients of the parameters that projected `rows`."""
    if grad_weight is not None:
        wide_product(backend, grad_weight, upstream.t(), rows)
    if grad_bias is not None:
        torch.sum(upstream, 0, dtype=grad_bias.dtype, out=grad_bias)


def _attention_backward(
    options: Options,
    input: Tensor,
    grad_hidden: Tensor,
    hidden: Tensor,
    stats: Tensor,
    _mask: Tensor | None,  # saved so that autograd refuses one that was changed
    *projected: Tensor,
) -> list[Tensor]:
    """The kernel writes the gradients of query, key and value side by side, as those lie."""
    grads = list(map(torch.empty_like, projected))
    out, query, key, value = _as_heads(options.branch, input, hidden, projected)
    grad_out, *grad_heads = _as_heads(options.branch, input, grad_hidden, grads)
    call = _call(options, query, key, value)
    load(options.backend).attention_backward(
        *grad_heads, None, None, grad_out, None, out, stats, None, call
    )
    return grads


def _gradients_op_by_op(
    ctx: Any, saved: Sequence[Any], grad_out: Tensor, grad_total: Tensor | None
) -> Gradients:
    """Differentiable gradients, by running the block again with the same dropout."""
    _, dtypes, branch, inner_seed, dropout_p, seed, norm, return_sum, shares_input, pre_norm = (
        ctx.options
    )
    residual_dtype, input_dtype, memory_dtype = dtypes.given
    input, memory, residual = saved[:3]
    if pre_norm is not None:
        input, residual = residual, None
    with torch.enable_grad():
        input, memory = input.to(input_dtype), None if memory is None else memory.to(memory_dtype)
    count = len(branch.weights)
    casting = (input.device.type, dtypes.product, dtypes.casts)

    def block(**tensors: Any) -> Any:
        residual, gain, shift, pre_gain, pre_shift, input, memory, *rest = tensors.values()
        again = branch._replace(weights=rest[:count], biases=rest[count:])
        again = again if memory is None else again._replace(memory=memory)
        after = None if norm is None else norm._replace(weight=gain, bias=shift)
        residual = input if shares_input and norm is not None else residual
        # The default route might choose torch's fused attention, which has its own dropout.
        with replaying(inner_seed, seed), use_backend("torch"), torch.autocast(*casting):
            if pre_norm is not None:
                input = pre_norm._replace(weight=pre_gain, bias=pre_shift)(input)
            return add_and_norm(again(input), residual, dropout_p, after, return_sum)

    parameters = (*(norm or (None, None))[:2], *(pre_norm or (None, None))[:2])
    inputs = (residual, *parameters, input, memory, *branch.weights, *branch.biases)
    grads: Gradients = [None] * len(inputs)
    if any(t is not None and t.requires_grad for t in inputs):
        named = {str(index): tensor for index, tensor in enumerate(inputs)}
        grads = list(map(torch_gradients(block, (grad_out, grad_total), **named).get, named))
    if norm is None and residual_dtype is not None:
        grads[0] = grad_out
    return grads


class ResidualBlock(torch.autograd.Function):
    forward = staticmethod(block_forward)
    backward = staticmethod(_block_backward)


apply_block = direct_apply(ResidualBlock)  # calls under torch.func never come here
