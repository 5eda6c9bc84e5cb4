"""The norms in a block's node."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import load
from .block_options import Name
from .branches import Norm
from .layer_norm import layer_norm_backward


def normalize(
    backend: str,
    norm: Norm,
    input: Tensor,
    dtype: torch.dtype,
    training: bool,
    total: Tensor | None = None,
    residual: Tensor | None = None,
    seed: Tensor | None = None,
    dropout_p: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """The result and each row's statistics."""
    out, stats = torch.empty_like(input, dtype=dtype), None
    if training:
        stats = out.new_empty((out.numel() // out.size(-1), 2), dtype=torch.float32)
    weight = None if norm.weight is None else norm.weight.contiguous()
    bias = None if norm.bias is None else norm.bias.contiguous()
    load(backend).layer_norm_forward(
        out, total, stats, input, residual, weight, bias, seed, dropout_p, norm.eps, norm.rms
    )
    return out, stats


def wanted_dtypes(norm: Any, wants: Sequence[bool]) -> tuple[Any, Any]:
    return norm.weight.dtype if wants[0] else None, norm.bias.dtype if wants[1] else None


def inner_norm_backward(
    backend: str,
    branch: Any,
    field: str,
    grad_out: Tensor,
    input: Tensor,
    stats: Tensor,
    wanted: Container[Name],
    grads: dict[Name, Any],
) -> Tensor:
    """The input's gradient for the norm in a `field` of the branch. Its own go into `grads`."""
    norm, names = getattr(branch, field), ((field, "weight"), (field, "bias"))
    grad_input, _, grads[names[0]], grads[names[1]] = layer_norm_backward(
        *(backend, grad_out, None, input, stats, norm.weight, None, 0.0, norm.rms),
        *(input.dtype, None, *wanted_dtypes(norm, [name in wanted for name in names])),
    )
    return grad_input
