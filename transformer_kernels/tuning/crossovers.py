"""Measures the sizes at which our kernels beat torch's, for `Table.wins`.

Each public call is timed by the wall clock, so Python's share counts. It runs on the default route,
once under a table in which ours always wins and once under one in which it never does.
"""

import contextlib
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..backends import products, tables
from ..ops import routing
from ..ops.attention_operator import attention_rival

logger = logging.getLogger("transformer_kernels")

Wins = list[int | None] | None
Random = Callable[..., Tensor]

_MARGIN = 1.03  # a tie stays with torch
_ROUNDS = 3
_ROUND_SECONDS = 2e-3
_MOST_CALLS = 50
_LARGEST_ERROR = {torch.float32: 5e-3, torch.bfloat16: 5e-2, torch.float16: 1e-2}  # TF32 passes
_DROPOUT_P = 0.1

_WIDTH, _CLASSES = 1024, 8192
_ELEMENTS = {"cpu": (2**13, 2**16, 2**19, 2**22), "cuda": (2**18, 2**22, 2**24, 2**26)}
_HEADS, _HEAD_SIZES = 8, (64, 128)
_BATCHES_AND_LENGTHS = {
    "cpu": ((1, 16), (2, 64), (2, 192), (1, 512)),
    "cuda": ((8, 128), (32, 256), (16, 1024), (4, 4096)),
}
_FORMS = ("plain", "causal", "padded", "masked", "dropout", "padded dropout")
_PRODUCT_ROWS = (4, 32, 192, 1024)


@dataclass
class _Example:
    size: int  # as the op's route counts it
    function: Callable[..., Tensor]
    inputs: list[Tensor]


@dataclass
class _Case:
    kind: str
    dtype: torch.dtype
    training: bool
    make: Callable[[Random, Any], _Example]
    scales: tuple[Any, ...]


def kinds(device: torch.device) -> list[str]:
    return [case.kind for case in _cases(device)]


def measure_wins(
    device: torch.device, deadline: float, shard: tuple[int, int] = (0, 1), timed: bool = True
) -> Iterator[tuple[str, Wins]]:
    """Each kind of call and the sizes [from, to) at which ours wins, or None if at none.

    It stops once `time.time()` passes `deadline`. `shard` is (index, count), and shares the
    kinds among processes. Without `timed`, it only compiles their kernels, and yields nothing.
    """
    index = torch.empty(0, device=device).get_device()
    cases = _cases(device)
    # A kind's inference and training share binaries, so one process takes both.
    groups = list(dict.fromkeys(case.kind.replace("inference", "training") for case in cases))
    for case in cases:
        if groups.index(case.kind.replace("inference", "training")) % shard[1] != shard[0]:
            continue
        generator = torch.Generator(device).manual_seed(0)
        random = functools.partial(
            torch.randn, generator=generator, device=device, dtype=case.dtype
        )
        speedups = {}
        for scale in case.scales:
            if time.time() > deadline:
                return
            example = case.make(random, scale)
            speedups[example.size] = _speedup(case, example, random, index, timed)
        if timed:
            logger.info("%s: %s", case.kind, {n: round(s, 2) for n, s in speedups.items()})
            yield case.kind, winning_range(speedups)


def winning_range(speedups: dict[int, float]) -> Wins:
    """The run of sizes that gains the most. Its ends lie midway to the nearest losses."""
    sizes, best, best_gain = sorted(speedups), None, 0.0
    start, gain = 0, 0.0
    for position, size in enumerate(sizes):
        if speedups[size] < _MARGIN:
            start, gain = position + 1, 0.0
            continue
        gain += math.log(speedups[size])
        if gain > best_gain:
            best, best_gain = (start, position + 1), gain
    if best is None:
        return None
    between = [0, *(math.isqrt(a * b) for a, b in itertools.pairwise(sizes)), None]
    return [between[best[0]], between[best[1]]]


def _speedup(case: _Case, example: _Example, random: Random, device: int, timed: bool) -> float:
    """Torch's time over ours, or 0 if their results differ."""
    inputs = [tensor.requires_grad_(case.training) for tensor in example.inputs]
    routes = [functools.partial(_only, device, case.kind, wins) for wins in ([0, None], None)]
    with routes[0](), torch.set_grad_enabled(case.training):
        grad = random(example.function(*inputs).shape)

    def call() -> tuple[Tensor, ...]:
        out = example.function(*inputs)
        return (out, *torch.autograd.grad(out, inputs, grad)) if case.training else (out,)

    results, seconds = [], [math.inf, math.inf]
    with torch.set_grad_enabled(case.training):
        for route in routes if timed else routes[:1]:
            with route():
                results.append(call())
        if not timed:
            return 0.0
        if not _agree(results[0], results[1], case):
            logger.warning("%s at size %d differs from torch's result", case.kind, example.size)
            return 0.0
        del results
        for _ in range(_ROUNDS):
            for side, route in enumerate(routes):
                with route():
                    once = _seconds(call, 1, device)  # this call also decides the route again
                    count = min(_MOST_CALLS, math.ceil(_ROUND_SECONDS / once))
                    seconds[side] = min(seconds[side], _seconds(call, count, device))
    return seconds[1] / seconds[0]


