"""The backward pass of a block's node: on the kernels, or op by op if it is differentiated."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import load, thread
from ..backends.products import add_product, product, wide_product
from . import heap_anchor
from .block_attention import attention_backward
from .block_feed_forward import activation_backward, gate_backward
from .block_low_rank import LowRankBackward
from .block_norm import inner_norm_backward, normalize, wanted_dtypes
from .block_options import INPUT, Name, Options, further_tensors, with_further_tensors
from .branches import AttentionBranch, add_and_norm
from .layer_norm import layer_norm_backward
from .registration import backward_needs_torch, is_traced, torch_gradients
from .routing import use_backend
from .seed import replaying

Gradients = list[Tensor | None]


class Kept(NamedTuple):
    """The first of the saved tensors. After them come the weights, each adapter's two matrices,
    the adapters' narrow products, and what the attention or the activation keeps."""

    input: Any  # as it was before any norm
    memory: Any
    residual: Any
    norm_weight: Any
    pre_norm_weight: Any
    total: Any
    stats: Any
    pre_stats: Any
    raw: Any  # what the branch's output norm took
    raw_stats: Any
    hidden: Any  # what the last projection took, if that learns and there is no gate


_KEPT = len(Kept._fields)


def split_joint(joint: Any, queries: int) -> Sequence[Any]:
    """The rows of a joint weight or bias that make the queries, and those that make the rest."""
    if joint is None:
        return None, None
    return joint.split_with_sizes((queries, joint.size(0) - queries))


def block_backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    grad_out, *grad_others = upstream[:4]  # the others are the sum, the key and the value
    if grad_out is None:
        shape = (*saved[0].shape[:-1], ctx.options.branch.weights[-1].size(0))
        grad_out = saved[0].new_zeros(shape, dtype=ctx.out_dtype)
    if is_traced() or backward_needs_torch(grad_out, *grad_others):
        grads = _gradients_op_by_op(ctx, saved, grad_out, *grad_others)
    else:
        outer, thread.pin = thread.pin, ctx.pin  # the pin also chooses the matrix product
        try:
            grads = _gradients(ctx, saved, grad_out.contiguous(), *grad_others)
        finally:
            thread.pin = outer
    for index, grad in enumerate(upstream[4:], INPUT):  # of the copies
        if grad is not None:
            found = grads[index]
            grads[index] = grad if found is None else found + grad
    return None, *grads


