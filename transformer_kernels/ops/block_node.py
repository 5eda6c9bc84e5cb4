"""The autograd node of a residual block. It launches the kernels itself, on matrices of rows.

Under autocast the node casts its own operands, all in one launch, and writes each gradient in its
parameter's dtype. So no cast has a node or a backward launch of its own.

What one pass over rows makes again is not kept: the results of a norm before the branch, of the
heads' norms, and of a gate.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import load, thread
from ..backends.torch_internals import copy_each, direct_apply
from .block_attention import attention_forward, key_and_value
from .block_backward import block_backward, split_joint
from .block_feed_forward import activation_forward, gate_forward
from .block_low_rank import add_low_rank
from .block_norm import normalize
from .block_options import Options
from .branches import AttentionBranch
from .int8_weight import Int8Weight, project_rows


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
    """`given` is the input, the memory, the weights, the biases and the `further_tensors`.

    Returns the output, the sum, the key and the value if the branch stores them, and the copies
    that were made of the input and the memory. A second derivative reaches those two through their
    copies, so that the originals need not be kept. Without `ctx`, nothing is kept.
    """
    backend, dtypes, branch, _, dropout_p, seed, norm, return_sum, _, pre_norm, _ = options
    count, training, shape = len(branch.weights), ctx is not None, given[0].shape
    operands: Sequence[Any] = given[: 2 + 2 * count]
    pre_stats = None
    if pre_norm is not None:
        residual = given[0].contiguous()
        normed, pre_stats = normalize(backend, pre_norm, residual, dtypes.product, training)
        operands = (normed, *operands[1:])
    for adapter in branch.adapters:
        operands = (*operands, *(adapter or (None, None))[:2])
    if dtypes.casts or branch.adapters:
        operands = _cast(operands, dtypes.product)
    input, memory = operands[:2]
    weights, biases = operands[2 : 2 + count], operands[2 + count : 2 + 2 * count]
    factors = operands[2 + 2 * count :]  # each adapter's two matrices
    lows: list[Tensor | None] = [None] * len(branch.adapters)

    is_attention, inner = type(branch) is AttentionBranch, weights[-1].size(1)
    is_gated = not is_attention and (count == 3 or weights[0].size(0) != inner)
    rows = input.reshape(-1, shape[-1])
    source = rows if memory is None else memory.reshape(-1, shape[-1])
    first_weights, first_biases = weights[:-1], biases[:-1] if is_attention or is_gated else [None]
    if memory is not None and count == 2:
        first_weights, first_biases = split_joint(weights[0], inner), split_joint(biases[0], inner)
    fuses_activation = type(weights[0]) is Int8Weight and not (
        is_attention or is_gated or factors or branch.dropout_p
    )
    projected = []
    for index, weight in enumerate(first_weights):
        matrix = source if index else rows
        if fuses_activation:
            activation = branch.activation or "identity"
            projected.append(project_rows(backend, matrix, weight, biases[0], None, activation))
            break
        projected.append(project_rows(backend, matrix, weight, first_biases[index]))
        if factors and factors[2 * index] is not None:
            down, up = factors[2 * index : 2 * index + 2]
            lows[index] = add_low_rank(options, index, down, up, matrix, projected[-1])
    heads: Sequence[Tensor | None] = (None, None)
    kept: Sequence[Any]
    if is_attention:
        hidden, kept, attended = attention_forward(options, shape, projected, training)
        if branch.store is not None:
            heads = key_and_value(branch, shape, attended)
    elif is_gated:
        hidden, kept = gate_forward(options, projected, training), projected
    elif fuses_activation:
        hidden, kept = projected[0], ()
    else:
        hidden, kept = activation_forward(options, projected[0], biases[0], training)
    out = hidden.new_empty((*shape[:-1], weights[-1].size(0)))
    matrix = out.view(-1, out.size(-1))
    project_rows(backend, hidden, weights[-1], biases[-1], matrix)
    if factors and factors[-1] is not None:
        lows[-1] = add_low_rank(options, count - 1, factors[-2], factors[-1], hidden, matrix)

    raw = raw_stats = total = stats = None
    if branch.output_norm is not None:
        raw = matrix
        out, raw_stats = normalize(backend, branch.output_norm, out, out.dtype, training)
        matrix = out.view(raw.shape)
    if norm is not None and residual is not None:
        if training or return_sum:
            total = torch.empty_like(out, dtype=dtypes.sum)
        addition = (total, residual.contiguous(), seed, dropout_p)
        out, stats = normalize(backend, norm, out, dtypes.norm, training, *addition)
    else:
        if seed is not None:
            load(backend).activation_forward(matrix, matrix, None, seed, dropout_p, "identity")
        if residual is not None:
            out = out.add_(residual) if dtypes.sum is dtypes.product else residual + out
    if not training:
        return out, total if return_sum else None, *heads

    if pre_norm is not None:
        input = given[0]
    elif input is given[0] and not given[2].requires_grad:
        input = input.clone()  # torch keeps no input for a frozen weight, so callers may reuse it
    if options.shares_input or norm is None:
        residual = None  # any other is kept for second derivatives; the block before has it anyway
    learns_output = given[1 + count].requires_grad or (lows and lows[-1] is not None)
    if is_attention and (memory is not None or heads[0] is not None):
        # The node must hold neither an input that it has copied, nor its own outputs.
        stand_in = None if memory is None else torch.empty(memory.shape, device="meta")
        options = options._replace(branch=branch._replace(memory=stand_in, store=None))
    ctx.options, ctx.out_dtype, ctx.pin, ctx.is_gated = options, out.dtype, thread.pin, is_gated
    ctx.set_materialize_grads(False)
    named = (  # as `block_backward.Kept`
        *(input, memory, residual, norm_weight, pre_norm_weight, total, stats, pre_stats),
        *(raw, raw_stats, hidden if learns_output and not is_gated else None),
    )
    ctx.save_for_backward(*named, *weights, *factors, *lows, *kept)
    copies = None if input is given[0] else input, None if memory is given[1] else memory
    return out, total if return_sum else None, *heads, *copies


def _cast(tensors: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    cast, sources, copies = list(tensors), [], []
    for index, tensor in enumerate(tensors):
        if tensor is not None and type(tensor) is not Int8Weight and tensor.dtype is not dtype:
            cast[index] = torch.empty_like(tensor, dtype=dtype)
            sources.append(tensor)
            copies.append(cast[index])
    if copies:
        copy_each(copies, sources)
    return cast


class ResidualBlock(torch.autograd.Function):
    forward = staticmethod(block_forward)
    backward = staticmethod(block_backward)


apply_block = direct_apply(ResidualBlock)  # calls under torch.func never come here
