"""A layer as a chain of residual branches, with each dropout, addition and norm fused.

A child is fused only while it is stock. Otherwise it is called, just where torch would call it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from .drop_in import is_stock

Branch = Callable[[Tensor], tuple[Tensor, float]]
"""Returns its output, and the rate of the dropout that is still to be applied to that."""


def deferring(dropout: nn.Module, x: Tensor) -> tuple[Tensor, float]:
    if is_stock(dropout, nn.Dropout):
        return x, dropout.p if dropout.training else 0.0  # type: ignore[return-value]
    return dropout(x), 0.0


def activation_name(activation: Any) -> str | None:
    """The name by which `ops.linear` knows it, if it does."""
    if activation is F.relu or is_stock(activation, nn.ReLU):
        return "relu"
    if activation is F.gelu:
        return "gelu"
    if is_stock(activation, nn.GELU):
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    return None


def feed_forward(layer: Any, x: Tensor) -> Tensor:
    first, dropout, name = layer.linear1, layer.dropout, activation_name(layer.activation)
    if name and is_stock(first, nn.Linear) and is_stock(dropout, nn.Dropout):
        rate = deferring(dropout, x)[1]
        hidden = ops.linear(x, first.weight, first.bias, activation=name, dropout_p=rate)
    else:
        hidden = ops.dropout(*deferring(dropout, layer.activation(first(x))))
    return layer.linear2(hidden)


def _add_and_norm(
    branch: Tensor, rate: float, x: Tensor, norm: Any, return_sum: bool
) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum if asked for."""
    if not is_stock(norm, nn.LayerNorm) or norm.normalized_shape != x.shape[-1:]:
        total = x + ops.dropout(branch, rate)
        return norm(total), total
    args = (branch, x, norm.weight, norm.bias, norm.eps)
    if return_sum:
        return ops.add_layer_norm(*args, dropout_p=rate, return_sum=True)
    return ops.add_layer_norm(*args, dropout_p=rate), x


def run_branches(
    x: Tensor, branches: Sequence[Branch], norms: Sequence[nn.Module], norm_first: bool
) -> Tensor:
    if not norm_first:
        for branch, norm in zip(branches, norms, strict=True):
            x = _add_and_norm(*branch(x), x, norm, return_sum=False)[0]
        return x
    normed = norms[0](x)
    for branch, next_norm in zip(branches[:-1], norms[1:], strict=True):
        normed, x = _add_and_norm(*branch(normed), x, next_norm, return_sum=True)
    return x + ops.dropout(*branches[-1](normed))
