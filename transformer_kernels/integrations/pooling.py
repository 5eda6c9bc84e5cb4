"""Models that pool a stack's tokens into one vector, and so never show its padded rows.

While such a model runs, its stack skips the padding without being asked to.
"""

from typing import Any

import torch
from torch import nn

from ..backends.torch_internals import children_of, original_class
from ..nn import override
from . import fused_stack, probe
from .parts import is_wrapped, user_hooks
from .survey import is_blind

_CLASSIFIERS = ("ForSequenceClassification", "ForMultipleChoice")
_SENTENCE_STEPS = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")
_PEFT_INNER = ("original_module", "base_layer")


def install(model: Any) -> tuple[str, str] | None:
    """Returns a verb and the rest of the report's line, if `model` is of a kind that pools."""
    cls = original_class(model)
    package = cls.__module__.partition(".")[0]
    is_classifier = package == "transformers" and cls.__name__.endswith(_CLASSIFIERS)
    is_embedder = package == "sentence_transformers" and cls.__name__ == "SentenceTransformer"
    if not (is_classifier or is_embedder) or override.is_installed(model):
        return None
    stack = _stack_in(model)
    if stack is None or (is_classifier and stack is not model.base_model):
        return None
    what = f"the padding under {cls.__name__}"
    if reason := override.obstacle(model):
        return "left", f"{what}: {reason}"
    twin = probe.pooling_twin(model, stack._fusion.layout) if is_classifier else None
    if isinstance(twin, str):
        return "left", f"{what}: {twin}"
    classes = None if twin is None else _outer_classes(twin, twin.base_model)
    override.install(model, _forward, _pooling_classes=classes)
    return "skipped", what


def _forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # there, a count of tokens would break the graph
        return type(model).forward(model, *args, **kwargs)
    thread, stack = fused_stack.thread, _stack_in(model)
    is_needed = stack is not None and not stack.skip_padding
    outer, thread.pooled = thread.pooled, stack if is_needed and _only_pools(model, stack) else None
    try:
        return type(model).forward(model, *args, **kwargs)
    finally:
        thread.pooled = outer


def _stack_in(model: nn.Module) -> Any:
    return next((module for module in model.modules() if "_fusion" in module.__dict__), None)


def _only_pools(model: Any, stack: Any) -> bool:
    """Whether it is still built as usual, and no hook sees what the stack returns."""
    if model._pooling_classes is None:
        classes = [type(step) for step in children_of(model).values()]
        if any(not cls.__module__.startswith("sentence_transformers.") for cls in classes):
            return False
        names = [cls.__name__ for cls in classes]
        if names[:2] != ["Transformer", "Pooling"] or not set(names[1:]) <= set(_SENTENCE_STEPS):
            return False
    elif not _outer_classes(model, stack) <= model._pooling_classes:
        return False
    return not _is_watched(model, fused_stack.list_of_layers(stack, stack._fusion.layout))


def _outer_classes(model: nn.Module, stack: nn.Module) -> frozenset[tuple[str, type]]:
    """Of the children that may be given the stack's output, such as a pooler or a classifier."""
    found = set()
    for name, child in (*children_of(model).items(), *children_of(stack).items()):
        if child is not None:
            inner = [children_of(child)[n] for n in _PEFT_INNER if n in children_of(child)]
            found.add((name, original_class(inner[0] if inner else child)))
    return frozenset(found)


def _is_watched(module: nn.Module, layers: Any) -> bool:
    """The stack checks its own `layers`, and nothing changes before them."""
    for child in children_of(module).values():
        if child is None or child is layers or "Embedding" in type(child).__name__:
            continue
        if is_wrapped(child) or not all(map(is_blind, user_hooks(child))):
            return True
        if _is_watched(child, layers):
            return True
    return False
