"""The choice of back end for a call."""

import contextlib
import functools
import logging
import threading
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import backends
from ..errors import ArgumentError, BackendError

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


pin = _Pin()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls on "triton", "cpp" or "torch", or raise `BackendError` and say why.

    A backward pass runs where its forward pass did.
    """
    if name not in backends.NAMES:
        raise ArgumentError(f"name must be one of {backends.NAMES}, not {name!r}")
    outer, pin.backend = pin.backend, name
    try:
        yield
    finally:
        pin.backend = outer


def counts_overhead() -> bool:
    """Whether a call may go to torch to save Python's time, of which a replay spends none."""
    return not (pin.backend or torch.compiler.is_compiling() or backends.listener.record)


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
    obstacle = obstacle or _mode_obstacle() or tensor_obstacle(first, *others)
    device = _CPU if first.is_cpu else first.device
    if torch.compiler.is_compiling():
        return _resolve_while_tracing(op, device, pin.backend, obstacle)
    return _resolve(op, device, pin.backend, obstacle)


def _mode_obstacle() -> str | None:
    if torch.compiler.is_exporting() or torch._C._get_tracing_state():
        return "the model is being exported"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode autograd is active"
    return None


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
        if not compiling and (tensor.is_nested or tensor.is_neg() or not _has_storage(tensor)):
            return "the kernels take only dense, strided tensors"
    return None


def default_backend(op: str, device: torch.device) -> tuple[str, str]:
    """The back end that serves `op` on `device`, and why."""
    name = "triton" if backends.why_not_on("cpp", op, device) else "cpp"
    if reason := backends.why_not_on(name, op, device):
        return "torch", reason
    if reason := backends.why_not_installed(name):
        _warn_once(f"{reason}; calls on {device.type} run on torch's operators, which is slower")
        return "torch", reason
    return name, f"it is the default on {device.type}"


@functools.cache
def _resolve(op: str, device: torch.device, pinned: str | None, obstacle: str | None) -> str:
    if pinned is None:
        name, reason = ("torch", obstacle) if obstacle else default_backend(op, device)
    else:
        name, reason = pinned, "use_backend asked for it"
    if pinned not in (None, "torch"):
        refusal = (
            obstacle or backends.why_not_on(name, op, device) or backends.why_not_installed(name)
        )
        if refusal:
            raise BackendError(f"{op} cannot run on the {name} back end: {refusal}")
    logger.info("%s on %s runs on the %s back end: %s", op, device, name, reason)
    return name


def _resolve_while_tracing(
    op: str, device: torch.device, pinned: str | None, obstacle: str | None
) -> str:
    return _resolve(op, device, pinned, obstacle)


# What `torch.compiler.assume_constant_result` does, without the second it takes to import Dynamo.
_resolve_while_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"transformer_kernels: {message}", RuntimeWarning, stacklevel=2)
