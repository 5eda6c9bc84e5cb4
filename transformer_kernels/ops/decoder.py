"""The one decoder: a cache, and a step that advances every sequence in it by one token.

Every buffer is allocated once, so the step is one list of launches on a CPU and one CUDA graph on a
GPU. Sequence r always writes to cache row r. `history` says which row holds each of its earlier
positions, so beams are reordered and sequences leave without moving any keys.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.torch_internals import dispatch_mode_count, mode_obstacle
from . import autocast, routing
from .attention_operator import head_size_obstacle
from .branches import AttentionBranch, FeedForwardBranch, Norm, Rotary
from .int8_weight import is_int8
from .linear import ACTIVATIONS
from .replay import Graph, Launches
from .step_ops import Immediate, Prepared


class Network(NamedTuple):
    """What a step computes: a chain of residual blocks, each a branch and its norm.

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
        operands, gains = (
            [like, *(self.head or ())],
            list[Tensor | None](),
        )  # the latter in any dtype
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


def head_size(branch: AttentionBranch) -> int:
    return branch.weights[-1].size(1) // branch.heads


class Sizes(NamedTuple):
    rows: int
    capacity: int  # positions in each row of the cache
    memories: int = 0  # rows in the cache of each attention to a memory
    memory_capacity: int = 0
    is_padded: bool = False  # whether a sequence may start after position 0


