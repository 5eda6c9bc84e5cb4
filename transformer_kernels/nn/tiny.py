"""Tiny inputs on a CPU, where one C++ call of torch's beats several from Python."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..backends import thread
from ..backends.torch_internals import (
    dispatch_mode_count,
    fused_encoder_layer,
    is_any_autocast_enabled,
    mode_obstacle,
)
from ..ops.branches import AttentionBranch, FeedForwardBranch, Norm
from ..ops.routing import PLAIN_TYPES

_MOST_ELEMENTS, _WIDEST = 2**10, 64
_KEY_PADDING = 1  # torch's number for this kind of mask


def is_tiny(x: Tensor) -> bool:
    if is_dynamo_compiling() or thread.pin or thread.is_capturing or dispatch_mode_count():
        return False
    if (
        type(x) is not Tensor
        or x.is_nested
        or not x.is_cpu
        or x.dtype is not torch.float32
        or x.dim() != 3
    ):
        return False
    is_small = 0 < x.numel() <= _MOST_ELEMENTS and x.shape[2] <= _WIDEST
    return is_small and not (is_any_autocast_enabled() or mode_obstacle())


def encoder_layers(x: Tensor, steps: Sequence[Any], norm_first: bool) -> Tensor | None:
    """The steps on torch's fused encoder layer, or None if that would not give our result."""
    padding = None
    for index in range(0, len(steps) - 1, 2):
        (attention, first_rate, first), (forward, second_rate, second) = steps[index : index + 2]
        kinds = type(attention), type(forward), type(first), type(second)
        if kinds != (AttentionBranch, FeedForwardBranch, Norm, Norm):
            return None
        mask, padding, is_causal, packing, _, batch_first = attention.visibility
        if mask is not None or is_causal or packing is not None or not batch_first:
            return None
        if first_rate or second_rate or attention.dropout_p or forward.dropout_p:
            return None
        if attention.recorded is not None or forward.activation not in ("relu", "gelu"):
            return None
        if attention[6:] != AttentionBranch(*attention[:6])[6:] or attention.memory is not None:
            return None  # it has a scale, a window or some other option
        if forward.adapters or forward.output_norm or len(forward.weights) != 2:
            return None
        if len(attention.weights) != 2 or first.eps != second.eps:
            return None
        (joint, out), (joint_bias, out_bias) = attention.weights, attention.biases
        (up, down), (up_bias, down_bias) = forward.weights, forward.biases
        if up.size(0) != down.size(1):  # it has a gate
            return None
        projections = (joint, joint_bias, out, out_bias)
        rest = (*first[:2], *second[:2], up, up_bias, down, down_bias)
        for tensor in (*projections, *rest):  # an RMS norm has no bias
            if type(tensor) not in PLAIN_TYPES or tensor.dtype is not x.dtype:
                return None
        if padding is not None and padding.dtype is not torch.bool:
            return None
        options = (forward.activation == "gelu", norm_first, first.eps)
        masks = (padding, None if padding is None else _KEY_PADDING)
        x = fused_encoder_layer(
            x, x.size(2), attention.heads, *projections, *options, *rest, *masks
        )
    # Torch gives NaN if every key is hidden, or if a hidden one is NaN.
    return None if padding is not None and x.sum().isnan() else x