@contextlib.contextmanager
def _only(device: int, kind: str, wins: Wins) -> Iterator[None]:
    """The device's table, with only this kind in it. Our product is off unless it is the kind."""
    table = tables.table_for(device)
    entries: dict[str, Wins] = {products.cpu_kind(dtype): None for dtype in routing.KERNEL_DTYPES}
    tables.install(device, replace(table, wins=entries | {kind: wins}))
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))  # these routes are not the user's
    try:
        yield
    finally:
        logger.setLevel(level)
        tables.install(device, table)


def _seconds(call: Callable[[], object], count: int, device: int) -> float:
    if device >= 0:
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    if device >= 0:
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / count


def _agree(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...], case: _Case) -> bool:
    for found, expected in zip(ours, theirs, strict=True):
        if found.dim() == 1 and case.dtype != torch.float32:
            continue  # torch may sum a parameter's gradient in 16 bits
        found, expected = found.detach().float(), expected.detach().float()
        if case.kind.endswith("dropout"):  # the random bits differ, so only the norms can agree
            error, limit = (found.norm() - expected.norm()).abs(), _DROPOUT_P / 2
        else:
            error, limit = (found - expected).norm(), _LARGEST_ERROR[case.dtype]
        if not error <= limit * expected.norm():
            return False
    return True


def _cases(device: torch.device) -> list[_Case]:
    """The most used come first, in case time runs out."""
    on_a_cpu, cases = device.type == "cpu", []
    if on_a_cpu:
        for dtype in routing.KERNEL_DTYPES:
            cases.append(_Case(products.cpu_kind(dtype), dtype, False, _product, _PRODUCT_ROWS))
    rivals: dict[str, tuple[Any, tuple[Any, ...]]] = {
        attention_rival(dim, form): (
            functools.partial(_attention, dim, form),
            _BATCHES_AND_LENGTHS[device.type],
        )
        for dim in _HEAD_SIZES
        for form in _FORMS
        if not (on_a_cpu and form.endswith("dropout"))  # there, torch fuses no dropout
    }
    rivals |= {
        rival: (functools.partial(_rows, rival), _ELEMENTS[device.type]) for rival in _ROW_CALLS
    }
    for dtype in (torch.bfloat16, torch.float32):
        for rival, (make, scales) in rivals.items():
            for training in (True,) if rival.endswith("dropout") else (False, True):
                kind = routing.kind(rival, dtype, training)
                cases.append(_Case(kind, dtype, training, make, scales))
    return cases


def _attention(dim: int, form: str, random: Random, scale: tuple[int, int]) -> _Example:
    batch, length = scale
    inputs = [random(batch, length, _HEADS, dim).transpose(1, 2) for _ in range(3)]
    positions = torch.arange(length, device=inputs[0].device)
    # Sequences fill from three quarters of the length to all of it.
    lengths = torch.linspace(0.75 * length, length, batch, device=positions.device)
    padding = positions >= lengths[:, None]
    options: dict[str, Any] = {"is_causal": form == "causal"}
    if form.endswith("dropout"):
        options["dropout_p"] = _DROPOUT_P
    if form.startswith("padded"):
        options["key_padding_mask"] = padding
    if form == "masked":
        options["attn_mask"] = (positions <= positions[:, None]) & ~padding[:, None, None]
    function: Any = functools.partial(ops.scaled_dot_product_attention, **options)
    return _Example(batch * _HEADS * length * length, function, inputs)


# For each rival, its call and the shapes of its inputs, where None stands for the number of rows.
_ROW, _VECTOR = (None, _WIDTH), (_WIDTH,)
_ROW_CALLS: dict[str, tuple[Callable[..., Tensor], list[tuple[int | None, ...]]]] = {
    "add_layer_norm": (ops.add_layer_norm, [_ROW, _ROW, _VECTOR, _VECTOR]),
    "add_rms_norm": (ops.add_rms_norm, [_ROW, _ROW, _VECTOR]),
    "gated_activation": (ops.gated_activation, [_ROW, _ROW]),
    "layer_norm": (lambda x, w, b: ops.layer_norm(x, _VECTOR, w, b), [_ROW, _VECTOR, _VECTOR]),
    "rms_norm": (lambda x, w: ops.rms_norm(x, _VECTOR, w, 1e-6), [_ROW, _VECTOR]),
    "linear+activation": (
        functools.partial(ops.linear, activation="gelu"),
        [(None, _WIDTH // 8), (_WIDTH, _WIDTH // 8), _VECTOR],
    ),
    "cross_entropy": (ops.cross_entropy, [(None, _CLASSES)]),
    "softmax": (ops.softmax, [_ROW]),
}


def _rows(rival: str, random: Random, elements: int) -> _Example:
    function, shapes = _ROW_CALLS[rival]
    rows = elements // (_CLASSES if rival == "cross_entropy" else _WIDTH)
    inputs = [random([size or rows for size in shape]) for shape in shapes]
    if rival == "cross_entropy":
        function = functools.partial(function, target=inputs[0].argmin(1))
    return _Example(elements, function, inputs)


def _product(random: Random, rows: int) -> _Example:
    return _Example(rows, ops.linear, [random(rows, _WIDTH // 2), random(_WIDTH, _WIDTH // 2)])
