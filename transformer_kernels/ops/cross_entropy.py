"""Cross entropy that keeps no log-probabilities: backward works from the logits alone."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import kernels
from ..backends import torch as composed
from ..errors import ArgumentError
from . import autocast, checks, layout, routing
from .registration import (
    Outputs,
    backward_needs_torch,
    differentiable_operator,
    needs_grad,
    operator,
    torch_gradients,
)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """As `torch.nn.functional.cross_entropy`. Class probabilities as `target` run on torch."""
    label_smoothing = checks.probability("label_smoothing", label_smoothing)
    if isinstance(target, Tensor) and target.dtype == torch.uint8:
        target = target.long()  # in a comparison with uint8, an ignore_index of -100 is 156
    args = (weight, size_average, ignore_index, reduce, reduction, label_smoothing)
    if routing.is_small(input) and input.dim() == 2:
        try:
            return F.cross_entropy(
                composed.shield_ignored(input, target, ignore_index), target, *args
            )
        except (RuntimeError, TypeError, ValueError, AttributeError):
            pass  # the checks below name the argument
    checks.floating("input", input)
    checks.tensor("target", target, input)
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    if input.dim() == 0:
        raise ArgumentError("input must have a dimension of classes")
    class_dim = min(1, input.dim() - 1)
    classes = input.size(class_dim)
    options = checked_options(input, classes, weight, reduction, label_smoothing, ignore_index)
    obstacle = loss_obstacle(target, weight, classes)
    backend = routing.choose("cross_entropy", input, weight, obstacle=obstacle)
    if target.is_floating_point() and target.shape == input.shape:
        return F.cross_entropy(
            input, target, weight, None, ignore_index, None, reduction, label_smoothing
        )
    logits = input if input.dim() == 2 else input.movedim(class_dim, -1)
    shape = logits.shape[:-1]
    target = checked_target(target, shape)
    if logits.dim() != 2:
        logits = logits.reshape(math.prod(shape), classes)
    if backend == "torch":
        losses = composed.cross_entropy(logits, target, *options)
    else:
        (losses,) = _forward(backend, needs_grad(logits), logits, target, *options)
    if reduction == "none":
        loss = losses.view(shape)
    else:
        loss = losses.sum()
        if reduction == "mean":
            loss = mean_loss(loss, target, options[0], ignore_index)
    return loss.to(autocast.result_dtype("nll_loss", input, input.dtype))


def checked_options(
    input: Tensor,
    classes: int,
    weight: Tensor | None,
    reduction: str,
    label_smoothing: float,
    ignore_index: int,
) -> tuple[Tensor | None, float, int]:
    """The class weights (at least float32), smoothing and ignored index, as back ends take them."""
    if reduction not in ("none", "mean", "sum"):
        raise ArgumentError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    if weight is not None:
        checks.floating("weight", weight, input)
        checks.shape("weight", weight, (classes,))
        weight = weight.to(torch.promote_types(input.dtype, torch.float32)).contiguous()
    smoothing = checks.probability("label_smoothing", label_smoothing)
    return weight, smoothing, checks.integer("ignore_index", ignore_index)


def checked_target(target: Tensor, shape: torch.Size) -> Tensor:
    """Class indices as a flat int64 tensor."""
    if target.dtype not in (torch.int64, torch.uint8):
        raise ArgumentError(f"target must hold int64 class indices, not {target.dtype}")
    if shape or target.shape != (1,):  # torch takes either form for a single sample
        checks.shape("target", target, shape)
    return target.reshape(-1).long()


def loss_obstacle(target: Tensor, weight: Tensor | None, classes: int) -> str | None:
    if target.is_floating_point():
        return "the kernels take class indices, not probabilities"
    if needs_grad(weight):
        return "the kernels give no gradient to the class weights"
    if classes == 0:
        return "there are no classes"
    return routing.tensor_obstacle(target) if target.dtype == torch.int64 else None


def mean_loss(total: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """As in torch, a mean over no targets is NaN and yet has zero gradients."""
    mass = target != ignore_index
    if weight is not None:  # the clamp leaves reporting a wrong target to the kernel
        mass = weight[target.clamp(0, weight.size(0) - 1)] * mass
    mass = mass.sum()
    return torch.where(mass == 0, 0.0, total) / mass


def _cross_entropy_forward(
    backend: str,
    training: bool,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    label_smoothing: float,
    ignore_index: int,
) -> Outputs:
    losses = layout.empty(target, torch.float32)
    if backend and losses.numel():
        inputs = (logits.contiguous(), target.contiguous(), weight)
        kernels(backend).cross_entropy(losses, None, *inputs, None, label_smoothing, ignore_index)
    return (losses,)


def _cross_entropy_backward(
    backend: str,
    grad_losses: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    label_smoothing: float,
    ignore_index: int,
) -> Outputs:
    grad_logits = layout.empty(logits)
    if backend and target.numel():
        inputs = (logits.contiguous(), target.contiguous(), weight, grad_losses.contiguous())
        kernels(backend).cross_entropy(
            layout.empty(grad_losses), grad_logits, *inputs, label_smoothing, ignore_index
        )
    return (grad_logits,)


def _save(ctx: Any, args: tuple[Any, ...], outputs: Outputs) -> None:
    ctx.options = args[3:]
    ctx.save_for_backward(*args[:3])


def _gradients(ctx: Any, grad_losses: Tensor) -> Outputs:
    logits, *rest = ctx.saved_tensors
    rest += ctx.options
    if backward_needs_torch(grad_losses):
        return torch_gradients(
            lambda x: (composed.cross_entropy(x, *rest),), (logits,), (grad_losses,)
        )
    return _backward(ctx.backend, grad_losses, logits, *rest)


_forward = differentiable_operator(_cross_entropy_forward, _save, _gradients)
_backward = operator(_cross_entropy_backward)
