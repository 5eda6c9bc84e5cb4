"""A linear layer on the codes and scales of an int8 weight, with its bias and activation."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..backends import int8_packing, kernels
from ..backends import torch as composed
from ..backends.interface import INT8_GROUP
from ..backends.products import as_matrix
from ..errors import ArgumentError
from . import autocast, checks, layout, routing
from .registration import Gradients, differentiable_operator, has_data
from .signature import once_per_signature

NO_TRAINING = (
    "a quantised model cannot be trained or changed, since its int8 weights are for inference; "
    "train the original model, and then call quantize"
)


def int8_linear(
    input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, activation: str
) -> Tensor:
    """The caller has checked the shapes. The result has the input's dtype, or autocast's."""
    route, casts = _plan((input, scales, bias))
    if casts:
        (input,) = autocast.lowered(input)
    return _forward(route.backend, route.training, input, codes, scales, bias, activation)


@once_per_signature
def _plan(input: Tensor, scales: Tensor, bias: Tensor | None) -> tuple[routing.Route, bool]:
    checks.tensor("weight", scales, input)
    if bias is not None:
        checks.tensor("bias", bias, input)
    if not input.is_floating_point():
        raise ArgumentError(f"input must have a floating-point dtype, not {input.dtype}")
    dtype = autocast.lowered_dtype(input)
    return routing.route("int8_linear", input, scales, bias, dtype=dtype), dtype != input.dtype


def int8_linear_forward(
    backend: str,
    training: bool,
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    activation: str,
) -> Tensor:
    if backend == "torch":
        rotated = int8_packing.rotate(input) / INT8_GROUP
        with autocast.disabled(input):
            out = F.linear(rotated, int8_packing.rotated_weight(codes, scales))
        return composed.ACTIVATIONS[activation](out if bias is None else out + bias).to(input.dtype)
    out = input.new_empty((*input.shape[:-1], scales.size(0)))
    if has_data(out):
        rows, bias = as_matrix(input).contiguous(), layout.contiguous(bias)
        kernels(backend).int8_linear(as_matrix(out), rows, codes, scales, bias, activation)
    return out


def _save(ctx: Any, args: Any, out: Tensor) -> None:
    """Nothing: the forward pass may run with gradients on, as a model in eval mode often does."""


def _gradients(ctx: Any, wanted: Any, grad_out: Tensor) -> Gradients:
    raise RuntimeError(NO_TRAINING)


_forward = differentiable_operator(int8_linear_forward, _save, _gradients)
