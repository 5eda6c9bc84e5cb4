"""Searches for the fastest tiles of each Triton attention kernel.

Nearly all of the time goes into compiling, so the searches are independent, and can run in several
processes. A candidate counts only if it gives the reference's results.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import backends, reference
from ..backends import tables
from ..backends.interface import ATTENTION_STATS, UNBOUNDED, Attention
from ..backends.triton.attention.tile_table import SHORT, STYLES, Tiles, entry_name
from . import processes

_HEADS, _TOKENS = 8, 16_384  # enough programs to fill a large card several times over
_DROPOUT = 0.1
# Of the largest value, in roundings: right kernels stay under a third of this.
_ALLOWED_ROUNDINGS = {2: 4, 4: 64}
_REGISTER_CAPS = {4: (128, 168), 8: (128,)}  # by warps: where one more block fits a multiprocessor


class Search(NamedTuple):
    """Entries that are searched one after another, since each is timed with those before it."""

    kernels: tuple[str, ...]
    itemsize: int
    dim: int
    style: str
    length_class: int

    def entry(self, kernel: str) -> str:
        return entry_name(kernel, *self[1:])


class Trial(NamedTuple):
    entry: str
    tiles: Tiles | None
    seconds: float  # infinite if it failed
    failure: str = ""


def searches() -> Iterator[Search]:
    """The most used first, in case the time runs out."""
    for itemsize, dim in ((2, 64), (2, 128), (4, 64), (4, 128), (2, 256), (4, 256)):
        backward = ("queries", "keys", "one_pass") if itemsize == 2 else ("queries", "keys")
        for style in STYLES:
            yield Search(backward + ("bias",) * (style == "masked"), itemsize, dim, style, 0)
        for style, keys in itertools.product(STYLES, (0, SHORT, SHORT // 2)):
            if not keys or itemsize * dim <= 256:
                yield Search(
                    ("forward", "short") if keys else ("forward",), itemsize, dim, style, keys
                )


def _shapes(kernel: str, search: Search) -> list[tuple[int, int, int]]:
    """(queries, keys, warps) whose accumulators leave a thread some registers to work with."""
    holds_keys = kernel in ("keys", "one_pass", "short")
    row_bytes, found = search.itemsize * search.dim, []
    sides = (32, 64, 128) if row_bytes <= 256 and search.itemsize == 2 else (16, 32, 64, 128)
    for own, other, warps in itertools.product((32, 64, 128), sides, (4, 8)):
        queries, keys = (other, own) if holds_keys else (own, other)
        if kernel == "short" and keys != search.length_class:
            continue
        if search.length_class and max(queries, keys) > search.length_class:
            continue
        sums = {"forward": search.dim, "queries": search.dim, "bias": other}.get(
            kernel, 2 * search.dim
        )
        scores = other * (1 if kernel == "forward" else 2) * search.itemsize // 2
        registers = own * (sums + scores) // (32 * warps)
        fills_warps = own >= 16 * warps or (row_bytes >= 512 and own >= 8 * warps)
        if fills_warps and registers <= 192 and (own + 2 * other) * row_bytes <= 2**17:
            found.append((queries, keys, warps))
    return found


class _Problem:
    """One call, with its outputs, straight on the back end."""

    def __init__(self, search: Search, batch: int, length: int, is_causal: bool) -> None:
        dtype = torch.bfloat16 if search.itemsize == 2 else torch.float32
        query, key, value, self.grad_out, self.out, *self.grads = torch.randn(
            8, batch, length, _HEADS, search.dim, dtype=dtype
        ).transpose(2, 3)
        self.stats = torch.empty(batch, _HEADS, ATTENTION_STATS, length)
        self.call = Attention(query, key, value, scale=search.dim**-0.5)
        self.call = self.call._replace(right=0 if is_causal else UNBOUNDED)
        if search.style in ("padded", "dropout"):
            lengths = torch.linspace(length / 2, length, batch)[:, None]
            self.call = self.call._replace(key_padding=torch.arange(length) >= lengths)
        if search.style == "dropout":
            self.call = self.call._replace(seed=torch.tensor(1), dropout_p=_DROPOUT)
        if search.style == "masked":
            self.call = self.call._replace(mask=torch.randn(1, _HEADS, length, length, dtype=dtype))

    def run(self, kernel: str) -> list[Tensor]:
        triton = backends.kernels("triton")
        if kernel == "forward":
            triton.attention_forward(self.out, self.stats, None, self.call)
            return [self.out]
        mask: Any = self.call.mask
        grad_mask = torch.zeros(mask.shape) if kernel == "bias" else None
        grad_query, grad_key, grad_value = self.grads
        inputs = (self.grad_out, None, self.out, self.stats, None, self.call)
        triton.attention_backward(grad_query, grad_key, grad_value, grad_mask, None, *inputs)
        return self.grads if grad_mask is None else [*self.grads, grad_mask]

    def expected(self) -> list[Tensor]:
        """The output, and the gradients of query, key, value and bias."""

        def array(tensor: Any) -> Any:
            return tensor.double().cpu().numpy()

        call, length = self.call, self.out.size(2)
        mask = reference.band(length, length, None, 0 if call.right == 0 else None)
        if call.key_padding is not None:
            mask = mask & (array(call.key_padding) == 0)[:, None, None]
        if call.mask is not None:
            mask = np.where(mask, array(call.mask), -np.inf)
        shape: Any = (*self.out.shape[:3], length)
        factors = reference.attention_dropout_factors(1, call.dropout_p, shape)
        query, key, value = map(array, call[:3])
        args = (query, key, value, call.scale, mask, factors)
        *grads, grad_scores, _ = reference.attention_backward(array(self.grad_out), 0.0, *args)
        results = (reference.attention(*args)[0], *grads, grad_scores.sum(0, keepdims=True))
        return [torch.as_tensor(result) for result in results]


def _seconds(call: Callable[[], object]) -> float:
    if not torch.cuda.is_available():  # Triton's interpreter, for rehearsals
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    events = [torch.cuda.Event(enable_timing=True) for _ in range(7)]
    call()
    for event in events:
        call()
        event.record()
    events[-1].synchronize()
    return min(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / 1000


class _Searcher:
    def __init__(self, search: Search, device: int, tokens: int) -> None:
        self.search, self.device, self.table = search, device, tables.Table()
        self.trials: list[Trial] = []
        short = search.length_class * 3 // 4
        self.checked = _Problem(search, 2, short or 3 * SHORT - 48, is_causal=True)
        self.expected = self.checked.expected()
        work = [(short, False)] if short else [(4 * SHORT, False), (16 * SHORT, True)]
        tokens *= 4 if short else 1
        self.timed = [_Problem(search, tokens // n, n, causal) for n, causal in work if n <= tokens]

    def cost(self, kernel: str, tiles: Tiles | None) -> float:
        entry = self.search.entry(kernel)
        for trial in self.trials:
            if (trial.entry, trial.tiles) == (entry, tiles):
                return trial.seconds
        self.use(kernel, tiles)
        try:
            for buffer in (self.checked.out,) if kernel == "forward" else self.checked.grads:
                buffer.fill_(torch.nan)
            expected = self.expected if kernel == "forward" else self.expected[1:]
            allowed = (
                _ALLOWED_ROUNDINGS[self.search.itemsize] * torch.finfo(self.checked.out.dtype).eps
            )
            for found, exact in zip(self.checked.run(kernel), expected, strict=False):
                if not (found - exact).abs().max() <= allowed * exact.abs().max():
                    raise ArithmeticError("wrong result")
            with processes.turn():
                times = [_seconds(lambda p=p: p.run(kernel)) for p in self.timed]  # type: ignore[misc]
            trial = Trial(entry, tiles, math.prod(times) ** (1 / max(1, len(times))))
        except Exception as error:  # such as too much shared memory
            trial = Trial(entry, tiles, math.inf, f"{type(error).__name__}: {error}"[:100])
        self.trials.append(trial)
        return trial.seconds

    def use(self, kernel: str, tiles: Tiles | None) -> None:
        self.table.tiles[self.search.entry(kernel)] = None if tiles is None else list(tiles)
        tables.install(self.device, self.table)

    def find(self, kernel: str) -> None:
        """First the shape, then a cap on registers for the best two, then their stages."""

        def best(candidates: list[Tiles], count: int) -> list[Tiles]:
            ranked = sorted(candidates, key=lambda tiles: self.cost(kernel, tiles))
            return [tiles for tiles in ranked[:count] if self.cost(kernel, tiles) < math.inf]

        is_short, is_wide = (
            self.search.length_class > 0,
            self.search.itemsize * self.search.dim > 256,
        )
        stages = 1 if is_short or is_wide else 2
        found = best([Tiles(*shape, stages) for shape in _shapes(kernel, self.search)], 2)
        if kernel in ("forward", "queries", "short") and self.search.itemsize == 2 and not is_wide:
            capped = [t._replace(registers=cap) for t in found for cap in _REGISTER_CAPS[t.warps]]
            found = best(found + capped, 2)
        found = best(found + [tiles._replace(stages=stages + 1) for tiles in found], 1)
        choices: list[Tiles | None] = [*found, *[None] * (kernel in ("short", "one_pass"))]
        if choices:
            self.use(kernel, min(choices, key=lambda tiles: self.cost(kernel, tiles)))
        else:
            self.table.tiles.pop(self.search.entry(kernel), None)
            tables.install(self.device, self.table)


def run_search(
    search: Search, device: int, deadline: float, tokens: int = _TOKENS
) -> tuple[dict[str, Any], list[Trial]]:
    """The table's entries, and every trial. Kernels that the deadline cuts off get no entry."""
    if time.time() > deadline:
        return {}, []
    with torch.device("cuda", device) if device >= 0 else contextlib.nullcontext():
        searcher = _Searcher(search, device, tokens)
        tables.install(device, searcher.table)
        for kernel in search.kernels:
            if kernel != "forward":  # the backward kernels read its results
                for problem in (searcher.checked, *searcher.timed):
                    problem.run("forward")
            if time.time() < deadline:
                searcher.find(kernel)
    return searcher.table.tiles, searcher.trials
