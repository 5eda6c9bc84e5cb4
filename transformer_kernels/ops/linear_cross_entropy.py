"""An output projection and its cross entropy, a chunk of rows at a time."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import kernels, products, thread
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
from .score_options import checked_softcap
from .signature import once_per_signature

_CHUNKS = 4
_MOST_LOGITS = {"cpu": 2**23, "cuda": 2**28}  # a CPU's chunk should stay in its last-level cache
# Each chunk reads the weight twice and rewrites its gradient, which too few rows do not repay: on
# an H100 that traffic takes as long as the products of 400 rows. Within these bounds a chunk has at
# least `in_features` rows, which makes its logits as large as the weight.
_FEWEST_ROWS = {"cpu": (256, 512), "cuda": (512, 2048)}
# Finding the ignored rows makes the host wait for a GPU, which fewer multiplications do not repay.
_WORTH_A_SYNC = 2**35
# cuBLAS's fastest 16-bit products need rows that start on 16 bytes, which those of GPT-2's 50,257
# logits do not. So classes of zeros are added, where there are enough rows to repay the copy.
_ALIGNMENT, _WORTH_ALIGNING = 8, 256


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
    softcap: float | None = None,
    options: object = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)` without all the logits.

    `input` is (..., in_features) and `target` holds a class for each of its rows. Class
    probabilities, and a `linear_weight` of more than two dimensions, work but form the logits.
    With `softcap`, the logits are `softcap * tanh(logits / softcap)`. Torch's `options` tune its
    own chunks, and have no effect here.
    """
    terms = (weight, reduction, ignore_index, label_smoothing, softcap)
    return projected_loss(input, linear_weight, linear_bias, target, *terms)


