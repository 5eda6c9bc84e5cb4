"""The gate of SwiGLU and GeGLU feed-forward layers. It keeps only its inputs for backward."""

from typing import Any

import torch
from torch import Tensor

from ..backends import kernels
from ..backends import torch as composed
from ..backends.products import as_matrix
from ..errors import ArgumentError
from . import checks, layout, routing
from .registration import (
    Gradients,
    backward_needs_torch,
    differentiable_operator,
    has_data,
    operator,
    torch_gradients,
)
from .seed import draw_seed
from .signature import once_per_signature

ACTIVATIONS = tuple(composed.ACTIVATIONS)


def gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """`activation(gate) * up`, in one pass. The two may be halves of one projection.

    `activation` is "silu", "gelu" (the exact one, with erf), "gelu_tanh", "relu" or "identity".
    """
    return gated_activation_with_dropout(gate, up, activation, 0.0)


def gated_activation_with_dropout(
    gate: Tensor, up: Tensor, activation: str, dropout_p: float
) -> Tensor:
    """For the module layer: T5 drops elements of the product."""
    route, promoted = _plan((gate, up), activation, dropout_p != 0.0)
    if gate.is_nested:
        return composed.gated_activation(gate, up, None, dropout_p, activation)
    checks.shape("up", up, gate.shape)
    backend, seed = route.at(gate.numel()), draw_seed(dropout_p, gate) if dropout_p else None
    if promoted:
        gate, up = gate.to(promoted), up.to(promoted)
    if backend == "torch":
        return composed.gated_activation(gate, up, seed, dropout_p, activation)
    return _forward(backend, route.training, gate, up, seed, dropout_p, activation)


@once_per_signature
def _plan(
    gate: Tensor, up: Tensor, activation: str, has_dropout: bool
) -> tuple[routing.Route, torch.dtype | None]:
    """The route, and the dtype that the inputs promote to if theirs differ."""
    checks.floating("gate", gate)
    checks.floating("up", up, gate)
    if activation not in ACTIVATIONS:
        raise ArgumentError(f"activation must be one of {ACTIVATIONS}, not {activation!r}")
    promoted = None if gate.dtype == up.dtype else torch.promote_types(gate.dtype, up.dtype)
    rival = None if has_dropout else "gated_activation"
    return routing.route("gated_activation", gate, up, rival=rival, dtype=promoted), promoted


def _rows(tensor: Tensor) -> Tensor:
    """A view, wherever the leading dimensions can be merged."""
    return layout.unit_stride(as_matrix(tensor) if tensor.dim() else tensor.view(1, 1))


def gated_activation_forward(
    backend: str,
    training: bool,
    gate: Tensor,
    up: Tensor,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
) -> Tensor:
    out = layout.empty(gate)
    if has_data(out):
        kernels(backend).gated_activation_forward(
            _rows(out), _rows(gate), _rows(up), seed, dropout_p, activation
        )
    return out


def gated_activation_backward(
    backend: str,
    grad_out: Tensor,
    gate: Tensor,
    up: Tensor,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
) -> tuple[Tensor, Tensor]:
    grad_gate, grad_up = layout.empty(gate), layout.empty(up)
    if has_data(grad_gate):
        inputs = _rows(grad_out), _rows(gate), _rows(up)
        kernels(backend).gated_activation_backward(
            _rows(grad_gate), _rows(grad_up), None, *inputs, seed, dropout_p, activation
        )
    return grad_gate, grad_up


def _save(ctx: Any, args: Any, out: Tensor) -> None:
    ctx.options = args.dropout_p, args.activation
    ctx.save_for_backward(args.gate, args.up, args.seed)


def _gradients(ctx: Any, wanted: Any, grad_out: Tensor) -> Gradients:
    gate, up, seed = ctx.saved_tensors
    if backward_needs_torch(grad_out):
        return torch_gradients(
            lambda gate, up: (composed.gated_activation(gate, up, seed, *ctx.options),),
            (grad_out,),
            gate=gate,
            up=up,
        )
    grad_gate, grad_up = _backward(ctx.backend, grad_out, gate, up, seed, *ctx.options)
    return {"gate": grad_gate, "up": grad_up}


_forward = differentiable_operator(gated_activation_forward, _save, _gradients)
_backward = operator(gated_activation_backward)
