"""Logits that are computed only if something reads them.

`LazyLogits` has a shape, a dtype and a place in the autograd graph, but no values. Views, casts, a
bias and a soft cap give more lazy logits, and `F.cross_entropy` of those is the fused loss. Any
other op computes the values, below autograd, so its result and gradients are the stock ones.
"""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..backends import torch_internals
from ..backends.products import as_matrix
from ..ops import autocast, routing
from ..ops.linear_cross_entropy import projected_loss
from ..ops.registration import is_last_backward, torch_gradients

aten = torch.ops.aten

_STALE = (
    "these logits are computed when first read, and the weight of the model's output layer has "
    "changed since its forward pass. Read them before the change (`logits.detach()` is enough), "
    "or call the model without `labels`"
)
# These reach a tensor's memory without an op, or are how a caller says that it keeps the values.
_READERS = {
    Tensor.__array__,
    Tensor.__deepcopy__,
    Tensor.__dlpack__,
    Tensor.__reduce_ex__,
    Tensor.__repr__,
    Tensor.data.__get__,  # type: ignore[attr-defined]
    Tensor.data_ptr,
    Tensor.detach,
    Tensor.is_shared,
    Tensor.numpy,
    Tensor.share_memory_,
    Tensor.storage,
    Tensor.tolist,
    Tensor.untyped_storage,
}
# Inference mode hands these over whole, and other modes as the views and copies that they make.
_COMPOSITES = (aten.to, aten.reshape, aten.flatten, aten.contiguous)


class Projection:
    """One call of an output layer: what its logits are computed from, and who has looked."""

    def __init__(self, input: Tensor, weight: Tensor, bias: Tensor | None, is_shared: bool) -> None:
        """`is_shared` says that others may write to `weight`."""
        self.input, self.weight = input.detach(), weight.detach()
        self.bias = None if bias is None else bias.detach()
        # Fused optimizers and writes through `.data` leave the version counter as it was.
        self.checksum = _checksum(self.weight) if is_shared else None
        self.is_shared = is_shared
        self.is_captured = input.is_cuda and torch.cuda.is_current_stream_capturing()
        self.may_fuse = self.may_sync = True
        self.is_fused = False
        self.is_watched = False  # someone wants the gradient of the logits themselves

    def logits(self) -> Tensor:
        if self.checksum is not None:
            is_same = (self.checksum == _checksum(self.weight)).all()
            if self.input.is_cuda and torch.cuda.is_current_stream_capturing():
                torch_internals.assert_async(is_same, _STALE)
            elif not is_same:
                raise RuntimeError(_STALE)
        return ops.linear(self.input, self.weight, self.bias)

    def copy_weight(self) -> None:
        if self.is_shared:
            self.weight, self.is_shared = self.weight.clone(), False


def _checksum(weight: Tensor) -> Tensor:
    """Each row's bits, summed as integers, so that neither order nor rounding matters."""
    dtype = torch.int32 if weight.element_size() == 4 else torch.int16
    return weight.view(dtype).sum(1, dtype=dtype)


