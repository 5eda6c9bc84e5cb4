"""Python's time in a call on the GPU's route, with the launch left out. It needs no GPU.

    python -m benchmarks.host_time

The ops run on small CPU tensors, and each compiled kernel's launcher is replaced by a function that
does nothing. What remains is what a GPU waits for before each launch: checks, routing, allocation,
autograd, and finding the binary and its arguments. A GPU's own allocator is a little slower.
A model starts the autograd engine once for many ops, so the backward pass is also timed in a chain.
"""

import contextlib
import functools
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import transformer_kernels as tk
from transformer_kernels import backends
from transformer_kernels.backends import tables
from transformer_kernels.backends.triton.launch import Kernel
from transformer_kernels.tuning import crossovers

CALLS, ROUNDS, LINKS = 100, 100, 10
SQUARE, VECTOR, HEADS = (16, 16), (16,), (2, 2, 8, 16)
TABLE = torch.ones(1, *HEADS[2:], dtype=torch.bfloat16)
_random = functools.partial(torch.randn, dtype=torch.bfloat16)
LABELS = torch.zeros(16, dtype=torch.int64)
CASES: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "attention": (tk.scaled_dot_product_attention, [HEADS] * 3),
    "softmax": (tk.softmax, [SQUARE]),
    "layer_norm": (lambda x, w, b: tk.layer_norm(x, VECTOR, w, b), [SQUARE, VECTOR, VECTOR]),
    "rms_norm": (lambda x, w: tk.rms_norm(x, VECTOR, w, 1e-6), [SQUARE, VECTOR]),
    "add_layer_norm": (tk.add_layer_norm, [SQUARE, SQUARE, VECTOR, VECTOR]),
    "gated_activation": (tk.gated_activation, [SQUARE, SQUARE]),
    "rotary": (lambda q, k: tk.rotary(q, k, TABLE, TABLE)[0], [HEADS] * 2),
    "linear + gelu": (lambda *args: tk.linear(*args, activation="gelu"), [SQUARE, SQUARE, VECTOR]),
    "cross_entropy": (lambda x: tk.cross_entropy(x, LABELS, reduction="none"), [SQUARE]),
}


@contextlib.contextmanager
def launches_left_out() -> Iterator[list[Kernel]]:
    """Triton's route, under a table in which ours always wins. Yields the kernels reached."""
    reached: list[Kernel] = []

    def prepare_nothing(kernel: Kernel, key: Any, *_: Any) -> None:
        reached.append(kernel)
        kernel._binaries[key] = (lambda *_: None, (None,) * 5, (), (-1).__int__, abs)

    def only_triton(name: str, *_: Any) -> str | None:
        return None if name == "triton" else "left out"

    measured = tables.table_for(-1)
    wins: Any = {kind: [0, None] for kind in crossovers.kinds(torch.device("cuda"))}
    with (
        mock.patch.object(Kernel, "_launch_publicly", prepare_nothing),
        mock.patch.object(backends, "why_not_on", only_triton),
    ):
        tables.install(-1, tables.Table(wins=wins))
        try:
            yield reached
        finally:
            tables.install(-1, measured)


def microseconds(call: Callable[[], object]) -> float:
    """The best of several rounds, since other work can only add time."""
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append(time.perf_counter() - start)
    return 1e6 * min(times) / CALLS


def python_calls(call: Callable[[], object]) -> int:
    events: list[str] = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    call()
    sys.setprofile(None)
    return events.count("call")


def with_backward(function: Callable[..., Tensor], shapes: list[Any], links: int) -> float:
    """Of one call in a chain, in which each takes the last one's output and its own parameters."""
    first = _random(shapes[0], requires_grad=True)
    rest = [[_random(s, requires_grad=True) for s in shapes[1:]] for _ in range(links)]
    leaves = [first, *(leaf for parameters in rest for leaf in parameters)]
    grad = torch.ones_like(function(first, *rest[0]))
    if links > 1 and grad.shape != first.shape:
        return math.nan

    def step() -> None:
        out = first
        for parameters in rest:
            out = function(out, *parameters)
        torch.autograd.grad(out, leaves, grad, allow_unused=True)

    return microseconds(step) / links


def report(name: str, function: Callable[..., Tensor], shapes: list[Any]) -> None:
    call = functools.partial(function, *(_random(shape) for shape in shapes))
    times = microseconds(call), *(with_backward(function, shapes, n) for n in (1, LINKS))
    print(f"{name:24}", *(f"{each:15.1f}" for each in times), f"{python_calls(call):15}")


def main() -> None:
    columns = ("forward, µs", "with backward", "in a chain", "Python calls")
    print(" " * 24, *(f"{column:>15}" for column in columns))
    with launches_left_out() as reached:
        for name, (function, shapes) in CASES.items():
            reached.clear()
            report(name, function, shapes)
            assert reached, f"{name} did not reach a kernel"
    report("torch.neg, for scale", torch.neg, [SQUARE])


if __name__ == "__main__":
    main()
