"""A residual block: a branch, dropout, an addition and a norm, as one autograd node.

The node serves eager calls on our kernels. Any other call, such as one that is traced, transformed
or wrong, runs op by op, where each op routes it or names the argument at fault.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends.interface import Attention
from ..backends.torch_internals import dispatch_mode_count, mode_obstacle
from . import autocast, routing
from .attention_operator import attention_route, head_size_obstacle
from .block_node import apply_block, block_forward
from .block_options import Dtypes, Options, further_tensors
from .branches import AttentionBranch, Branch, FeedForwardBranch, Norm, add_and_norm
from .int8_weight import Int8Weight, is_int8
from .linear import ACTIVATIONS
from .registration import tensor_count
from .seed import Seeds
from .signature import once_per_signature

_NO_NORM = (None, None)
# Multiplications in attention. Below this, the node saves more time than any kernel could.
_WORK_THAT_HIDES_THE_HOST = 2**32


def residual_block(
    branch: Branch | Callable[[Tensor], Tensor],
    input: Tensor,
    residual: Tensor | None = None,
    dropout_p: float = 0.0,
    norm: Norm | None = None,
    return_sum: bool = False,
    seeds: Seeds | None = None,
    pre_norm: Norm | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`norm(residual + dropout(branch(pre_norm(input))))`, less any None part, and the sum.

    The residual is usually the input. In a pre-norm chain, each block also takes the next one's
    norm and `return_sum`, which fuses that norm with the addition; the next block then gets the two
    results as its input and residual. The blocks of a stack share their `seeds`.
    """
    fused: Any = branch
    kind, route = type(branch), None
    if kind is AttentionBranch or kind is FeedForwardBranch:
        memory = fused.memory if kind is AttentionBranch else None
        norms = (*(norm or _NO_NORM)[:2], *(pre_norm or _NO_NORM)[:2])
        operands = (input, memory, *fused.weights, *fused.biases)
        has_further = kind is AttentionBranch or fused.adapters or fused.output_norm
        further = further_tensors(fused) if has_further else {}
        tensors = (*operands, residual, *norms, *further.values())
        has_int8 = Int8Weight in map(type, fused.weights)
        if has_int8:  # such a weight serves any dtype, so only its device is planned for
            scales = [weight.scales for weight in fused.weights if is_int8(weight)]
            tensors = (*[None if is_int8(tensor) else tensor for tensor in tensors], *scales)
        route, dtypes = _plan(tensors, len(operands), norm is not None and norm.rms)
        if has_int8 and route is not None and route.training:
            route = None  # the op's own node refuses a backward pass
    if route is None or not (
        fits(fused, input, residual, dropout_p, norm, pre_norm, route.training)
        and (not further or _further_tensors_fit(fused, input))
    ):
        out = branch(input if pre_norm is None else pre_norm(input))
        return add_and_norm(out, residual, dropout_p, norm, return_sum)
    inner_seed = seed = None
    if fused.dropout_p or dropout_p:
        inner_seed, seed = (seeds or Seeds(1)).take(input)
        inner_seed, seed = inner_seed if fused.dropout_p else None, seed if dropout_p else None
    adapter_seeds = _adapter_seeds(fused, seeds, input) if fused.adapters else ()
    after = (dropout_p, seed, norm, return_sum, residual is input, pre_norm, adapter_seeds)
    options = tuple.__new__(Options, (route.backend, dtypes, fused, inner_seed, *after))
    if route.training:
        results = apply_block(options, residual, *norms, *operands, *further.values())
    else:
        results = block_forward(None, options, residual, *norms, *operands)
    if kind is AttentionBranch and fused.store is not None:
        fused.store(*results[2:4])
    return results[:2]


def _adapter_seeds(branch: Branch, seeds: Seeds | None, like: Tensor) -> list[Tensor | None]:
    seeds = seeds or Seeds(len(branch.adapters))
    return [seeds.take(like)[0] if each and each.dropout_p else None for each in branch.adapters]


