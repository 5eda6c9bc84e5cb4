"""Two ways to advance a batch of hypotheses by one token: with a cache, and without."""

import functools
import threading
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..nn import MultiheadAttention
from ..ops import routing
from ..ops.replay import Recording

# A recording costs about one step, and is dropped when a sentence ends. After the first has ended,
# the batch must keep its size for this many steps before another is made.
_STEPS_BEFORE_RECORDING = 3

capture_lock = threading.Lock()
"""A process captures one CUDA graph at a time, and meanwhile its GPU generator serves no other
thread. A replay touches that generator too."""


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


class CachedDecoding:
    """Every buffer is allocated once, so the step is one CUDA graph, or one recording on a CPU.

    Hypothesis r always writes to cache row r. `history` says which row holds each of its earlier
    positions, so beams are reordered and sentences leave without moving any keys.
    """

    def __init__(self, model: Any, src_ids: Tensor, beams: int, capacity: int) -> None:
        self.model = model
        memory, packing = model.encode(src_ids)
        self.count, self.position = src_ids.size(0), 0
        rows = torch.arange(self.count * beams, dtype=torch.int32, device=src_ids.device)
        self.tokens, self.lengths = torch.zeros_like(rows), torch.zeros_like(rows)
        self.history = rows[:, None].repeat(1, capacity)
        self.sources = rows % max(1, self.count)
        self.source_lengths = packing.offsets.diff()[self.sources]
        # The memory without holes, so that a length describes each sentence's keys.
        places = torch.arange(packing.length, device=src_ids.device)
        compact = (packing.offsets[:-1, None] + places).clamp(max=memory.size(0))
        memory = F.pad(memory, (0, 0, 0, 1))  # a row to read even if every source is empty
        self.caches: list[tuple[list[Tensor], list[Tensor]]] = []
        for layer in model.decoder.layers:
            projected = layer.multihead_attn.project_memory(memory)
            fixed = [t[compact].transpose(1, 2) for t in projected]
            shape = (rows.size(0), fixed[0].size(1), capacity, fixed[0].size(3))
            self.caches.append(([t.new_empty(shape) for t in fixed], fixed))
        self.steps_at_this_count = 0
        self.graph: torch.cuda.CUDAGraph | Recording | None = None
        if src_ids.is_cuda and self.count:
            self._capture()

    def _capture(self) -> None:
        """The graph serves every row; those not in use write only to their own cache rows."""
        rows, device = self.tokens.size(0), self.tokens.device
        with capture_lock, torch.cuda.device(device), routing.capturing():
            self.graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._logits(rows)  # compiles kernels and allocates workspaces, as no capture may
            # By default, a capture fails if any other thread allocates or waits for the GPU.
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.logits = self._logits(rows)
            torch.cuda.current_stream().wait_stream(stream)

    def step(self, tokens: Tensor) -> Tensor:
        self.tokens[: self.count] = tokens
        self.steps_at_this_count += 1
        is_full = self.count == self.tokens.size(0)
        if isinstance(self.graph, Recording):
            self.graph.replay()
        elif self.graph is not None:
            with capture_lock:
                self.graph.replay()
        elif tokens.is_cpu and (is_full or self.steps_at_this_count == _STEPS_BEFORE_RECORDING):
            with routing.capturing(), Recording() as self.graph:
                self.logits = self._logits(self.count)
        else:
            self.logits = self._logits(self.count)
        self.position += 1
        self.lengths.fill_(self.position)
        return self.logits[: self.count]

    def select(self, parents: Tensor) -> None:
        if parents.is_cpu and parents.size(0) != self.count:  # there, idle rows would cost time
            self.graph, self.steps_at_this_count = None, 0
        self.count = parents.size(0)
        for state in (self.history[:, : self.position], self.sources, self.source_lengths):
            state[: self.count] = state[parents]

    def _logits(self, count: int) -> Tensor:
        lengths, history = self.lengths[:count], self.history[:count]
        sources, source_lengths = self.sources[:count], self.source_lengths[:count]

        def attend_self(cache: list[Tensor], attention: MultiheadAttention, x: Tensor) -> Tensor:
            query, key, value = attention.project(x, x, x)
            out = ops.decode_attention(
                query, cache[0], cache[1], lengths, key=key, value=value, cache_index=history
            )
            return attention.project_out(out)

        def attend_memory(cache: list[Tensor], attention: MultiheadAttention, x: Tensor) -> Tensor:
            query = attention.project_query(x)
            out = ops.decode_attention(
                query, cache[0], cache[1], source_lengths, cache_index=sources
            )
            return attention.project_out(out)

        model, decoder = self.model, self.model.decoder
        x = model.embed(model.target_embedding, self.tokens[:count], lengths)
        for layer, (own, fixed) in zip(decoder.layers, self.caches, strict=True):
            x = layer.forward_with(x, partial(attend_self, own), partial(attend_memory, fixed))
        return model.output(x if decoder.norm is None else decoder.norm(x))


class RepeatedDecoding:
    """Runs the whole model again for each token: slow, and plainly right."""

    def __init__(self, model: Any, src_ids: Tensor) -> None:
        self.model, self.sources, self.prefixes = model, src_ids, src_ids[:, :0]

    def step(self, tokens: Tensor) -> Tensor:
        self.prefixes = torch.cat([self.prefixes, tokens[:, None]], 1)
        return self.model(self.sources, self.prefixes)[:, -1]

    def select(self, parents: Tensor) -> None:
        self.sources, self.prefixes = self.sources[parents], self.prefixes[parents]
