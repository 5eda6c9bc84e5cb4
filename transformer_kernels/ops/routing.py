"""The one policy that chooses a back end for a call.

1. A call that no kernel of ours can take, or that has no kernels on its device, runs on torch.
2. Otherwise `use_backend` decides, if it is active.
3. Otherwise, where torch has a rival for this very call, ours runs at the sizes at which it wins:
   those in the device's measured table, or else those in `_UNMEASURED`.
4. Otherwise ours runs.
"""

import contextlib
import functools
import logging
import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends import products, tables, thread
from ..backends.torch_internals import (
    constant_under_compile,
    has_storage,
    is_zero_tensor,
    mode_obstacle,
)
from ..errors import ArgumentError, BackendError
from . import checkpoints
from .flop_counting import is_counting_flops

logger = logging.getLogger("transformer_kernels")

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_READABLE_DTYPES = frozenset((*KERNEL_DTYPES, torch.bool, torch.int32, torch.int64))

Sizes = tuple[int, int | None]
_ALWAYS: Sizes = (0, None)
_NEVER: Sizes = (0, 0)
# Below these sizes a call is all overhead, and torch's is in C++, its backward pass included.
_LARGE: Sizes = (2**16, None)
_LARGE_IN_TRAINING: Sizes = (2**18, None)
_LARGE_ON_A_GPU: Sizes = (2**22, None)

# For each rival, the sizes at which ours runs: on a CPU, there in training, and on a GPU.
# On a GPU, a single fused kernel of torch's keeps every size until ours is measured to win.
_UNMEASURED: dict[str, tuple[Sizes, Sizes, Sizes]] = {
    "add_layer_norm": (_LARGE, _LARGE_IN_TRAINING, _LARGE_ON_A_GPU),
    "add_rms_norm": (_ALWAYS, _ALWAYS, _LARGE_ON_A_GPU),
    "attention": (_ALWAYS, _ALWAYS, _NEVER),
    "cross_entropy": (_LARGE, _LARGE_IN_TRAINING, _LARGE_ON_A_GPU),
    "gated_activation": (_LARGE, _LARGE_IN_TRAINING, _LARGE_ON_A_GPU),
    "inner softmax": (_NEVER, _NEVER, _NEVER),  # torch strides across rows where we transpose
    "layer_norm": (_LARGE, _LARGE_IN_TRAINING, _NEVER),
    "linear": (_NEVER, _NEVER, _NEVER),  # but see `Route.for_product`
    "linear+activation": (_LARGE, _LARGE_IN_TRAINING, _LARGE_ON_A_GPU),
    "rms_norm": (_ALWAYS, _ALWAYS, _NEVER),
    "softmax": (_LARGE, _LARGE_IN_TRAINING, _NEVER),
}


def _reaches(size: int, bound: int) -> bool:
    """False for a size that a compiled graph learns only as it runs, such as a count of tokens."""
    if not torch.compiler.is_compiling():
        return size >= bound
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(size >= bound)


class Route(NamedTuple):
    """Where the calls of one signature run: on `backend` at sizes [start, stop), else on torch."""

    backend: str
    start: int
    stop: int | None
    training: bool  # whether the result needs a gradient

    def at(self, size: int) -> str:
        backend, start, stop, _ = self
        if (start and size < start) or (stop is not None and (stop == 0 or _reaches(size, stop))):
            return "torch"
        return backend

    def for_product(self, input: Tensor, rows: int, depth: int, columns: int) -> str:
        """For an op around a matrix product, which also runs on ours if that product gains."""
        backend = self.at(rows * columns)
        if backend == self.backend or torch.compiler.is_compiling():
            return backend
        if rows * depth * columns < products.SMALLEST:
            return backend
        gains = products.beats_torch(self.backend, input, rows, depth, columns)
        return self.backend if gains else "torch"


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls on "triton", "cpp" or "torch", or raise `BackendError` and say why.

    A backward pass runs where its forward pass did, and so does a checkpoint's recomputation.
    """
    if name not in backends.NAMES:
        raise ArgumentError(f"name must be one of {backends.NAMES}, not {name!r}")
    outer = thread.pin, thread.pin_checkpoint
    thread.pin, thread.pin_checkpoint = name, checkpoints.current()
    try:
        yield
    finally:
        thread.pin, thread.pin_checkpoint = outer


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Route this thread's calls for a replay, which spends no time in Python.

    Put a CUDA graph's warm-up inside too, so that it compiles the kernels that the capture uses.
    """
    outer, thread.is_capturing = thread.is_capturing, True
    try:
        yield
    finally:
        thread.is_capturing = outer


