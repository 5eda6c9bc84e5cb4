"""Stock torch with oneDNN's matrix products in its linear layers.

On an AMD core, torch's default library (MKL) runs float32 products at about half of oneDNN's speed.
This contender shows how much of a gain is more than that, which is nearer to an Intel core's.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

NAME = "torch + oneDNN"


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return _linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        input, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        grad_weight = _linear(rows.t(), input.flatten(0, -2).t())
        return (
            _linear(grad, weight.t()),
            grad_weight,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (_Linear.apply if torch.is_grad_enabled() else _linear)(input, weight, bias)


def _conv1d(layer: Any, input: Tensor) -> Tensor:
    """GPT-2's linear layer, whose weight is transposed."""
    return linear(input, layer.weight.t(), layer.bias)


def applies(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and torch.backends.mkl.is_available()


def on_onednn(call: Callable[[], Any]) -> Callable[[], Any]:
    """Replaces `F.linear` during the call, which reaches `nn.MultiheadAttention`'s products too."""

    def run() -> Any:
        with ExitStack() as patches:
            patches.enter_context(mock.patch.object(F, "linear", linear))
            if module := sys.modules.get("transformers.pytorch_utils"):
                patches.enter_context(mock.patch.object(module.Conv1D, "forward", _conv1d))
            # The encoder's fast path calls MKL itself.
            mha = torch.backends.mha
            patches.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            return call()

    return run
