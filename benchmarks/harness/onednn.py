"""Stock torch with oneDNN's matrix products in its linear layers.

On an AMD core, torch's default library (MKL) runs float32 products at about half of oneDNN's speed.
This contender shows how much of a gain is more than that, which is nearer to an Intel core's.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

ONEDNN = "torch + oneDNN"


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


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return (_Linear.apply if torch.is_grad_enabled() else _linear)(input, layer.weight, layer.bias)


def with_onednn(stock: nn.Module, dtype: torch.dtype) -> dict[str, Any]:
    """A copy of the model by the contender's name, or nothing where torch uses no MKL."""
    is_on_a_cpu = next(stock.parameters()).is_cpu
    if dtype != torch.float32 or not (is_on_a_cpu and torch.backends.mkl.is_available()):
        return {}
    model = copy.deepcopy(stock)
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.forward = partial(_forward, layer)
    return {ONEDNN: model}
