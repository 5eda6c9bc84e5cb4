"""A Hugging Face model that is called with `labels` takes the fused loss.

The model's own `forward` runs. While it does, its output layer returns `LazyLogits`.
"""

import functools
import inspect
import logging
import threading
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..backends import torch_internals
from ..nn import basic, override
from ..nn.drop_in import is_fusable
from ..ops import routing
from .lazy_logits import Projection, lazy_linear

logger = logging.getLogger("transformer_kernels")

_FEWEST_LOGITS = 2**16  # fewer do not repay the Python that puts them off
_NEW_HEAD = "its output layer is new, so call accelerate again"


class _Call(threading.local):
    """The `forward` with labels that is running on this thread."""

    def __init__(self) -> None:
        self.head: nn.Module | None = None
        self.is_compiled = False
        self.labels: Any = None
        self.saved_tensor_hooks: Any = None
        self.projections: list[Projection] = []


_call = _Call()


def running_labels() -> Any:
    """Those of the model whose `forward` is running on this thread, if any."""
    return _call.labels


def install(model: Any) -> tuple[str, str] | None:
    """Fuses the loss of a language model. Returns a verb and the rest of the report's line."""
    if not isinstance(model, PreTrainedModel) or _labels_position(type(model).forward) is None:
        return None
    try:
        head = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):  # how some models say that they have none
        return None
    is_ours = "_loss_head_path" in vars(model)
    if not isinstance(head, nn.Module) or (is_ours and hasattr(head, "_defers_logits")):
        return None
    what = f"the loss of {type(model).__name__}"
    name = next((name for name, module in model.named_modules() if module is head), "")
    path = tuple(name.split("."))
    if override.is_installed(model) and not is_ours:
        return "left", f"{what}: its forward is taken"
    if reason := override.obstacle(model) or _obstacle(_modules_on(model, path)):
        return "left", f"{what}: {reason}"
    override.install(head, _head_forward, _defers_logits=True)
    override.install(model, _model_forward, _loss_head_path=path)
    return "fused", what


@functools.cache
def _labels_position(forward: Any) -> int | None:
    """Its index among the arguments of `forward`."""
    names = list(inspect.signature(forward).parameters)[1:]
    return names.index("labels") if "labels" in names else None


def _modules_on(model: Any, path: tuple[str, ...]) -> list[Any]:
    """From a child of `model` down to its output layer."""
    return [model := getattr(model, name, None) for name in path]


def _obstacle(modules: list[Any]) -> str | None:
    head = modules[-1]
    if type(head) is not nn.Linear:
        return f"its output layer is a {type(head).__module__}.{type(head).__name__}"
    if not override.is_installed(head) and "forward" not in vars(head):
        return _NEW_HEAD
    if not override.is_overridden(head):
        return "another tool has replaced its output layer's forward"
    # A hook may want the logits or their gradient, or take the weight away once the layer is done.
    if None in torch_internals.without_hooks(modules):
        return "its output layer has a hook"
    if any(type(module).__module__.startswith("torch.distributed.") for module in modules):
        return "its output layer is sharded on its own"
    return None


def _model_forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() and not torch_internals.may_break_graph():
        return type(model).forward(model, *args, **kwargs)
    labels = kwargs.get("labels", _labels_among(model, args) if len(args) > 1 else None)
    if labels is None:
        return type(model).forward(model, *args, **kwargs)
    return _forward_with_labels(model, labels, args, kwargs, torch.compiler.is_compiling())


def _labels_among(model: Any, args: tuple[Any, ...]) -> Any:
    position = _labels_position(type(model).forward)
    return args[position] if position is not None and position < len(args) else None


@torch.compiler.disable(recursive=False)
def _forward_with_labels(model: Any, labels: Any, args: Any, kwargs: Any, is_compiled: bool) -> Any:
    outer = _begin(model, labels, is_compiled)
    try:
        return type(model).forward(model, *args, **kwargs)
    finally:
        _end(model, outer)


@torch.compiler.disable
def _begin(model: Any, labels: Any, is_compiled: bool) -> dict[str, Any]:
    outer, modules = dict(vars(_call)), _modules_on(model, model._loss_head_path)
    reason = _obstacle(modules)
    if not reason and not hasattr(modules[-1], "_defers_logits"):
        reason = _NEW_HEAD
    if reason:
        _log_unfused(type(model).__name__, reason)
    _call.head, _call.projections = None if reason else modules[-1], []
    _call.is_compiled, _call.saved_tensor_hooks = is_compiled, torch_internals.saved_tensor_hooks()
    _call.labels = labels
    return outer


@torch.compiler.disable
def _end(model: Any, outer: dict[str, Any]) -> None:
    for projection in _call.projections:
        projection.may_fuse = False  # from here on the weight may change, or be taken away
        if not projection.is_fused:
            _log_unfused(type(model).__name__, "it does more to its logits than the fused loss can")
    vars(_call).update(outer)


@functools.cache
def _log_unfused(name: str, reason: str) -> None:
    logger.info("the loss of %s is not fused: %s", name, reason)


def _head_forward(head: Any, input: Tensor) -> Tensor:
    if _call.head is head and (logits := _lazy_logits(head, input)) is not None:
        return logits
    return basic.Linear.forward(head, input)


@torch.compiler.disable
def _lazy_logits(head: nn.Linear, input: Tensor) -> Tensor | None:
    weight, bias = head.weight, head.bias
    if not is_fusable(input) or not input.is_floating_point() or not input.numel():
        return None
    if torch_internals.saved_tensor_hooks() != _call.saved_tensor_hooks:
        return None  # a checkpoint would run this layer again once the call is over
    count = input.numel() // input.size(-1) * weight.size(0)
    if count < _FEWEST_LOGITS and routing.counts_overhead():
        return None
    if routing.choose("linear_cross_entropy", input, weight, bias) == "torch":
        return None
    logits = lazy_linear(input, weight, bias, is_lent=torch_internals.is_under_fsdp(head))
    logits.projection.may_sync = not _call.is_compiled
    _call.projections.append(logits.projection)
    return logits
