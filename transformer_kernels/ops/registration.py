"""Turns a launcher into a `torch.library` operator, with autograd and a short eager path.

A launcher takes the back end's name first, allocates its outputs, and runs kernels on those that
have data. A fake tensor has none, so the launcher is also its own fake implementation. The schema
comes from its annotations; a last parameter that is a named tuple is spread into its fields.

A registered operator costs 15 µs a call more than the launcher, so only tracing goes through it.
"""

import collections
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..backends import thread, torch_internals
from ..backends.torch_internals import dispatch_mode_count
from .routing import PLAIN_TYPES, tensor_obstacle

Launcher = TypeVar("Launcher", bound=Callable[..., Any])
Gradients = dict[str, Tensor | None]
"""By the name of the launcher's parameter, or of the named tuple's field. The rest have none."""

_LIBRARY = torch.library.Library("transformer_kernels", "DEF")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}
_new_tuple = tuple.__new__


def has_data(tensor: Tensor) -> bool:
    """False for a fake or an empty tensor, which no kernel need fill."""
    return type(tensor) in PLAIN_TYPES and tensor.data_ptr() != 0


def is_traced() -> bool:
    return is_compiling() or dispatch_mode_count() > 0


class _Operator:
    """A launcher, registered with torch."""

    def __init__(self, launcher: Callable[..., Any], mutates: Sequence[str] = ()) -> None:
        signature = inspect.signature(launcher)
        types = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        self.launcher, self.parameters = launcher, list(types)
        self.call_type = None
        if hasattr(types[self.parameters[-1]], "_fields"):
            self.call_type = types.pop(self.parameters[-1])
            types |= self.call_type.__annotations__
        self.inputs = list(types)
        arguments = ", ".join(
            f"Tensor({name}!) {name}" if name in mutates else f"{_SCHEMA_TYPES[kind]} {name}"
            for name, kind in types.items()
        )
        results = get_args(signature.return_annotation) or (signature.return_annotation,)
        name = launcher.__name__.lstrip("_")
        schema = f"{name}({arguments}) -> ({', '.join(_SCHEMA_TYPES[kind] for kind in results)})"
        _LIBRARY.define(schema, tags=torch.Tag.needs_exact_strides)
        _LIBRARY.impl(name, self.launch, "CompositeExplicitAutograd")
        self.op = getattr(torch.ops.transformer_kernels, name).default
        torch.library.register_fake(self.op, self.launch, lib=_LIBRARY)

    def gathered(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """The launcher's arguments, from the operator's."""
        if self.call_type is None:
            return inputs
        plain = len(self.parameters) - 1
        return (*inputs[:plain], _new_tuple(self.call_type, inputs[plain:]))

    def launch(self, *inputs: Any) -> Any:
        return self.launcher(*self.gathered(inputs))


def operator(launcher: Launcher, mutates: Sequence[str] = ()) -> Launcher:
    """An operator without a derivative. It takes its arguments by position."""
    registered = _Operator(launcher, mutates)
    op, has_call = registered.op, registered.call_type is not None

    def run(*args: Any) -> Any:
        if not is_traced():
            return launcher(*args)
        return op(*args[:-1], *args[-1]) if has_call else op(*args)

    return run  # type: ignore[return-value]


def differentiable_operator(
    launcher: Launcher,
    save: Callable[[Any, Any, Any], None],
    backward: Callable[..., Gradients],
) -> Launcher:
    """An operator whose first two parameters are `backend` and `training`.

    `save(ctx, args, outputs)` follows the launcher, whose arguments `args` holds by name.
    `backward(ctx, wanted, *grads)` gets None for an unused output, and `wanted.NAME` says whether
    that argument needs a gradient. `ctx.backend` is the forward pass's.
    """
    registered = _Operator(launcher)
    op, has_call, inputs = registered.op, registered.call_type is not None, registered.inputs
    arguments_type: Any = collections.namedtuple("Arguments", registered.parameters)  # type: ignore[misc]
    wanted_type: Any = collections.namedtuple("Wanted", inputs)  # type: ignore[misc]

    def set_up(ctx: Any, args: tuple[Any, ...], outputs: Any) -> None:
        ctx.backend, ctx.pin = args[0], thread.pin
        ctx.set_materialize_grads(False)
        save(ctx, _new_tuple(arguments_type, args), outputs)

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            args = registered.gathered(inputs) if has_call else inputs
            outputs = launcher(*args)
            set_up(ctx, args, outputs)
            return outputs

        @staticmethod
        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if grads[0] is None and all(grad is None for grad in grads):
                return (None,) * len(inputs)
            outer, thread.pin = thread.pin, ctx.pin  # the pin also chooses the matrix product
            try:
                found = backward(ctx, _new_tuple(wanted_type, ctx.needs_input_grad), *grads)
            finally:
                thread.pin = outer
            return tuple(map(found.get, inputs))

    # Profilers and `grad_fn` show these.
    Node.__name__ = launcher.__name__.removesuffix("_forward").title().replace("_", "")
    torch_internals.name_backward(Node)
    torch.library.register_autograd(
        op,
        Node.backward,
        setup_context=lambda ctx, inputs, output: set_up(ctx, registered.gathered(inputs), output),
        lib=_LIBRARY,
    )
    apply = torch_internals.direct_apply(Node)  # routing keeps torch.func away from here

    def run(*args: Any) -> Any:
        if is_compiling() or dispatch_mode_count():
            return op(*args[:-1], *args[-1]) if has_call else op(*args)
        if not args[1]:
            return launcher(*args)
        return apply(*args[:-1], *args[-1]) if has_call else apply(*args)

    return run  # type: ignore[return-value]


@functools.cache
def tensor_count(call_type: type[NamedTuple]) -> int:
    """How many fields of this named tuple hold tensors. They must come first."""
    is_tensor = [kind in (Tensor, Tensor | None) for kind in call_type.__annotations__.values()]
    assert is_tensor == sorted(is_tensor, reverse=True), "the tensors must come first"
    return sum(is_tensor)


def save_call(ctx: Any, call: NamedTuple, *others: Tensor | None) -> None:
    """`ctx.save_for_backward`, for a named tuple of tensors and options too."""
    count = tensor_count(type(call))
    ctx.call_layout = type(call), count, call[count:]
    ctx.save_for_backward(*call[:count], *others)


def saved_call(ctx: Any) -> tuple[Any, ...]:
    """What `save_call` was given."""
    (call_type, count, options), tensors = ctx.call_layout, ctx.saved_tensors
    return _new_tuple(call_type, tensors[:count] + options), *tensors[count:]


def backward_needs_torch(*grads: Tensor | None) -> bool:
    """Whether this backward pass is itself differentiated or batched, which no kernel can do."""
    return torch.is_grad_enabled() or (tensor_obstacle(*grads) is not None and not is_traced())


def is_last_backward() -> bool:
    """Whether nothing will read this op's saved tensors again, so that they may be overwritten."""
    return not (is_traced() or torch_internals.backward_keeps_graph())


def torch_gradients(
    composed: Callable[..., Sequence[Tensor]],
    grads: Sequence[Tensor | None],
    **inputs: Tensor | None,
) -> Gradients:
    """Differentiable gradients of `composed(**inputs)`, by running it again under autograd."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch_internals.autocast_disabled():
        # Views keep apart inputs that are one tensor, or that depend on each other.
        views = {n: t.view_as(t) for n, t in inputs.items() if t is not None and t.requires_grad}
        pairs = zip(composed(**inputs | views), grads, strict=True)
        outputs, cotangents = zip(*((o, g) for o, g in pairs if g is not None), strict=True)
        found = torch.autograd.grad(
            outputs, list(views.values()), cotangents, create_graph=create_graph, allow_unused=True
        )
    return dict(zip(views, found, strict=True))
