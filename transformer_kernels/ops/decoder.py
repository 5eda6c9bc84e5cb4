"""The one decoder: a cache, and a step that advances every sequence in it by one token.

Every buffer is allocated once, so the step is one list of launches on a CPU and one CUDA graph on a
GPU. Sequence r always writes to cache row r. `history` says which row holds each of its earlier
positions, so beams are reordered and sequences leave without moving any keys.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import load
from . import autocast, routing
from .branches import AttentionBranch, Rotary
from .network import Network, head_size, project
from .replay import Graph, Launches
from .step_ops import Immediate, Prepared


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
        if self._prepares:
            for index in network.attentions(True):  # these are filled at once
                load("cpp").extension.prefer_huge_pages(self.caches[index])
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
                ops = Prepared(Launches())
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
        return self.network.run(ops, self.input[:count], partial(self._attend, ops))

    def _attend(self, ops: Immediate, index: int, branch: AttentionBranch, input: Tensor) -> Tensor:
        count, dim, cache = input.size(0), head_size(branch), self.caches[index]
        parts = 1 if branch.memory is not None else len(branch.weights) - 1
        heads = [project(ops, branch, i, input).unflatten(1, (-1, dim)) for i in range(parts)]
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