def pinned() -> str | None:
    """The back end that `use_backend` asks of this call.

    Routes save different tensors and may draw different masks. So a checkpoint is recomputed under
    the pin of its forward pass, wherever and on whichever thread backward runs.
    """
    name = thread.pin
    checkpoint = checkpoints.current() if name else None
    if name is None or checkpoint is None or checkpoint == thread.pin_checkpoint:
        return name
    if checkpoint.attribute is None:  # a recomputation, whose forward pass had no pin
        return None
    checkpoint.wrap_once(use_backend(name))
    return name


def counts_overhead() -> bool:
    """Whether a call may go to torch to save Python's time, of which a replay spends none."""
    return not (pinned() or torch.compiler.is_compiling() or thread.is_capturing)


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def kind(rival: str, dtype: torch.dtype, training: bool) -> str:
    """A call's name in the measured tables. `rival` is a key of `_UNMEASURED`, then any "/form"."""
    op, slash, form = rival.partition("/")
    # A checkpoint's two passes differ in grad mode, and must take the same route to the same mask.
    phase = "training" if training or form.endswith("dropout") else "inference"
    return f"{op}/{8 * dtype.itemsize}-bit/{phase}{slash}{form}"


def route(
    op: str,
    first: Tensor,
    *others: Tensor | None,
    obstacle: str | None = None,
    rival: str | None = None,
    dtype: torch.dtype | None = None,
    prefers: str | None = None,
) -> Route:
    """The route of `op` on these tensors, computed in `dtype` if that is not `first`'s.

    `obstacle` is the op's own reason against kernels. `rival` names what torch would run instead,
    if that gives our result about as fast. `prefers` names the faster of two kernel back ends.
    """
    asked, training = pinned(), needs_grad(first, *others)
    obstacle = obstacle or mode_obstacle() or tensor_obstacle(first, *others)
    if not (obstacle or asked) and is_counting_flops():
        obstacle = "torch's FLOP counter knows only torch's operators"
    is_compiling = torch.compiler.is_compiling()
    backend, start, stop = (_decide_while_tracing if is_compiling else _decide)(
        op,
        first.device,
        dtype or first.dtype,
        training,
        asked,
        obstacle,
        rival,
        prefers,
        is_compiling or thread.is_capturing,
    )
    return Route(backend, start, stop, training)


def choose(op: str, first: Tensor, *others: Tensor | None, obstacle: str | None = None) -> str:
    """The back end for a call that has no rival, and so takes the same one at every size."""
    return route(op, first, *others, obstacle=obstacle).backend


def tensor_obstacle(*tensors: Tensor | None) -> str | None:
    """Why a kernel cannot read one of these tensors' memory, if so."""
    is_compiling = torch.compiler.is_compiling()
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.is_nested:
            return "the kernels do not take nested tensors"
        if tensor.dtype not in _READABLE_DTYPES:
            return f"the kernels do not take {tensor.dtype}"
        if type(tensor) not in PLAIN_TYPES:
            return f"the kernels do not take a {type(tensor).__name__}"
        if is_compiling:
            continue
        if tensor.is_neg() or is_zero_tensor(tensor) or not has_storage(tensor):
            return "the kernels take only dense, strided tensors"
    return None


