"""A stack for inference, as a chain of residual blocks that any kind of `step_ops` can run."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..backends.torch_internals import dispatch_mode_count, mode_obstacle
from . import autocast, routing
from .attention_operator import head_size_obstacle
from .branches import AttentionBranch, FeedForwardBranch, Norm
from .int8_weight import is_int8
from .linear import ACTIVATIONS
from .step_ops import Immediate

Attend = Callable[[int, AttentionBranch, Tensor], Tensor]
"""From a block's place, its branch and its input, to the input of its last projection."""


class Network(NamedTuple):
    """Each block is a branch and its norm.

    An attention branch that has a `memory` attends to keys that are given once, and so uses only
    its first and last weights. No branch's `visibility` or dropout is read.
    """

    blocks: Sequence[tuple[Any, Any]]
    norm_first: bool
    final_norm: Any = None  # only with `norm_first`
    head: tuple[Tensor, Tensor | None] | None = None  # the weight and bias of a last projection
    distance_bias: Tensor | None = None  # (heads, capacity) float32, for each self-attention

    def attentions(self, to_memory: bool) -> dict[int, AttentionBranch]:
        """By their place among the blocks."""
        return {
            index: branch
            for index, (branch, _) in enumerate(self.blocks)
            if type(branch) is AttentionBranch and (branch.memory is not None) == to_memory
        }

    def norms(self) -> Iterator[Any]:
        yield self.final_norm
        for branch, norm in self.blocks:
            yield from (norm, getattr(branch, "output_norm", None))
            if type(branch) is AttentionBranch:
                yield from (branch.query_norm, branch.key_norm)

    def obstacle(self, like: Tensor) -> str | None:
        """Why a step on hidden states like these needs Python between its kernels, if it does."""
        if autocast.lowered_dtype(like) != like.dtype:
            return "autocast is on"
        if dispatch_mode_count():
            return "a dispatch mode is active"
        operands = [like, *(self.head or ())]
        gains: list[Tensor | None] = []  # these may have any dtype
        for norm in filter(None, self.norms()):
            if type(norm) is not Norm or norm.eps is None:
                return "one of its norms has no kernel"
            gains += norm[:2]
        for branch, _ in self.blocks:
            if type(branch) is AttentionBranch:
                dim = head_size(branch)
                if reason := head_size_obstacle(dim, dim, like):
                    return reason
                if len(branch.weights) == 2 and (branch.query_norm or branch.key_norm):
                    return "it norms the heads of a joint projection"
            elif type(branch) is not FeedForwardBranch or branch.activation not in ACTIVATIONS:
                return "its feed-forward block has no kernels"
            operands += (*branch.weights, *branch.biases)
        gains += [each.scales for each in operands if is_int8(each)]  # type: ignore[union-attr]
        operands = [each for each in operands if not is_int8(each)]
        if any(each is not None and each.dtype != like.dtype for each in operands):
            return "its weights differ in dtype"
        tensors = [each for each in operands + gains if each is not None]
        if any(each.device != like.device for each in tensors):
            return "its weights are on several devices"
        if any(1 not in each.stride() for each in tensors):
            return "one of its weights is strided"
        return mode_obstacle() or routing.tensor_obstacle(*tensors)

    def run(self, ops: Immediate, input: Tensor, attend: Attend) -> Tensor:
        norms, residual = [norm for _, norm in self.blocks], input
        if self.norm_first:  # each norm then joins the addition before it
            input, norms = ops.norm(input, norms[0]), [*norms[1:], self.final_norm]
        for index, ((branch, _), norm) in enumerate(zip(self.blocks, norms, strict=True)):
            if type(branch) is AttentionBranch:
                out = _project_out(ops, branch, attend(index, branch, input))
            elif type(branch) is FeedForwardBranch:
                out = _project_out(ops, branch, _hidden_layer(ops, branch, input))
            else:
                out = branch(input)
            input, total = ops.add_and_norm(out, residual, norm, self.norm_first)
            residual = input if total is None else total
        return input if self.head is None else ops.linear(input, *self.head)


def head_size(branch: AttentionBranch) -> int:
    return branch.weights[-1].size(1) // branch.heads


def project(
    ops: Immediate, branch: Any, index: int, input: Tensor, activation: Any = None
) -> Tensor:
    adapter = branch.adapters[index] if branch.adapters else None
    return ops.linear(input, branch.weights[index], branch.biases[index], adapter, activation)


def _project_out(ops: Immediate, branch: Any, hidden: Tensor) -> Tensor:
    out = project(ops, branch, -1, hidden)
    return out if branch.output_norm is None else ops.norm(out, branch.output_norm)


def _hidden_layer(ops: Immediate, branch: FeedForwardBranch, input: Tensor) -> Tensor:
    weights = branch.weights
    if len(weights) == 3:
        gate, up = project(ops, branch, 0, input), project(ops, branch, 1, input)
    elif weights[0].size(0) == 2 * weights[1].size(1):
        gate, up = project(ops, branch, 0, input).chunk(2, 1)
    else:
        return project(ops, branch, 0, input, branch.activation)
    return ops.gate(gate, up, branch.activation)