def _gradients(
    ctx: Any, saved: Sequence[Any], grad_out: Tensor, grad_total: Tensor | None, *grad_heads: Any
) -> Gradients:
    options, kept = ctx.options, Kept(*saved[:_KEPT])
    backend, dtypes, branch, _, _, _, norm, _, shares_input, pre_norm, _ = options
    count, adapters, input = len(branch.weights), len(branch.adapters), kept.input
    weights, rest = list(saved[_KEPT : _KEPT + count]), saved[_KEPT + count :]
    factors, lows, rest = rest[: 2 * adapters], rest[2 * adapters :], rest[3 * adapters :]
    wants_residual, *wants_norms = ctx.needs_input_grad[1 : 1 + INPUT]
    wants_input, wants_memory, *wants = ctx.needs_input_grad[1 + INPUT :]
    further: dict[Name, Any] = dict.fromkeys(further_tensors(branch) if wants[2 * count :] else ())
    wanted = set(compress(further, wants[2 * count :]))

    def low_rank(index: int, upstream: Tensor) -> LowRankBackward | None:
        if not adapters or lows[index] is None:
            return None
        down, up = factors[2 * index : 2 * index + 2]
        return LowRankBackward(options, index, upstream, down, up, lows[index])

    grad_branch, grad_residual, *grad_norm = _ending_backward(
        options, kept, grad_out, grad_total, wants_residual, wants_norms[:2]
    )
    if branch.output_norm is not None:
        grad_branch = inner_norm_backward(
            backend, branch, "output_norm", grad_branch, kept.raw, kept.raw_stats, wanted, further
        )

    # Each parameter's gradient is allocated whole, and then filled, be it by two products.
    grads: list[Any] = []
    for parameter, is_wanted in zip((*branch.weights, *branch.biases), wants, strict=False):
        if not is_wanted:
            grads.append(None)
        elif kept.memory is None:
            grads.append(torch.empty_like(parameter))  # transposed, if the weight is
        else:
            grads.append(parameter.new_empty(parameter.shape))
    grad_weights, grad_biases = grads[:count], grads[count:]
    if backend == "cpp":
        heap_anchor.offer(branch.weights, grad_weights)
    grad_hidden, hidden = product(backend, grad_branch, weights.pop()), kept.hidden
    if adapter := low_rank(count - 1, grad_branch):
        adapter.add_to_input(grad_hidden)
    upstreams: Sequence[Tensor]
    if type(branch) is AttentionBranch:
        upstreams = attention_backward(
            options, input.shape, grad_hidden, grad_heads, rest, wanted, further
        )
    elif ctx.is_gated:
        wants_hidden = wants[count - 1] or adapter is not None
        upstreams, hidden = gate_backward(options, grad_hidden, rest, wants_hidden), grad_hidden
    else:
        upstreams = [activation_backward(options, grad_hidden, grad_biases[0], rest)]
        grad_biases[0] = None
    _fill(backend, grad_weights.pop(), grad_biases.pop(), grad_branch, hidden)
    if adapter:
        adapter.fill(hidden, wanted, further)
    if len(upstreams) > len(weights):
        joints, inner = (weights[0], grad_weights[0], grad_biases[0]), grad_hidden.size(1)
        weights, grad_weights, grad_biases = (list(split_joint(t, inner)) for t in joints)

    sources = [input, kept.memory]
    if pre_norm is not None and (adapters or any(wants[: count - 1])):
        sources[0] = normalize(backend, pre_norm, input.contiguous(), dtypes.product, False)[0]
    # The input's gradient is added to the residual's, where those are one and the buffer is ours.
    sums: list[Any] = [None, None]
    if shares_input and norm is not None and pre_norm is None and wants_input:
        sums[0], wants_residual = grad_residual, False
    wants_sources = (wants_input or any(wants_norms[2:]), wants_memory)
    sum_dtypes = (dtypes.given[1] if pre_norm is None else dtypes.product, dtypes.given[2])
    for index, upstream in enumerate(upstreams):
        which = int(index > 0 and kept.memory is not None)
        source, total = sources[which], sums[which]
        rows = source.reshape(-1, source.size(-1))
        _fill(backend, grad_weights[index], grad_biases[index], upstream, rows)
        if total is not None:
            add_product(backend, total.view(rows.shape), upstream, weights[index])
        elif wants_sources[which]:
            total = sums[which] = rows.new_empty(source.shape, dtype=sum_dtypes[which])
            wide_product(backend, total.view(rows.shape), upstream, weights[index])
        if adapters and (adapter := low_rank(index, upstream)):
            adapter.fill(rows, wanted, further)
            if total is not None:
                adapter.add_to_input(total.view(rows.shape))
    grad_residual = grad_residual if wants_residual else None
    grad_pre_norm: Sequence[Tensor | None] = (None, None)
    if pre_norm is not None and sums[0] is not None:
        sums[0], _, *grad_pre_norm = layer_norm_backward(
            *(backend, sums[0], grad_residual, input, kept.pre_stats, kept.pre_norm_weight),
            *(None, 0.0, pre_norm.rms, input.dtype, None),
            *wanted_dtypes(pre_norm, wants_norms[2:]),
        )
        grad_residual = None
    return [grad_residual, *grad_norm, *grad_pre_norm, *sums, *grads, *further.values()]


