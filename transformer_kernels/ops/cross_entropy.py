"""Cross entropy that keeps no log-probabilities: backward works from the logits alone."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function_unary

from ..backends import kernels
from ..backends import torch as composed
from ..backends.torch_internals import legacy_reduction
from ..errors import ArgumentError
from . import autocast, checks, layout, routing
from .registration import (
    Gradients,
    backward_needs_torch,
    differentiable_operator,
    has_data,
    operator,
    torch_gradients,
)
from .signature import once_per_signature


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
    if type(input) not in routing.PLAIN_TYPES and has_torch_function_unary(input):
        # A subclass, such as lazy logits, may have its own way with this very call.
        return F.cross_entropy(
            input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
        )
    route, dtype = _plan((input, target, weight))
    if size_average is not None or reduce is not None:
        reduction = legacy_reduction(size_average, reduce)
    sizes = input.shape
    if not sizes:
        raise ArgumentError("input must have a dimension of classes")
    class_dim = min(1, len(sizes) - 1)
    classes = sizes[class_dim]
    class_weight, label_smoothing, ignore_index = options = checked_options(
        input, classes, weight, reduction, label_smoothing, ignore_index
    )
    backend = route.at(input.numel()) if classes else without_classes("cross_entropy", input)
    if target.is_floating_point() and target.shape == sizes:
        return F.cross_entropy(
            input, target, weight, None, ignore_index, None, reduction, label_smoothing
        )
    logits = input if len(sizes) == 2 else input.movedim(class_dim, -1)
    shape = (sizes[0],) if len(sizes) == 2 else logits.shape[:-1]
    target = checked_target(target, shape)
    if len(sizes) != 2:
        logits = logits.reshape(math.prod(shape), classes)
    elif backend != route.backend and (weight is None or weight.dtype == input.dtype):
        logits = composed.shield_ignored(input, target, ignore_index)  # torch's own loss is faster
        return F.cross_entropy(
            logits, target, weight, None, ignore_index, None, reduction, label_smoothing
        )
    if backend == "torch":
        losses = composed.cross_entropy(logits, target, *options)
    else:
        losses = _forward(backend, route.training, logits, target, *options)
    if reduction == "none":
        loss = losses.view(shape)
    else:
        loss = losses.sum()
        if reduction == "mean":
            loss = mean_loss(loss, target, class_weight, ignore_index)
    return loss.to(dtype)


@once_per_signature
def _plan(
    input: Tensor, target: Tensor, weight: Tensor | None
) -> tuple[routing.Route, torch.dtype]:
    """The route, and the result's dtype."""
    checks.floating("input", input)
    checks.tensor("target", target, input)
    checks.optional_floating(input, weight=weight)
    obstacle = loss_obstacle(target, weight)
    route = routing.route("cross_entropy", input, obstacle=obstacle, rival="cross_entropy")
    return route, autocast.result_dtype("nll_loss", input, input.dtype)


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
        checks.shape("weight", weight, (classes,))
        weight = weight.to(torch.promote_types(input.dtype, torch.float32)).contiguous()
    smoothing = checks.probability("label_smoothing", label_smoothing)
    return weight, smoothing, checks.integer("ignore_index", ignore_index)


def checked_target(target: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Class indices as a flat int64 tensor."""
    if target.dtype not in (torch.int64, torch.uint8):
        raise ArgumentError(f"target must hold int64 class indices, not {target.dtype}")
    if shape or target.shape != (1,):  # torch takes either form for a single sample
        checks.shape("target", target, shape)
    # In a comparison with uint8, an ignore_index of -100 is 156.
    flat = target if len(shape) == 1 else target.reshape(-1)
    return flat if flat.dtype == torch.int64 else flat.long()


def loss_obstacle(target: Tensor, weight: Tensor | None) -> str | None:
    if target.is_floating_point():
        return "the kernels take class indices, not probabilities"
    if routing.needs_grad(weight):
        return "the kernels give no gradient to the class weights"
    # The kernels get copies of a uint8 target and of float64 class weights.
    weight = None if weight is None or weight.dtype == torch.float64 else weight
    return routing.tensor_obstacle(target if target.dtype == torch.int64 else None, weight)


def without_classes(op: str, input: Tensor) -> str:
    return routing.choose(op, input, obstacle="there are no classes")


def mean_loss(total: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """As in torch, a mean over no targets is NaN and yet has zero gradients."""
    mass = target != ignore_index
    if weight is not None:  # the clamp leaves reporting a wrong target to the kernel
        mass = weight[target.clamp(0, weight.size(0) - 1)] * mass
    mass = mass.sum()
    return torch.where(mass == 0, 0.0, total) / mass


def cross_entropy_forward(
    backend: str,
    training: bool,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    label_smoothing: float,
    ignore_index: int,
) -> Tensor:
    losses = layout.empty(target, torch.float32)
    if has_data(losses):
        inputs = (logits.contiguous(), target.contiguous(), weight)
        kernels(backend).cross_entropy(
            losses, None, *inputs, None, label_smoothing, ignore_index, 0.0
        )
    return losses


def cross_entropy_backward(
    backend: str,
    grad_losses: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    label_smoothing: float,
    ignore_index: int,
) -> Tensor:
    grad_logits = layout.empty(logits)
    if has_data(grad_logits):
        inputs = (logits.contiguous(), target.contiguous(), weight, grad_losses.contiguous())
        kernels(backend).cross_entropy(
            layout.empty(grad_losses), grad_logits, *inputs, label_smoothing, ignore_index, 0.0
        )
    return grad_logits


def _save(ctx: Any, args: Any, losses: Tensor) -> None:
    ctx.options = args.label_smoothing, args.ignore_index
    ctx.save_for_backward(args.logits, args.target, args.weight)


def _gradients(ctx: Any, wanted: Any, grad_losses: Tensor) -> Gradients:
    logits, target, weight = ctx.saved_tensors
    if backward_needs_torch(grad_losses):
        return torch_gradients(
            lambda logits: (composed.cross_entropy(logits, target, weight, *ctx.options),),
            (grad_losses,),
            logits=logits,
        )
    return {"logits": _backward(ctx.backend, grad_losses, logits, target, weight, *ctx.options)}


_forward = differentiable_operator(cross_entropy_forward, _save, _gradients)
_backward = operator(cross_entropy_backward)