def default_backend(op: str, device: torch.device, prefers: str | None = None) -> tuple[str, str]:
    """The back end that serves `op` on `device`, and why."""
    if prefers and not _refusal(prefers, op, device):
        return prefers, "it is the faster for this call"
    name = "triton" if backends.why_not_on("cpp", op, device) else "cpp"
    if reason := backends.why_not_on(name, op, device):
        return "torch", reason
    if reason := backends.why_not_installed(name, device):
        _warn_once(f"{reason}; calls on {device.type} run on torch's operators, which is slower")
        return "torch", reason
    return name, f"it is the default on {device.type}"


@constant_under_compile
def has_kernels(device: torch.device) -> bool:
    """Whether either kernel back end can serve `device`, be it only when asked to."""
    return _has_kernels(device)


@tables.cached
def _has_kernels(device: torch.device) -> bool:
    return any(not _refusal(name, "dropout", device) for name in ("cpp", "triton"))


def _refusal(backend: str, op: str, device: torch.device) -> str | None:
    return backends.why_not_on(backend, op, device) or backends.why_not_installed(backend, device)


def forget() -> None:
    """Drop every decision that has been cached, so that it is made and logged again."""
    tables.install(-1, tables.table_for(-1))


@tables.cached
def _decide(
    op: str,
    device: torch.device,
    dtype: torch.dtype,
    training: bool,
    asked: str | None,
    obstacle: str | None,
    rival: str | None,
    prefers: str | None,
    is_replayed: bool,
) -> tuple[str, int, int | None]:
    if asked is None:
        backend, reason = ("torch", obstacle) if obstacle else default_backend(op, device, prefers)
    else:
        backend, reason = asked, "use_backend asked for it"
    if asked not in (None, "torch") and (refusal := obstacle or _refusal(backend, op, device)):
        raise BackendError(f"{op} cannot run on the {backend} back end: {refusal}")
    start, stop = _ALWAYS
    if rival and asked is None and backend != "torch":
        (start, stop), source = _winning_sizes(rival, device, dtype, training)
        if is_replayed:  # small calls lose only by Python's time
            start = 0
            if rival == "linear" and products.ever_wins(_index(device), dtype):
                stop = None  # the operator chooses by size, at run time
        if (start, stop) != _ALWAYS:
            sizes = "every size" if stop == 0 else f"sizes outside [{start}, {stop or 'inf'})"
            reason += f"; torch's own keeps {sizes} of {kind(rival, dtype, training)} ({source})"
    _log_once(f"{op} on {device} runs on the {backend} back end: {reason}")
    return backend, start, stop


@constant_under_compile
def _decide_while_tracing(*facts: object) -> tuple[str, int, int | None]:
    return _decide(*facts)  # type: ignore[arg-type]


def _index(device: torch.device) -> int:
    return -1 if device.type == "cpu" else device.index


def _winning_sizes(
    rival: str, device: torch.device, dtype: torch.dtype, training: bool
) -> tuple[Sizes, str]:
    """The sizes at which ours runs, and where that is known from."""
    table, name = tables.table_for(_index(device)), kind(rival, dtype, training)
    if name in table.wins:
        start, stop = table.wins[name] or _NEVER
        return (start or 0, stop), table.origin
    on_a_cpu, in_training, on_a_gpu = _UNMEASURED[rival.partition("/")[0]]
    if device.type != "cpu":
        return on_a_gpu, "not measured"
    return in_training if training else on_a_cpu, "not measured"


@tables.cached
def first_win(rival: str, device: torch.device, dtype: torch.dtype) -> float:
    """The size below which the default route is torch's, in training or not.

    A module that is one op asks this first, since finding the route costs as much as a tiny call.
    """
    if device.type not in ("cpu", "cuda"):
        return 0
    sizes = [_winning_sizes(rival, device, dtype, training)[0] for training in (False, True)]
    return min(math.inf if stop == 0 else start for start, stop in sizes)


@tables.cached
def _log_once(message: str) -> None:
    logger.info(message)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"transformer_kernels: {message}", RuntimeWarning, stacklevel=2)