def projected_loss(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float,
    softcap: float | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`linear_cross_entropy`. With class indices, the float32 loss is rounded only to `dtype`."""
    route, usual_dtype = _plan((input, linear_weight, linear_bias, target, weight))
    dtype = dtype or usual_dtype
    softcap = 0.0 if softcap is None else checked_softcap(softcap)
    if target.is_floating_point() and ignore_index is not None:
        raise ArgumentError("ignore_index cannot be given when target holds probabilities")
    ignore_index = -100 if ignore_index is None else ignore_index
    if target.is_floating_point() or linear_weight.dim() > 2:
        flat_bias = None if linear_bias is None else linear_bias.flatten()
        logits = linear(input, linear_weight.flatten(0, -2), flat_bias)
        logits = _capped(logits, softcap).unflatten(-1, linear_weight.shape[:-1])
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
    if summed and backend != "torch" and _may_drop_rows(rows, classes):
        counted = (target != ignore_index).nonzero()[:, 0]
        if counted.size(0) < target.size(0):
            rows, target = rows.index_select(0, counted), target[counted]
    if backend == "torch":
        loss = _composed(rows, matrix, bias, target, *terms, softcap, summed)
    else:
        # Float16 gradients underflow if they are rounded before a loss scale reaches them.
        is_early = summed and rows.dtype != torch.float16
        wants = [is_early and routing.needs_grad(tensor) for tensor in (rows, matrix, bias)]
        operands = (rows, matrix, bias, target)
        loss = _forward(backend, route.training, *operands, *terms, softcap, summed, *wants)[0]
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


def _may_drop_rows(rows: Tensor, classes: int) -> bool:
    if not composed.is_eager(rows):
        return False
    return rows.is_cpu or (rows.numel() * classes >= _WORTH_A_SYNC and not thread.is_capturing)


def _capped(logits: Tensor, softcap: float) -> Tensor:
    return torch.tanh(logits / softcap) * softcap if softcap else logits


def _chunk_rows(input: Tensor, classes: int, wants_matrix: bool) -> int:
    (rows, width), (low, high) = input.shape, _FEWEST_ROWS[input.device.type]
    step = min(rows // _CHUNKS, _MOST_LOGITS[input.device.type] // classes)
    step = max(step, low, min(width, high))
    # A lone chunk needs no float32 sum, which is as large as 2 * width rows of 16-bit logits.
    if wants_matrix and input.dtype != torch.float32 and rows <= step + 2 * width:
        return rows
    return math.ceil(rows / math.ceil(rows / step))


def _composed(
    input: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    label_smoothing: float,
    ignore_index: int,
    softcap: float,
    summed: bool,
) -> Tensor:
    logits = _capped(F.linear(input, matrix, bias), softcap)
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
    softcap: float,
    wants_input: bool,
    wants_matrix: bool,
    wants_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Each row's loss and, given `grad_losses`, its gradients; the bias's in float32."""
    rows, classes = input.size(0), matrix.size(0)
    losses = layout.empty(target, torch.float32)
    grad_input = layout.empty(input) if wants_input else None
    grad_bias = losses.new_zeros(classes) if wants_bias else None
    if not has_data(losses):
        zeros = input.new_zeros(matrix.shape) if wants_matrix else None
        return losses, grad_input, zeros, grad_bias
    step = _chunk_rows(input, classes, wants_matrix)
    is_16_bit = input.dtype != torch.float32
    if backend == "triton" and is_16_bit and rows >= _WORTH_ALIGNING and classes % _ALIGNMENT:
        gap = -classes % _ALIGNMENT
        matrix, bias = (
            F.pad(matrix, (0, 0, 0, gap)),
            None if bias is None else F.pad(bias, (0, gap)),
        )
    sum_dtype = input.dtype if step == rows else torch.float32
    grad_matrix = input.new_empty(matrix.shape, dtype=sum_dtype) if wants_matrix else None
    target, grad_losses = target.contiguous(), layout.contiguous(grad_losses)
    scratch = input.new_empty((step, matrix.size(0)))
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        logits = products.product(backend, input[chunk], matrix.t(), bias, scratch[: rows - start])
        real = logits[:, :classes]  # the rest stay zero, which is also their gradient
        grad_logits, upstream = (None, None) if grad_losses is None else (real, grad_losses[chunk])
        inputs = (real, target[chunk], weight, upstream, label_smoothing, ignore_index, softcap)
        kernels(backend).cross_entropy(losses[chunk], grad_logits, *inputs)
        if grad_input is not None:
            products.product(backend, logits, matrix, out=grad_input[chunk])
        if grad_matrix is not None:
            write = products.add_product if start else products.wide_product
            write(backend, grad_matrix, logits.t(), input[chunk])
        if grad_bias is not None:
            grad_bias += real.sum(0, dtype=torch.float32)
    del scratch, logits, real, grad_logits, inputs, matrix  # before the cast takes its own memory
    if grad_matrix is not None:
        # A view would keep autograd from adding a tied embedding's gradient in place.
        grad_matrix = (grad_matrix if len(grad_matrix) == classes else grad_matrix[:classes]).to(
            input.dtype
        )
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
    softcap: float,
    summed: bool,
    wants_input: bool,
    wants_matrix: bool,
    wants_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """A sum's gradients are known up to one factor, so they are taken while the logits exist."""
    wants = (wants_input, wants_matrix, wants_bias)
    ones = torch.ones_like(target, dtype=torch.float32) if any(wants) else None
    terms = (target, weight, label_smoothing, ignore_index, softcap)
    losses, grad_input, grad_matrix, grad_bias = linear_cross_entropy_rows(
        backend, ones, input, matrix, bias, *terms, *wants
    )
    return losses.sum() if summed else losses, grad_input, grad_matrix, grad_bias


def _save(ctx: Any, args: Any, outputs: tuple[Tensor | None, ...]) -> None:
    _, *grads = outputs
    ctx.options, ctx.summed = (args.label_smoothing, args.ignore_index, args.softcap), args.summed
    ctx.mark_non_differentiable(*(grad for grad in grads if grad is not None))
    ctx.save_for_backward(args.input, args.matrix, args.bias, args.target, args.weight, *grads)


def _gradients(ctx: Any, wanted: Any, grad_loss: Tensor, *_: None) -> Gradients:
    input, matrix, bias, target, weight, *grads = ctx.saved_tensors
    label_smoothing, ignore_index, softcap = ctx.options
    terms = (target, weight, label_smoothing, ignore_index, softcap)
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