class _Values:
    """The memory that lazy logits share with their views."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self.compute, self.is_inference = compute, torch.is_inference_mode_enabled()
        self.tensor: Tensor | None = None

    def get(self, keep: bool) -> Tensor:
        if self.tensor is not None:
            return self.tensor
        with (
            torch.inference_mode(self.is_inference),
            torch.no_grad(),
            torch_internals.autocast_disabled(),
        ):
            tensor = self.compute()
        self.tensor = tensor if keep else None
        return tensor


@dataclasses.dataclass(frozen=True)
class _Formula:
    """`steps(input @ weight.T + sum(biases))`, of tensors in the autograd graph."""

    input: Tensor
    weight: Tensor
    biases: tuple[Tensor, ...]
    has_grad: bool
    steps: tuple[tuple[Any, ...], ...] = ()

    def softcap(self) -> float | None:
        """The cap, if the steps are exactly a soft cap."""
        cap = self.steps[0][-1] if self.steps else None
        capping = ((aten.div.Tensor, cap), (aten.tanh.default,), (aten.mul.Tensor, cap))
        return cap if self.steps == capping and cap is not None and 0 < cap < math.inf else None


class LazyLogits(Tensor):
    projection: Projection
    source: _Values
    formula: _Formula | None

    @staticmethod
    def __new__(
        cls: Any, like: Tensor, projection: Projection, source: _Values, formula: _Formula | None
    ) -> "LazyLogits":
        """`like` gives the shape and the dtype."""
        with torch.inference_mode(source.is_inference):
            self = torch_internals.wrapper_subclass(
                cls, like.shape, dtype=like.dtype, device=projection.input.device
            )
        torch_internals.forbid_data_pointer(self)  # native code gets an error, and not null
        self.projection, self.source, self.formula = projection, source, formula
        return self

    # Dynamo warns of a builtin method on a tensor that it cannot trace, but not of these.
    float = torch.compiler.disable(lambda *args, **kwargs: Tensor.float(*args, **kwargs))
    size = torch.compiler.disable(lambda *args, **kwargs: Tensor.size(*args, **kwargs))
    view = torch.compiler.disable(lambda *args, **kwargs: Tensor.view(*args, **kwargs))

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_internals.subclass_functions_disabled():
            if func is F.cross_entropy and (loss := _fused_loss(*args, **kwargs)) is not None:
                return loss
            if func in _READERS and isinstance(args[0], LazyLogits):
                values = _read(args[0]).requires_grad_(args[0].requires_grad)
                return func(values, *args[1:], **kwargs)
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                return _set_data(*args)
            if _watches_gradient(func, args, kwargs):
                torch_internals.map_only(LazyLogits, _watch, (args, kwargs))
            return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, LazyLogits):
            if func.overloadpacket in _COMPOSITES:
                return func.decompose(*args, **kwargs)
            if torch.Tag.inplace_view in func.tags:  # only the sizes and strides change
                _read(first, is_written=True)
                with torch_internals.dispatch_disabled():
                    return func(*args, **kwargs)
            if (
                first.source.tensor is None
                and (lazy := _deferred(func, *args, **kwargs)) is not None
            ):
                return lazy
        is_written = torch_internals.writes_to_an_argument(func)
        args, kwargs = torch_internals.map_only(
            LazyLogits, lambda logits: _read(logits, is_written), (args, kwargs)
        )
        return func(*args, **kwargs)


def lazy_linear(input: Tensor, weight: Tensor, bias: Tensor | None, is_lent: bool) -> LazyLogits:
    """`F.linear`, put off. `is_lent` says that `weight`'s memory may soon be taken back."""
    input, matrix, bias = autocast.lowered(input, weight, bias)
    input, bias = input.clone(), None if bias is None else bias.clone()
    has_grad = torch.is_grad_enabled()
    # With no backward pass to come, this is the last chance to copy before training goes on.
    copies = matrix is weight and (is_lent or (weight.requires_grad and not has_grad))
    kept = matrix.detach().clone() if copies else matrix
    projection = Projection(input, kept, bias, is_shared=kept is weight)
    formula = _Formula(input, matrix, () if bias is None else (bias,), has_grad)
    return _Linear.apply(input, matrix, bias, projection, formula)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        projection: Projection,
        formula: _Formula,
    ) -> LazyLogits:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(input, weight)
        like = input.new_empty((*input.shape[:-1], weight.size(0)), device="meta")
        return LazyLogits(like, projection, _Values(projection.logits), formula)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        (input, weight), wanted, rows = ctx.saved_tensors, ctx.needs_input_grad, as_matrix(grad)
        return (
            ops.linear(grad, weight.t()) if wanted[0] else None,
            ops.linear(rows.t(), as_matrix(input).t()) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
            None,
            None,
        )


def _read(logits: LazyLogits, is_written: bool = False) -> Tensor:
    """The values. A CUDA graph's replay renews their input, so there they are not kept."""
    values = logits.source.get(keep=is_written or not logits.projection.is_captured)
    return values.as_strided(logits.shape, logits.stride(), logits.storage_offset())


def _set_data(tensor: LazyLogits, data: Tensor) -> None:
    values = _Values(data.detach().clone(memory_format=torch.contiguous_format).detach)
    values.get(keep=True)
    tensor.data = LazyLogits(data, tensor.projection, values, None)
    tensor.source = values