def _ending_backward(
    options: Options,
    kept: Kept,
    grad_out: Tensor,
    grad_total: Tensor | None,
    wants_residual: bool,
    wants_norm: Sequence[bool],
) -> tuple[Any, ...]:
    """The gradients of the branch's rows, of the residual, and of the last norm's parameters."""
    backend, dtypes, _, _, dropout_p, seed, norm = options[:7]
    dtype, residual_dtype, width = dtypes.product, dtypes.given[0], grad_out.size(-1)
    if norm is None:
        upstream = grad_out.view(-1, width)
        if seed is None:
            return upstream.to(dtype), grad_out, None, None
        grad_branch = torch.empty_like(upstream, dtype=dtype)
        load(backend).activation_forward(grad_branch, upstream, None, seed, dropout_p, "identity")
        return grad_branch, grad_out, None, None
    is_one_gradient = seed is None and residual_dtype is dtype
    grad_branch, grad_residual, *grad_norm = layer_norm_backward(
        *(backend, grad_out, grad_total, kept.total, kept.stats, kept.norm_weight),
        *(seed, dropout_p, norm.rms, dtype),
        residual_dtype if wants_residual and not is_one_gradient else None,
        *wanted_dtypes(norm, wants_norm),
    )
    grad_residual = grad_branch if is_one_gradient else grad_residual
    return grad_branch.view(-1, width), grad_residual, *grad_norm


def _fill(
    backend: str,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    upstream: Tensor,
    rows: Tensor,
) -> None:
    """The gradients of the parameters that projected `rows`."""
    if grad_weight is not None and grad_weight.is_contiguous():
        wide_product(backend, grad_weight, upstream.t(), rows)
    elif grad_weight is not None:
        wide_product(backend, grad_weight.t(), rows.t(), upstream)
    if grad_bias is not None:
        torch.sum(upstream, 0, dtype=grad_bias.dtype, out=grad_bias)


def _gradients_op_by_op(
    ctx: Any, saved: Sequence[Any], grad_out: Tensor, *grad_others: Tensor | None
) -> Gradients:
    """Differentiable gradients, by running the block again with the same dropout."""
    options = ctx.options
    _, dtypes, branch, inner_seed, dropout_p, seed, norm, return_sum = options[:8]
    shares_input, pre_norm, adapter_seeds = options[8:]
    residual_dtype, input_dtype, memory_dtype = dtypes.given
    input, memory, residual = saved[:3]
    with torch.enable_grad():
        input, memory = input.to(input_dtype), None if memory is None else memory.to(memory_dtype)
    count, further = len(branch.weights), further_tensors(branch)
    casting = (input.device.type, dtypes.product, dtypes.casts)
    seeds = (*adapter_seeds[:-1], inner_seed, *adapter_seeds[-1:], seed)  # in the order of use

    def block(**tensors: Any) -> Any:
        residual, gain, shift, pre_gain, pre_shift, input, memory, *rest = tensors.values()
        again: Any = branch._replace(weights=rest[:count], biases=rest[count : 2 * count])
        again = with_further_tensors(again, dict(zip(further, rest[2 * count :], strict=True)))
        heads: list[Tensor] = []
        if type(again) is AttentionBranch:
            again = again._replace(memory=memory, store=lambda *pair: heads.extend(pair))
        after = None if norm is None else norm._replace(weight=gain, bias=shift)
        residual = input if shares_input and norm is not None else residual
        # The default route might choose torch's fused attention, which has its own dropout.
        with replaying(*seeds), use_backend("torch"), torch.autocast(*casting):
            if pre_norm is not None:
                input = pre_norm._replace(weight=pre_gain, bias=pre_shift)(input)
            outputs = add_and_norm(again(input), residual, dropout_p, after, return_sum)
        return *outputs, *(heads or (None, None))

    parameters = (*(norm or (None, None))[:2], *(pre_norm or (None, None))[:2])
    inputs = (residual, *parameters, input, memory, *branch.weights, *branch.biases)
    inputs += tuple(further.values())
    grads: Gradients = [None] * len(inputs)
    if any(t is not None and t.requires_grad for t in inputs):
        named = {str(index): tensor for index, tensor in enumerate(inputs)}
        grads = list(map(torch_gradients(block, (grad_out, *grad_others), **named).get, named))
    if norm is None and residual_dtype is not None:
        grads[0] = grad_out
    return grads
