"""The activation or the gate of a block's node, between its projections."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import load
from .block_options import Options
from .registration import is_last_backward


def activation_forward(
    options: Options, projected: Tensor, bias: Tensor | None, training: bool
) -> tuple[Tensor, tuple[Any, ...]]:
    """The result, and what the backward pass needs. The kernel adds the projection's bias."""
    backend, _, branch, seed = options[:4]
    activation = branch.activation or "identity"
    # GELU's derivative needs the product; ReLU's can be read off the output.
    keeps_product = training and activation not in ("identity", "relu")
    hidden = torch.empty_like(projected) if keeps_product else projected
    bias = None if bias is None else bias.contiguous()
    load(backend).activation_forward(hidden, projected, bias, seed, branch.dropout_p, activation)
    if keeps_product:
        return hidden, (projected, bias)
    return hidden, (hidden if activation == "relu" else None, None)


def activation_backward(
    options: Options, grad_hidden: Tensor, grad_bias: Tensor | None, kept: Sequence[Any]
) -> Tensor:
    backend, _, branch, seed = options[:4]
    grad, activation = torch.empty_like(grad_hidden), branch.activation or "identity"
    load(backend).activation_backward(
        grad, grad_bias, grad_hidden, kept[0], kept[1], seed, branch.dropout_p, activation
    )
    return grad


def _gate_and_up(projected: Sequence[Tensor]) -> Sequence[Tensor]:
    return projected if len(projected) == 2 else projected[0].chunk(2, 1)


def gate_forward(options: Options, projected: Sequence[Tensor], training: bool) -> Tensor:
    backend, _, branch, seed = options[:4]
    gate, up = _gate_and_up(projected)
    hidden = gate if len(projected) == 2 and not training else gate.new_empty(gate.shape)
    load(backend).gated_activation_forward(
        hidden, gate, up, seed, branch.dropout_p, branch.activation or "identity"
    )
    return hidden


def gate_backward(
    options: Options, grad_hidden: Tensor, projected: Sequence[Tensor], wants_hidden: bool
) -> Sequence[Tensor]:
    """The projections' gradients. With `wants_hidden`, forward's result overwrites its gradient."""
    backend, _, branch, seed = options[:4]
    grads = projected if is_last_backward() else list(map(torch.empty_like, projected))
    (grad_gate, grad_up), (gate, up) = _gate_and_up(grads), _gate_and_up(projected)
    load(backend).gated_activation_backward(
        *(grad_gate, grad_up, grad_hidden if wants_hidden else None, grad_hidden, gate, up),
        *(seed, branch.dropout_p, branch.activation or "identity"),
    )
    return grads
