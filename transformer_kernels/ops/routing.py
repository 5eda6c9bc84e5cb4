"""The choice of back end for a call."""

import contextlib
import functools
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends.torch import mode_obstacle
from ..errors import ArgumentError, BackendError
from . import checkpoints

logger = logging.getLogger("transformer_kernels")

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_READABLE_DTYPES = frozenset((*KERNEL_DTYPES, torch.bool, torch.int32, torch.int64))
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_SMALL, _SMALL_IN_TRAINING, _SMALL_ON_A_GPU = 2**16, 2**18, 2**22
_CPU = torch.device("cpu")
_has_storage = torch._C._has_storage


class _Pin(threading.local):
    def __init__(self) -> None:
        self.backend: str | None = None
        self.checkpoint: Any = None  # the one within which the back end was pinned


pin = _Pin()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls on "triton", "cpp" or "torch", or raise `BackendError` and say why.

    A backward pass runs where its forward pass did, and so does a checkpoint's recomputation.
    """
    if name not in backends.NAMES:
        raise ArgumentError(f"name must be one of {backends.NAMES}, not {name!r}")
    outer = pin.backend, pin.checkpoint
    pin.backend, pin.checkpoint = name, checkpoints.current()
    try:
        yield
    finally:
        pin.backend, pin.checkpoint = outer


def pinned() -> str | None:
    """The back end that `use_backend` asks of this call.

    Routes save different tensors and may draw different masks. So a checkpoint is recomputed under
    the pin of its forward pass, wherever and on whichever thread backward runs.
    """
    name = pin.backend
    checkpoint = checkpoints.current() if name else None
    if name is None or checkpoint is None or checkpoint == pin.checkpoint:
        return name
    if checkpoint.attribute is None:  # a recomputation, whose forward pass had no pin
        return None
    checkpoint.wrap_once(use_backend(name))
    return name


def counts_overhead() -> bool:
    """Whether a call may go to torch to save Python's time, of which a replay spends none."""
    return not (pinned() or torch.compiler.is_compiling() or backends.listener.record)


def is_small(input: Tensor, elements: int | None = None) -> bool:
    """Whether the default route should leave to torch an op on `input`, or on so many elements.

    Below these sizes a call is all overhead, and torch's is in C++, its backward pass included.
    """
    if not (isinstance(input, Tensor) and counts_overhead()):
        return False
    elements = input.numel() if elements is None else elements
    if not input.is_cpu:
        return elements < _SMALL_ON_A_GPU
    is_training = input.requires_grad and torch.is_grad_enabled()
    return elements < (_SMALL_IN_TRAINING if is_training else _SMALL)


def choose(op: str, first: Tensor, *others: Tensor | None, obstacle: str | None = None) -> str:
    """The back end for `op` on these tensors. `obstacle` is the op's own reason against kernels."""
    obstacle = obstacle or mode_obstacle() or tensor_obstacle(first, *others)
    device = _CPU if first.is_cpu else first.device
    if torch.compiler.is_compiling():
        return _resolve_while_tracing(op, device, pinned(), obstacle)
    return _resolve(op, device, pinned(), obstacle)


def left_to_torch(op: str, error: Exception, stock: Callable[[], Tensor], *tensors: Any) -> Tensor:
    """Torch's result for arguments that our checks refused, or their `error` if it has none."""
    given = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
    if len({tensor.device for tensor in given}) != 1:  # torch lets some of these through
        raise error
    try:
        result = stock()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError):
        raise error from None
    choose(op, given[0], obstacle="the kernels do not take these shapes or dtypes")
    return result


def is_nested(op: str, input: Any) -> bool:
    """Whether `input` is a nested tensor, which has no fixed shape to check and goes to torch."""
    if not (isinstance(input, Tensor) and input.is_nested):
        return False
    choose(op, input, obstacle="the kernels do not take nested tensors")
    return True


def tensor_obstacle(*tensors: Tensor | None) -> str | None:
    """Why a kernel cannot read one of these tensors' memory, if so."""
    compiling = torch.compiler.is_compiling()
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.dtype not in _READABLE_DTYPES:
            return f"the kernels do not take {tensor.dtype}"
        if type(tensor) not in _PLAIN_TYPES:
            return f"the kernels do not take a {type(tensor).__name__}"
        if compiling:
            continue
        if (
            tensor.is_nested
            or tensor.is_neg()
            or tensor._is_zerotensor()
            or not _has_storage(tensor)
        ):
            return "the kernels take only dense, strided tensors"
    return None


def default_backend(op: str, device: torch.device) -> tuple[str, str]:
    """The back end that serves `op` on `device`, and why."""
    name = "triton" if backends.why_not_on("cpp", op, device) else "cpp"
    if reason := backends.why_not_on(name, op, device):
        return "torch", reason
    if reason := backends.why_not_installed(name, device):
        _warn_once(f"{reason}; calls on {device.type} run on torch's operators, which is slower")
        return "torch", reason
    return name, f"it is the default on {device.type}"


def has_kernels(device: torch.device) -> bool:
    """Whether either kernel back end can serve `device`, be it only when asked to."""
    return _has_kernels(device)


has_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    return any(
        not (
            backends.why_not_on(name, "dropout", device) or backends.why_not_installed(name, device)
        )
        for name in ("cpp", "triton")
    )


@functools.cache
def _resolve(op: str, device: torch.device, asked: str | None, obstacle: str | None) -> str:
    if asked is None:
        name, reason = ("torch", obstacle) if obstacle else default_backend(op, device)
    else:
        name, reason = asked, "use_backend asked for it"
    if asked not in (None, "torch"):
        refusal = (
            obstacle
            or backends.why_not_on(name, op, device)
            or backends.why_not_installed(name, device)
        )
        if refusal:
            raise BackendError(f"{op} cannot run on the {name} back end: {refusal}")
    logger.info("%s on %s runs on the %s back end: %s", op, device, name, reason)
    return name


def _resolve_while_tracing(
    op: str, device: torch.device, asked: str | None, obstacle: str | None
) -> str:
    return _resolve(op, device, asked, obstacle)


# What `torch.compiler.assume_constant_result` does, without the second it takes to import Dynamo.
_resolve_while_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"transformer_kernels: {message}", RuntimeWarning, stacklevel=2)
