"""Python's time in a call on the GPU's route, with the launch left out. It needs no GPU.

    python -m benchmarks.host_time

The ops run on small CPU tensors, and every kernel is replaced by a function that does nothing. What
remains is what a GPU waits for before each launch: checks, routing, allocation and autograd.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import transformer_kernels as tk
from transformer_kernels.backends import cpp, products, tables
from transformer_kernels.backends.interface import Kernels
from transformer_kernels.tuning import crossovers

CALLS, ROUNDS = 500, 30
SQUARE, VECTOR, HEADS = (16, 16), (16,), (2, 2, 8, 16)
LABELS = torch.zeros(16, dtype=torch.int64)
CASES: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "attention": (tk.scaled_dot_product_attention, [HEADS] * 3),
    "softmax": (tk.softmax, [SQUARE]),
    "layer_norm": (lambda x, w, b: tk.layer_norm(x, VECTOR, w, b), [SQUARE, VECTOR, VECTOR]),
    "rms_norm": (lambda x, w: tk.rms_norm(x, VECTOR, w, 1e-6), [SQUARE, VECTOR]),
    "add_layer_norm": (tk.add_layer_norm, [SQUARE, SQUARE, VECTOR, VECTOR]),
    "linear + gelu": (lambda *args: tk.linear(*args, activation="gelu"), [SQUARE, SQUARE, VECTOR]),
    "cross_entropy": (lambda x: tk.cross_entropy(x, LABELS, reduction="none"), [SQUARE]),
}


@contextlib.contextmanager
def launches_left_out() -> Iterator[list[None]]:
    """The default route, under a table in which ours always wins. Yields one entry a launch."""
    launches: list[None] = []
    names = ["product", *(name for name in vars(Kernels) if not name.startswith("_"))]
    kinds = [*crossovers.kinds(torch.device("cpu")), products.cpu_kind(torch.float32)]
    measured = tables.table_for(-1)
    with mock.patch.multiple(cpp, **dict.fromkeys(names, lambda *_: launches.append(None))):
        tables.install(-1, tables.Table(wins={kind: [0, None] for kind in kinds}))
        try:
            yield launches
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


def measure(function: Callable[..., Tensor], shapes: list[Any]) -> tuple[float, float, int]:
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    grad = torch.ones_like(function(*inputs))
    both = microseconds(lambda: torch.autograd.grad(function(*inputs), inputs, grad))
    with torch.no_grad():
        forward = microseconds(lambda: function(*inputs))
        return forward, both, python_calls(lambda: function(*inputs))


def main() -> None:
    print(f"{'':32}{'forward, µs':>14}{'with backward':>16}{'Python calls':>15}")
    with launches_left_out() as launches:
        for name, (function, shapes) in CASES.items():
            launches.clear()
            forward, both, calls = measure(function, shapes)
            assert launches, f"{name} did not reach a kernel"
            print(f"{name:32}{forward:14.1f}{both:16.1f}{calls:15}")
    forward, both, _ = measure(torch.neg, [SQUARE])
    print(f"{'torch.neg, for scale':32}{forward:14.1f}{both:16.1f}")


if __name__ == "__main__":
    main()
