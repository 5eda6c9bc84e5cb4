"""Torch's autocast rules, applied by hand because the kernels bypass its dispatcher."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ..backends.torch_internals import autocast_handles, is_any_autocast_enabled

# Asked of torch, since its lists differ by device and by version.
_FLOAT32_OPS = frozenset(
    (op, device)
    for op in ("softmax.int", "layer_norm", "rms_norm", "nll_loss")
    for device in ("cpu", "cuda", "xpu", "mps")
    if autocast_handles(op, device)
)


def _is_active(tensor: Tensor) -> bool:
    return (
        (is_any_autocast_enabled() or tensor.is_mps)  # the quick test leaves MPS out
        and not tensor.is_meta
        and torch.is_autocast_enabled(tensor.device.type)
    )


def state() -> tuple[Any, ...]:
    """All that these rules depend on, for a CPU or a CUDA tensor."""
    return (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    )


def lowered_dtype(operand: Tensor) -> torch.dtype:
    """The dtype in which a matrix product takes this operand."""
    dtype = operand.dtype
    if _is_active(operand) and dtype.is_floating_point and dtype != torch.float64:
        return torch.get_autocast_dtype(operand.device.type)
    return dtype


def lowered(*tensors: Any) -> tuple[Any, ...]:
    """The operands of a matrix product, in autocast's dtype."""
    if not _is_active(tensors[0]):
        return tensors
    return tuple(None if t is None else t.to(lowered_dtype(t)) for t in tensors)


def result_dtype(op: str, input: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The dtype that torch's `op` returns on `input`'s device, where it would return `dtype`."""
    if _is_active(input) and (op, input.device.type) in _FLOAT32_OPS:
        return torch.promote_types(dtype, torch.float32)
    return dtype


def disabled(input: Tensor) -> contextlib.AbstractContextManager[Any]:
    if _is_active(input):
        return torch.autocast(input.device.type, enabled=False)
    return contextlib.nullcontext()
