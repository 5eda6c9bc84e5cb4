"""An output projection and its cross entropy, a chunk of rows at a time."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import kernels, products
from ..backends import torch as composed
from ..errors import ArgumentError
from . import autocast, checks, layout, routing
from .cross_entropy import (
    checked_options,
    checked_target,
    cross_entropy,
    loss_obstacle,
    mean_loss,
    without_classes,
)
from .linear import check_operands, check_shapes, linear
from .registration import (
    Gradients,
    backward_needs_torch,
    differentiable_operator,
    has_data,
    is_last_backward,
    operator,
    torch_gradients,
)
from .signature import once_per_signature

# Each chunk reads the weight twice and rewrites its gradient, which fewer rows do not repay.
_FEWEST_ROWS = 256
_CHUNKS = 4
_MOST_LOGITS = {"cpu": 2**23, "cuda": 2**27}  # a CPU's chunk should stay in its last-level cache


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)` without all the logits.

    `input` is (..., in_features) and `target` holds a class for each of its rows. Class
    probabilities, and a `linear_weight` of more than two dimensions, work but form the logits.
    Torch's `options` tune its own chunks, and have no effect here.
    """
    route, dtype = _plan((input, linear_weight, linear_bias, target, weight))
    if target.is_floating_point() and ignore_index is not None:
        raise ArgumentError("ignore_index cannot be given when target holds probabilities")
    ignore_index = -100 if ignore_index is None else ignore_index
    if target.is_floating_point() or linear_weight.dim() > 2:
        flat_bias = None if linear_bias is None else linear_bias.flatten()
        logits = linear(input, linear_weight.flatten(0, -2), flat_bias)
        logits = logits.unflatten(-1, linear_weight.shape[:-1])
        return cross_entropy(
            logits, target, weight, None, ignore_index, None, reduction, label_smoothing
        )

    bias = check_shapes(input, linear_weight, linear_bias, prefix="linear_")
    input, matrix, bias = autocast.lowered(input, linear_weight, bias)
    classes, shape = matrix.size(0), input.shape[:-1]
    terms = checked_options(input, classes, weight, reduction, label_smoothing, ignore_index)
    backend = route.backend if classes else without_classes("linear_cross_entropy", input)
    rows, target = input.reshape(math.prod(shape), input.size(-1)), checked_target(target, shape)
    summed = reduction != "none"
    if summed and backend == "cpp" and not torch.compiler.is_compiling():
        counted = (target != ignore_index).nonzero()[:, 0]  # on a GPU this would sync
        if counted.size(0) < target.size(0):
            rows, target = rows.index_select(0, counted), target[counted]
    if backend == "torch":
        loss = _composed(rows, matrix, bias, target, *terms, summed)
    else:
        # Float16 gradients underflow if they are rounded before a loss scale reaches them.
        is_early = summed and rows.dtype != torch.float16
        wants = [is_early and routing.needs_grad(tensor) for tensor in (rows, matrix, bias)]
        operands = (rows, matrix, bias, target)
        loss = _forward(backend, route.training, *operands, *terms, summed, *wants)[0]
    if reduction == "mean":
        loss = mean_loss(loss, target, terms[0], ignore_index)
    return loss.to(dtype) if summed else loss.to(dtype).view(shape)


@once_per_signature
def _plan(
    input: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None
) -> tuple[routing.Route, torch.dtype]:
    """The route, and the result's dtype."""
    checks.floating("input", input)
    dtype, _ = check_operands(input, matrix, bias, prefix="linear_")
    checks.tensor("target", target, input)
    checks.optional_floating(input, weight=weight)
    # With probabilities, `linear` and `cross_entropy` each find their own route.
    obstacle = None if target.is_floating_point() else loss_obstacle(target, weight)
    route = routing.route("linear_cross_entropy", input, matrix, bias, obstacle=obstacle)
    return route, autocast.result_dtype("nll_loss", input, dtype)


def _composed(
    input: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    label_smoothing: float,
    ignore_index: int,
    summed: bool,
) -> Tensor:
    logits = F.linear(input, matrix, bias)
    losses = composed.cross_entropy(logits, target, weight, label_smoothing, ignore_index)
    return losses.sum() if summed else losses


