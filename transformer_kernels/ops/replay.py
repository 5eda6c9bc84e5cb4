"""Two ways to repeat a step with no Python between its kernels: a launch list, and a CUDA graph.

In a decoding step, Python costs as much as the kernels do, and leaves every core but one idle.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..backends import load, products
from . import routing

capture_lock = threading.Lock()
"""A process captures one CUDA graph at a time, and meanwhile its GPU generator serves no other
thread. A replay touches that generator too."""

_drawing: set[int] = set()  # the threads that may use that generator without the lock
_PATIENCE = 0.25  # seconds for which a capture waits for them, once


class Launches:
    """The extension's CPU kernels with their arguments bound, to be run on new values."""

    def __init__(self) -> None:
        self._runs: list[Callable[[], object]] = []
        self._open: Any = None

    def add(self, kernel: str, *args: Any) -> None:
        if self._open is None:
            self._open = load("cpp").extension.Launches()
            self._runs.append(self._open.run)
        getattr(self._open, kernel)(*args)

    def add_product(self, out: Tensor, left: Tensor, right: Tensor, *rest: Any) -> None:
        """The arguments are those of `products.activated_product`."""
        if products.extension_is_faster(len(left), len(right), right.size(1), left.dtype):
            self.add("activated_product", out, left, right, *rest)
        else:
            self._runs.append(
                functools.partial(products.activated_product, out, left, right, *rest)
            )
            self._open = None

    def run(self) -> None:
        for run in self._runs:
            run()


@contextlib.contextmanager
def drawing_between_steps() -> Iterator[None]:
    """For a loop that is not ours, and so samples without the lock.

    Other threads then capture only while this one is inside `Graph.run`.
    """
    thread = threading.get_ident()
    is_outermost = thread not in _drawing
    with capture_lock:
        _drawing.add(thread)
    try:
        yield
    finally:
        if is_outermost:
            _drawing.discard(thread)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


class Graph:
    """A step that is captured on its first run. Running it twice must equal running it once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graph: torch.cuda.CUDAGraph | None = None
        self._patience = _PATIENCE

    def run(self, step: Callable[[], Tensor]) -> Tensor:
        thread = threading.get_ident()
        was_drawing = thread in _drawing
        _drawing.discard(thread)
        with capture_lock:
            try:
                if self.graph is None and self._is_alone():
                    self._capture(step)
                if self.graph is not None:
                    self.graph.replay()
                    return self._result
            finally:
                if was_drawing:
                    _drawing.add(thread)
        return step()

    def _is_alone(self) -> bool:
        deadline, self._patience = time.monotonic() + self._patience, 0.0
        while _drawing and time.monotonic() < deadline:
            time.sleep(0.001)
        return not _drawing

    def _capture(self, step: Callable[[], Tensor]) -> None:
        with torch.cuda.device(self.device), routing.capturing():
            graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self.device)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()  # compiles kernels and allocates workspaces, as no capture may
            # By default, a capture fails if any other thread allocates or waits for the GPU.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._result = step()
            torch.cuda.current_stream().wait_stream(stream)
        self.graph = graph