@once_per_signature
def _plan(*facts: Any) -> tuple[routing.Route | None, Any]:
    """The route if the node takes these tensors, and its `Dtypes`."""
    count, rms = facts[-2:]
    operands, residual = facts[:count], facts[count]
    input, refusal = operands[0], (None, None)
    if torch.compiler.is_compiling() or dispatch_mode_count():
        return refusal
    tensors = [tensor for tensor in facts[:-2] if tensor is not None]
    if not all(isinstance(tensor, Tensor) and tensor.device == input.device for tensor in tensors):
        return refusal
    if any(tensor.dtype not in routing.KERNEL_DTYPES for tensor in tensors):
        return refusal
    dtype = autocast.lowered_dtype(input)
    sum_dtype = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
    for operand in operands:
        if operand is not None and not (
            autocast.lowered_dtype(operand) == dtype and operand.dtype in (dtype, torch.float32)
        ):
            return refusal
    if mode_obstacle() or routing.tensor_obstacle(*tensors):
        return refusal
    route = routing.route("residual_block", *tensors, dtype=dtype)
    out_dtype = autocast.result_dtype("rms_norm" if rms else "layer_norm", input, sum_dtype)
    given = tuple(None if tensor is None else tensor.dtype for tensor in (residual, *operands[:2]))
    casts = any(operand is not None and operand.dtype != dtype for operand in operands)
    dtypes = Dtypes(dtype, casts, sum_dtype, out_dtype, given)
    return refusal if route.backend == "torch" else (route, dtypes)


def fits(
    branch: Any,
    input: Tensor,
    residual: Tensor | None,
    dropout_p: float,
    norm: Norm | None,
    pre_norm: Norm | None,
    training: bool,
) -> bool:
    """Whether the node knows these options, and the shapes are right and not empty."""
    if not (0 <= dropout_p <= 1 and 0 <= branch.dropout_p <= 1):
        return False
    shape, weights = input.shape, branch.weights
    if len(shape) < 2 or 0 in shape or weights[-1].dim() != 2:
        return False
    width, inner = weights[-1].shape
    norms = [(norm, width), (pre_norm, width), (branch.output_norm, width)]
    if type(branch) is FeedForwardBranch:
        sizes = [inner, inner, width] if len(weights) == 3 else [inner, width]
        if len(weights) == 2 and weights[0].shape[:1] == (2 * inner,):
            sizes[0] *= 2
        if branch.activation not in ACTIVATIONS:
            return False
    elif not attention_fits(branch, input, training):
        return False
    else:
        dim = inner // branch.heads
        shared = dim * branch.kv_heads
        norms += (branch.query_norm, dim), (branch.key_norm, dim)
        sizes = [inner + 2 * shared, width] if len(weights) == 2 else [inner, shared, shared, width]
    if len(weights) != len(sizes) or len(branch.biases) != len(sizes) or 0 in sizes:
        return False
    for index, size in enumerate(sizes):
        bias = branch.biases[index]
        if bias is not None and bias.shape != (size,):
            return False
        if index + 1 < len(sizes) and weights[index].shape != (size, shape[-1]):
            return False
    for given, size in norms:
        if given is not None:
            if not isinstance(given.eps, float):
                return False
            for parameter in given[:2]:
                if parameter is not None and parameter.shape != (size,):
                    return False
    if residual is None:
        return norm is None and pre_norm is None
    return residual.shape == (*shape[:-1], width) and (pre_norm is None or residual is input)


