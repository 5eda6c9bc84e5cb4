"""Turns one launching function into a `torch.library` operator and a short eager path.

A launcher takes the back end's name first, allocates its outputs, and runs kernels only
`if backend`. Called with an empty name it is therefore its own fake implementation.

A registered operator costs 15 µs a call more than the launcher, so only tracing goes through it.
"""

import inspect
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..backends import listener
from .routing import tensor_obstacle

Outputs = tuple[Tensor | None, ...]
Launcher = Callable[..., Outputs]

_LIBRARY = torch.library.Library("transformer_kernels", "DEF")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}


def _is_traced() -> bool:
    if torch.compiler.is_compiling():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and not listener.record


# A schema's tensor list cannot hold None. No real output is bool, so an empty one stands in.
def _to_list(outputs: Outputs) -> list[Tensor]:
    device = next((out.device for out in outputs if out is not None), None)
    return [torch.empty(0, dtype=torch.bool, device=device) if t is None else t for t in outputs]


def _from_list(outputs: Sequence[Tensor | None]) -> Outputs:
    return tuple(None if out is None or out.dtype == torch.bool else out for out in outputs)


def _register(launcher: Launcher, fields: type | None, mutates: Sequence[str] = ()) -> Any:
    """`fields` is the named tuple whose fields the launcher takes as `*args`."""
    parameters = inspect.signature(launcher).parameters.values()
    types = {p.name: p.annotation for p in parameters if p.kind != p.VAR_POSITIONAL}
    types |= fields.__annotations__ if fields else {}
    arguments = ", ".join(
        f"Tensor({name}!) {name}" if name in mutates else f"{_SCHEMA_TYPES[kind]} {name}"
        for name, kind in types.items()
    )
    name = launcher.__name__.lstrip("_")
    # The compiler takes no list from an operator that writes to an input, so those have one output.
    result, convert = ("Tensor", itemgetter(0)) if mutates else ("Tensor[]", _to_list)
    _LIBRARY.define(f"{name}({arguments}) -> {result}", tags=torch.Tag.needs_exact_strides)
    _LIBRARY.impl(name, lambda *args: convert(launcher(*args)), "CompositeExplicitAutograd")
    op = getattr(torch.ops.transformer_kernels, name).default
    torch.library.register_fake(op, lambda _, *args: convert(launcher("", *args)), lib=_LIBRARY)
    return op


def operator(
    launcher: Launcher, fields: type | None = None, mutates: Sequence[str] = ()
) -> Callable[..., Any]:
    """An operator without a derivative."""
    op = _register(launcher, fields, mutates)

    def call(*args: Any) -> Outputs:
        if not _is_traced():
            return launcher(*args)
        return (op(*args),) if mutates else _from_list(op(*args))

    return call


def differentiable_operator(
    launcher: Launcher,
    save: Callable[[Any, tuple[Any, ...], Any], None],
    backward: Callable[..., Outputs],
    fields: type | None = None,
) -> Callable[..., Any]:
    """An operator called as `(backend, training, *args)`; `training` is `needs_grad(...)`.

    `save(ctx, args, outputs)` follows the launcher. `backward(ctx, *grads)` gets None for an unused
    output, and returns the gradients of the leading `args`.
    """
    op = _register(launcher, fields)

    def setup(ctx: Any, inputs: tuple[Any, ...], outputs: Outputs) -> None:
        ctx.backend, ctx.input_count = inputs[0], len(inputs)
        ctx.set_materialize_grads(False)
        save(ctx, inputs[2:], outputs)

    def eager_forward(ctx: Any, *inputs: Any) -> Outputs:
        outputs = launcher(*inputs)
        setup(ctx, inputs, outputs)
        return outputs

    def all_gradients(ctx: Any, *grads: Tensor | None) -> Outputs:
        leading = backward(ctx, *grads) if any(g is not None for g in grads) else ()
        return (None, None, *leading, *(None,) * (ctx.input_count - 2 - len(leading)))

    torch.library.register_autograd(
        op,
        lambda ctx, grads: all_gradients(ctx, *_from_list(grads)),
        setup_context=lambda ctx, inputs, output: setup(ctx, inputs, _from_list(output)),
        lib=_LIBRARY,
    )
    methods = {"forward": staticmethod(eager_forward), "backward": staticmethod(all_gradients)}
    function = type(launcher.__name__.title().replace("_", ""), (torch.autograd.Function,), methods)
    # Skips `Function.apply`'s torch.func handling (3 µs): routing keeps such calls away from here.
    apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def call(backend: str, training: bool, *args: Any) -> Outputs:
        if _is_traced():
            return _from_list(op(backend, training, *args))
        return (apply if training else launcher)(backend, training, *args)

    return call


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def wanted(ctx: Any) -> tuple[bool, ...]:
    """Which of an operator's `args` need a gradient."""
    return ctx.needs_input_grad[2:]


def backward_needs_torch(*grads: Tensor | None) -> bool:
    """Whether this backward pass is itself differentiated or batched, which no kernel can do."""
    return torch.is_grad_enabled() or (not _is_traced() and tensor_obstacle(*grads) is not None)


def is_last_backward() -> bool:
    """Whether nothing will read this op's saved tensors again, so that they may be overwritten."""
    return not (_is_traced() or torch._C._autograd._get_current_graph_task_keep_graph())


def torch_gradients(
    composed: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    grads: Sequence[Tensor | None],
) -> Outputs:
    """Differentiable gradients of `composed(*inputs)`, by running it again under autograd."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch._C._DisableAutocast():
        # Views keep apart inputs that are one tensor, or that depend on each other.
        views = [t.view_as(t) if t is not None and t.requires_grad else t for t in inputs]
        pairs = [(o, g) for o, g in zip(composed(*views), grads, strict=True) if g is not None]
        sources = [view for view in views if view is not None and view.requires_grad]
        outputs, cotangents = zip(*pairs, strict=True)
        found = iter(
            torch.autograd.grad(
                outputs, sources, cotangents, create_graph=create_graph, allow_unused=True
            )
        )
    return tuple(next(found) if t is not None and t.requires_grad else None for t in inputs)
