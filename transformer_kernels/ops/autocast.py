"""Torch's autocast rules, applied by hand because the kernels bypass its dispatcher."""

import contextlib
from typing import Any

import torch
from torch import Tensor

# Asked of torch, since its lists differ by device and by version.
_FLOAT32_OPS = frozenset(
    (op, device)
    for op in ("softmax.int", "layer_norm", "rms_norm", "nll_loss")
    for device in ("cpu", "cuda", "xpu", "mps")
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", f"Autocast{device.upper()}")
)


def _is_active(tensor: Tensor) -> bool:
    return (
        (torch._C._is_any_autocast_enabled() or tensor.is_mps)  # the quick test leaves MPS out
        and not tensor.is_meta
        and torch.is_autocast_enabled(tensor.device.type)
    )


def lowered(*tensors: Any) -> tuple[Any, ...]:
    """The operands of a matrix product, in autocast's dtype."""
    if not _is_active(tensors[0]):
        return tensors
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    return tuple(t if t is None or t.dtype == torch.float64 else t.to(dtype) for t in tensors)


def result_dtype(op: str, input: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The dtype that torch's `op` returns on `input`'s device, where it would return `dtype`."""
    if _is_active(input) and (op, input.device.type) in _FLOAT32_OPS:
        return torch.promote_types(dtype, torch.float32)
    return dtype


def disabled(input: Tensor) -> contextlib.AbstractContextManager[Any]:
    if _is_active(input):
        return torch.autocast(input.device.type, enabled=False)
    return contextlib.nullcontext()