class Decoder:
    """Fill `caches` and the other state, and then call `step` for each token."""

    def __init__(self, network: Network, sizes: Sizes, like: Tensor) -> None:
        """`like` is (..., width), with the dtype and device of the hidden states."""
        self.network, self.sizes = network, sizes
        self.input = like.new_zeros(sizes.rows, like.size(-1))
        self.caches: dict[int, Tensor] = {}  # by block, as (keys and values, rows, heads, ...)
        for to_memory in (False, True):
            rows, capacity = sizes[2:4] if to_memory else sizes[:2]
            for index, branch in network.attentions(to_memory).items():
                shape = (2, rows, branch.kv_heads, capacity, head_size(branch))
                self.caches[index] = like.new_empty(shape, dtype=autocast.lowered_dtype(like))
        state = torch.zeros(4, sizes.rows, dtype=torch.int32, device=like.device)
        self.lengths, self.starts, self.memory_rows, self.memory_lengths = state
        self._of_rows = state[1:]
        self.history = state.new_empty(sizes.rows, sizes.capacity)
        self._graph = Graph(like.device) if like.is_cuda else None
        self._lists: dict[int, tuple[Launches, Tensor]] = {}  # by the count of sequences
        self._prepares = (
            like.is_cpu
            and routing.choose("decode_attention", like) == "cpp"
            and network.obstacle(like) is None
        )
        self.restart(0)

    def restart(self, length: int) -> None:
        """Each sequence is in its own row, and has this many positions there."""
        self.count, self.length = self.sizes.rows, length
        self.lengths.fill_(length)
        self.history.copy_(torch.arange(self.count, device=self.history.device)[:, None])

    def step(self, hidden: Tensor) -> Tensor:
        """From the newest tokens' embeddings, (count, width). The next step reuses the result."""
        count = self.count
        self.input[:count] = hidden
        if self._graph is not None and count:  # idle rows write only to their own cache rows
            out = self._graph.run(lambda: self._run(Immediate(), self.sizes.rows))[:count]
        elif self._prepares and count:
            if count not in self._lists:
                ops = Prepared()
                self._lists = {count: (ops.launches, self._run(ops, count))}
            launches, out = self._lists[count]
            launches.run()
        else:
            out = self._run(Immediate(), count)
        self.length += 1
        self.lengths.fill_(self.length)
        return out

    def select(self, parents: Tensor) -> None:
        """Continue with these sequences, which may repeat."""
        self.count, past = parents.size(0), self.history[:, : self.length]
        past[: self.count] = past[parents]
        self._of_rows[:, : self.count] = self._of_rows[:, parents]

    def gathered(self, index: int, first: int = 0) -> list[Tensor]:
        """A self-attention's keys and values from a position on, as (count, heads, length, dim)."""
        rows = self.history[: self.count, first : self.length]
        positions = torch.arange(first, self.length, device=rows.device)
        return [t[rows, :, positions].transpose(1, 2).contiguous() for t in self.caches[index]]

    def _run(self, ops: Immediate, count: int) -> Tensor:
        blocks, norm_first, final_norm, head, _ = self.network
        norms = [norm for _, norm in blocks]
        input = residual = self.input[:count]
        if norm_first:  # each norm then joins the addition before it
            input, norms = ops.norm(input, norms[0]), [*norms[1:], final_norm]
        for index, ((branch, _), norm) in enumerate(zip(blocks, norms, strict=True)):
            if type(branch) is AttentionBranch:
                out = _project_out(ops, branch, self._attend(ops, index, branch, input))
            elif type(branch) is FeedForwardBranch:
                out = _project_out(ops, branch, _hidden_layer(ops, branch, input))
            else:
                out = branch(input)
            input, total = ops.add_and_norm(out, residual, norm)
            residual = total if norm_first else input
        return input if head is None else ops.linear(input, *head)

    def _attend(self, ops: Immediate, index: int, branch: AttentionBranch, input: Tensor) -> Tensor:
        count, dim, cache = input.size(0), head_size(branch), self.caches[index]
        parts = 1 if branch.memory is not None else len(branch.weights) - 1
        heads = [_project(ops, branch, i, input).unflatten(1, (-1, dim)) for i in range(parts)]
        scale = dim**-0.5 if branch.scale is None else branch.scale
        options: dict[str, Any] = {"scale": scale, "softcap": branch.softcap}
        if branch.memory is not None:
            query = heads[0] if branch.query_norm is None else ops.norm(heads[0], branch.query_norm)
            rows = self.memory_rows[:count, None].expand(count, cache.size(3))
            lengths = self.memory_lengths[:count]
            return ops.attend(query, *cache, lengths, cache_index=rows, **options).flatten(1)
        if len(heads) == 1:
            heads = list(heads[0].split([branch.heads, branch.kv_heads, branch.kv_heads], 1))
        query, key, value = heads
        query = query if branch.query_norm is None else ops.norm(query, branch.query_norm)
        key = key if branch.key_norm is None else ops.norm(key, branch.key_norm)
        if branch.rotary is not None:
            cos, sin, interleaved = branch.rotary
            query, key = ops.rotary(query, key, Rotary(cos[:count], sin[:count], interleaved))
        options.update(key=key, value=value, cache_index=self.history[:count])
        if branch.window is not None:
            options["window"] = branch.window
        if self.sizes.is_padded:
            options["starts"] = self.starts[:count]
        if self.network.distance_bias is not None:
            options["bias"] = self.network.distance_bias
        return ops.attend(query, *cache, self.lengths[:count], **options).flatten(1)


def _project(
    ops: Immediate, branch: Any, index: int, input: Tensor, activation: Any = None
) -> Tensor:
    adapter = branch.adapters[index] if branch.adapters else None
    return ops.linear(input, branch.weights[index], branch.biases[index], adapter, activation)


def _project_out(ops: Immediate, branch: Any, hidden: Tensor) -> Tensor:
    out = _project(ops, branch, -1, hidden)
    return out if branch.output_norm is None else ops.norm(out, branch.output_norm)


def _hidden_layer(ops: Immediate, branch: FeedForwardBranch, input: Tensor) -> Tensor:
    weights = branch.weights
    if len(weights) == 3:
        gate, up = _project(ops, branch, 0, input), _project(ops, branch, 1, input)
    elif weights[0].size(0) == 2 * weights[1].size(1):
        gate, up = _project(ops, branch, 0, input).chunk(2, 1)
    else:
        return _project(ops, branch, 0, input, branch.activation)
    return ops.gate(gate, up, branch.activation)