def _further_tensors_fit(branch: Any, input: Tensor) -> bool:
    """As `fits`, for the adapters, the heads' norms and the rotary tables."""
    weights, adapters = branch.weights, branch.adapters
    if adapters and len(adapters) != len(weights):
        return False
    for adapter, weight in zip(adapters, weights, strict=False):
        if adapter is not None:
            rank, (rows, columns) = len(adapter.down), weight.shape
            if (adapter.down.shape, adapter.up.shape) != ((rank, columns), (rows, rank)):
                return False
            if not (rank and 0 <= adapter.dropout_p <= 1):
                return False
    if type(branch) is FeedForwardBranch:
        return True
    dim = weights[-1].size(1) // branch.heads
    is_joint, is_cross = len(weights) == 2, branch.memory is not None
    if is_joint and (branch.query_norm or branch.key_norm):
        return False
    if branch.rotary is None:
        return not (adapters and is_joint and is_cross)
    cos, sin, _ = branch.rotary
    if is_cross or cos.dim() != 3 or cos.shape != sin.shape or routing.needs_grad(cos, sin):
        return False
    batch, length = 1, input.numel() // input.size(-1)
    if branch.visibility.queries is None:
        batch, length = input.shape[:2] if branch.visibility.batch_first else input.shape[1::-1]
    tables, positions, turned = cos.shape
    is_dense = cos.stride(2) == sin.stride(2) == 1
    return (
        is_dense and tables in (1, batch) and positions == length and turned in range(2, dim + 1, 2)
    )


def attention_fits(branch: AttentionBranch, input: Tensor, training: bool) -> bool:
    """Whether the node knows this attention's options, and its masks are for these rows."""
    mask, padding, _, queries, keys, batch_first = branch.visibility
    source = input if branch.memory is None else branch.memory
    dim, rest = divmod(branch.weights[-1].size(1), branch.heads)
    if rest or head_size_obstacle(dim, dim, input) or branch.heads % branch.kv_heads:
        return False
    if branch.transform is not None or branch.recorded is not None:
        return False
    if source.shape[-1:] != input.shape[-1:] or not source.numel():
        return False
    if branch.softcap is not None and not 0 < branch.softcap < math.inf:
        return False
    if branch.cache is not None:  # the attention op then checks the masks
        return not training and queries is None and input.dim() == source.dim() == 3
    if queries is not None and keys is not None:
        offsets = queries.offsets, keys.offsets
        is_alike = offsets[0].shape == offsets[1].shape
        if not (is_alike and offsets[0].device == offsets[1].device == input.device):
            return False
        if mask is None:
            return True
        (batch, length), key_shape, padding = queries.padding.shape, keys.padding.shape, None
    elif input.dim() != 3 or source.dim() != 3:
        return False
    else:
        order = slice(2) if batch_first else slice(1, None, -1)
        (batch, length), key_shape = input.shape[order], source.shape[order]
    if padding is not None and (
        padding.dtype is not torch.bool
        or padding.shape != key_shape
        or padding.device != input.device
    ):
        return False
    if mask is not None:
        if mask.device != input.device or routing.tensor_obstacle(mask):
            return False
        batches, heads, rows, columns = mask.shape
        if batches not in (1, batch) or heads not in (1, branch.heads) or mask.stride(-1) != 1:
            return False
        if rows not in (1, length) or columns != key_shape[1]:
            return False
    scores = batch * branch.heads * length * key_shape[1]
    if scores * dim >= _WORK_THAT_HIDES_THE_HOST and _torch_wins(branch, input, scores, dim):
        return False
    return key_shape[0] == batch


def _torch_wins(branch: AttentionBranch, input: Tensor, scores: int, dim: int) -> bool:
    """Whether the attention op would leave this call to a fused kernel of torch's."""
    mask, padding, is_causal = branch.visibility[:3]
    if branch.softcap is not None:
        return False
    training = routing.needs_grad(input, *branch.weights)
    heads = input.new_empty(0, dtype=autocast.lowered_dtype(input), requires_grad=training)
    band = None if branch.window is not None else "causal" if is_causal else "plain"
    flags = (dim, dim, band, branch.heads != branch.kv_heads, branch.dropout_p != 0)
    tensors = Attention(heads, heads, heads, mask, padding)[: tensor_count(Attention)]
    return attention_route(tensors, *flags).at(scores) == "torch"