def _deferred(func: Any, logits: LazyLogits, *args: Any, **kwargs: Any) -> LazyLogits | None:
    """The op's result, if it can wait too."""
    shape, formula, source = logits.shape, logits.formula, logits.source
    if formula is not None and formula.has_grad != torch.is_grad_enabled():
        formula = None  # autograd does not follow this op, and the fused loss would
    like = torch.empty(shape, dtype=logits.dtype, device="meta")
    if func is aten.detach.default:
        return LazyLogits(like, logits.projection, source, None)
    if func is aten.view.default:
        like = like.view(*args)
        keeps_classes = like.shape[-1:] == shape[-1:]
        return LazyLogits(like, logits.projection, source, formula if keeps_classes else None)

    if func is aten.clone.default and not kwargs:
        pass
    elif func is aten._to_copy.default and kwargs == {"dtype": torch.float32}:
        like = like.float()
    elif func is aten.add.Tensor and not kwargs and _is_bias(args[0], logits):
        like = like.to(torch.promote_types(like.dtype, args[0].dtype))
        if formula is not None and not formula.steps:
            formula = dataclasses.replace(formula, biases=(*formula.biases, args[0]))
        else:
            formula = None
        args = (args[0].detach().clone(),)
    elif func is aten.tanh.default or (
        func in (aten.div.Tensor, aten.mul.Tensor) and type(args[0]) in (int, float)
    ):
        formula = formula and dataclasses.replace(formula, steps=(*formula.steps, (func, *args)))
    else:
        return None
    # Computed afresh, since `logits` may be written to before this result is read.
    compute = source.compute
    result = _Values(lambda: func(compute().view(shape), *args, **kwargs))
    return LazyLogits(like, logits.projection, result, formula)


def _is_bias(other: Any, logits: LazyLogits) -> bool:
    return (
        type(other) in routing.PLAIN_TYPES
        and other.is_floating_point()
        and other.device == logits.device
        and 0 < other.dim() <= logits.dim()
        and other.numel() == other.size(-1) == logits.size(-1)
    )


def _watches_gradient(func: Any, args: Any, kwargs: Any) -> bool:
    if func is Tensor.register_hook:  # FSDP hooks every output, only to learn that backward began
        owner = getattr(getattr(args[1], "func", args[1]), "__module__", None) or ""
        return not owner.startswith("torch.distributed.")
    if func in (torch.autograd.backward, Tensor.backward):
        return kwargs.get("inputs") is not None
    return func in (Tensor.retain_grad, torch.autograd.grad)


def _watch(logits: LazyLogits) -> None:
    logits.projection.is_watched = True


def _fused_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """None for a call that is torch's to run or to refuse."""
    if not isinstance(input, LazyLogits) or input.source.tensor is not None:
        return None
    formula, projection = input.formula, input.projection
    if formula is None or not projection.may_fuse or (formula.steps and not formula.softcap()):
        return None
    if not (weight is None and size_average is None and reduce is None and input.dim() == 2):
        return None
    if (target.dtype, target.shape, target.device) != (torch.int64, input.shape[:1], input.device):
        return None
    biases = [bias.flatten().to(formula.input.dtype) for bias in formula.biases]
    with contextlib.nullcontext() if projection.may_sync else routing.capturing():
        loss = projected_loss(
            as_matrix(formula.input),
            formula.weight,
            sum(biases[1:], biases[0]) if biases else None,
            target,
            None,
            reduction,
            ignore_index,
            label_smoothing,
            formula.softcap(),
            autocast.result_dtype("nll_loss", input, input.dtype),
        )
    projection.is_fused = True
    if not loss.requires_grad:
        return loss

    def stock_loss(logits: Tensor) -> tuple[Tensor]:
        options = (ignore_index, None, reduction, label_smoothing)
        return (F.cross_entropy(logits.to(dtype), target, None, None, *options),)

    dtype = loss.dtype
    return _Loss.apply(loss, input, stock_loss, formula.weight.requires_grad)


class _Loss(torch.autograd.Function):
    """Sends the loss's gradient past the logits, or through them if someone is watching there."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, logits: LazyLogits, stock_loss: Any, is_trained: bool
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        # Not `save_for_backward`: an offloading hook would read the logits.
        ctx.logits, ctx.stock_loss, ctx.is_trained = logits, stock_loss, is_trained
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        logits = ctx.logits
        if is_last_backward():
            ctx.logits = None
        if logits is None or grad is None:
            return grad, None, None, None
        if ctx.is_trained:
            _copy_weight_after_backward(weakref.ref(logits.projection))
        if not logits.projection.is_watched:
            return grad, None, None, None
        return None, torch_gradients(ctx.stock_loss, (grad,), logits=logits)["logits"], None, None


def _copy_weight_after_backward(reference: "weakref.ref[Projection]") -> None:
    """Logits that someone still holds must outlive the optimizer's step. By then the activations
    are gone, so the copy does not add to their peak."""

    def copy() -> None:
        if projection := reference():
            projection.copy_weight()

    torch_internals.call_after_backward(copy)