def linear_cross_entropy_rows(
    backend: str,
    grad_losses: Tensor | None,
    input: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    label_smoothing: float,
    ignore_index: int,
    wants_input: bool,
    wants_matrix: bool,
    wants_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Each row's loss and, given `grad_losses`, its gradients; the parameters' in float32."""
    rows, classes = input.size(0), matrix.size(0)
    losses = layout.empty(target, torch.float32)
    grad_input = layout.empty(input) if wants_input else None
    grad_matrix = losses.new_zeros(matrix.shape) if wants_matrix else None
    grad_bias = losses.new_zeros(classes) if wants_bias else None
    if not has_data(losses):
        return losses, grad_input, grad_matrix, grad_bias
    step = max(_FEWEST_ROWS, min(rows // _CHUNKS, _MOST_LOGITS[input.device.type] // classes))
    step = math.ceil(rows / math.ceil(rows / step))
    target, grad_losses = target.contiguous(), layout.contiguous(grad_losses)
    scratch = input.new_empty((step, classes))
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        logits = products.product(backend, input[chunk], matrix.t(), bias, scratch[: rows - start])
        grad_logits, upstream = (
            (None, None) if grad_losses is None else (logits, grad_losses[chunk])
        )
        inputs = (logits, target[chunk], weight, upstream, label_smoothing, ignore_index)
        kernels(backend).cross_entropy(losses[chunk], grad_logits, *inputs)
        if grad_input is not None:
            products.product(backend, logits, matrix, out=grad_input[chunk])
        if grad_matrix is not None:
            products.add_product(backend, grad_matrix, logits.t(), input[chunk])
        if grad_bias is not None:
            grad_bias += logits.sum(0, dtype=torch.float32)
    return losses, grad_input, grad_matrix, grad_bias


def linear_cross_entropy_forward(
    backend: str,
    training: bool,
    input: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    label_smoothing: float,
    ignore_index: int,
    summed: bool,
    wants_input: bool,
    wants_matrix: bool,
    wants_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """A sum's gradients are known up to one factor, so they are taken while the logits exist."""
    wants = (wants_input, wants_matrix, wants_bias)
    ones = torch.ones_like(target, dtype=torch.float32) if any(wants) else None
    losses, grad_input, grad_matrix, grad_bias = linear_cross_entropy_rows(
        backend, ones, input, matrix, bias, target, weight, label_smoothing, ignore_index, *wants
    )
    return losses.sum() if summed else losses, grad_input, grad_matrix, grad_bias


def _save(ctx: Any, args: Any, outputs: tuple[Tensor | None, ...]) -> None:
    _, *grads = outputs
    ctx.options, ctx.summed = (args.label_smoothing, args.ignore_index), args.summed
    ctx.mark_non_differentiable(*(grad for grad in grads if grad is not None))
    ctx.save_for_backward(args.input, args.matrix, args.bias, args.target, args.weight, *grads)


def _gradients(ctx: Any, wanted: Any, grad_loss: Tensor, *_: None) -> Gradients:
    input, matrix, bias, target, weight, *grads = ctx.saved_tensors
    label_smoothing, ignore_index = ctx.options
    terms = (target, weight, label_smoothing, ignore_index)
    if backward_needs_torch(grad_loss):
        return torch_gradients(
            lambda input, matrix, bias: (_composed(input, matrix, bias, *terms, ctx.summed),),
            (grad_loss,),
            input=input,
            matrix=matrix,
            bias=bias,
        )
    if any(grad is not None for grad in grads):
        scale = Tensor.mul_ if is_last_backward() else Tensor.mul
        grads = [None if grad is None else scale(grad, grad_loss) for grad in grads]
    else:
        grad_losses = grad_loss.expand(input.size(0))
        wants = wanted.input, wanted.matrix, wanted.bias
        grads = list(_rows(ctx.backend, grad_losses, input, matrix, bias, *terms, *wants)[1:])
    return dict(zip(("input", "matrix", "bias"), grads, strict=True))


_forward = differentiable_operator(linear_cross_entropy_forward, _save, _gradients)
_rows = operator(linear_cross_entropy_rows)
