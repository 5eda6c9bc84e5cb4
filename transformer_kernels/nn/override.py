"""Gives one module another `forward`, in a way that other tools do not trip over.

The class stays as it is, so exact type checks, quantisation and torch.fx see a stock module. The
new `forward` lives in the instance, beside the few methods that keep it out of a pickle and hand it
on to a deep copy or a `DataParallel` replica.
"""

import copy
import functools
import inspect
import operator
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..backends import torch_internals

Forward = Callable[..., Any]
"""Takes the module, and then the arguments of its `forward`."""

_METHODS = ("forward", "__getstate__", "__deepcopy__", torch_internals.REPLICATE)
_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")


class Scope(TorchFunctionMode):
    """A mode for one module's own code. It is set aside while an overridden child runs.

    A mode slows every torch call under it, and our ops make many.
    """


class Override:
    """What the instance's methods are bound to, in place of the module.

    A method bound to the module itself would form a cycle, and `del model` would free nothing until
    the next garbage collection.
    """

    def __init__(self, module: nn.Module, forward: Forward, attributes: tuple[str, ...]) -> None:
        self.module = weakref.ref(module)
        self.forward: Forward | None = forward
        self.stock = type(module).forward
        self.attributes = attributes

    def __deepcopy__(self, memo: dict[int, Any]) -> "Override":
        twin = memo[id(self)] = object.__new__(Override)
        vars(twin).update(vars(self), module=weakref.ref(copy.deepcopy(self.module(), memo)))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """As the module, so that a `forward` which another tool has kept unpickles as stock."""
        return operator.getitem, ((self.module(),), 0)


def obstacle(module: nn.Module) -> str | None:
    """Why `module` cannot be given another `forward`, if so."""
    if "forward" in vars(module) and not is_overridden(module):
        return "another tool has replaced its forward"
    if not inspect.isfunction(inspect.getattr_static(type(module), "forward")):
        return "its forward is not a Python function"
    if any(getattr(type(module), name) is not getattr(nn.Module, name) for name in _PICKLING):
        return "it pickles itself in its own way"
    return None


def install(module: nn.Module, forward: Forward, **attributes: Any) -> None:
    """Run `forward` for `module`. The `attributes` are set on it, and go when `forward` goes."""
    remove(module)
    override = Override(module, forward, tuple(attributes))
    functions: tuple[Forward, ...] = (_entry(type(module).forward), _state, _deep_copy, _replica)
    for name, function in zip(_METHODS, functions, strict=True):
        vars(module)[name] = MethodType(function, override)
    vars(module).update(attributes)


def annotate(module: nn.Module, **attributes: Any) -> None:
    """Set further attributes as `install` does, and keep whichever `forward` it has."""
    if not is_installed(module):
        install(module, _stock_forward)
    override = _override_of(module)
    assert override is not None
    override.attributes = (*override.attributes, *attributes)
    vars(module).update(attributes)


def add_method(module: nn.Module, name: str, function: Forward) -> None:
    """As `annotate`, for a method. `module_of` gives the module from its first argument."""
    annotate(module)
    annotate(module, **{name: MethodType(function, _override_of(module))})


def module_of(bound: Any) -> Any:
    module = bound.module() if isinstance(bound, Override) else bound
    if module is None:
        raise ReferenceError("keep a reference to an accelerated module while you use its methods")
    return module


def _stock_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def remove(module: nn.Module) -> None:
    if override := _override_of(module):
        _strip(vars(module), override)
        override.forward = None  # another tool may have wrapped our method, and still call it


def is_overridden(module: nn.Module) -> bool:
    """Whether the instance's `forward` is ours, with no other tool's around it."""
    if "forward" not in module.__dict__:
        return False
    forward = module.__dict__["forward"]
    return (
        isinstance(forward, MethodType)
        and isinstance(forward.__self__, Override)
        and forward.__self__.forward is not None
    )


def running(module: nn.Module) -> Forward | None:
    """The function of ours that calling `module` runs, with no other tool's around it."""
    if not is_overridden(module):
        return None
    override = module.__dict__["forward"].__self__
    return override.forward if _is_same(type(module).forward, override.stock) else None


def _is_same(current: Any, stock: Any) -> bool:
    """Transformers wraps a layer's `forward` once more in each subclass, such as FSDP's."""
    if current is stock:
        return True
    wrapped: Any = getattr(current, "__wrapped__", None)
    return wrapped is stock and current.__code__ is wrapped.__code__


def is_installed(module: nn.Module) -> bool:
    """As `is_overridden`, whether or not another tool has wrapped it since."""
    return _override_of(module) is not None


def _override_of(module: nn.Module) -> Override | None:
    override = getattr(vars(module).get("__getstate__"), "__self__", None)
    return override if isinstance(override, Override) else None


def _strip(state: dict[str, Any], override: Override) -> dict[str, Any]:
    for name in _METHODS:
        if getattr(state.get(name), "__self__", None) is override:
            del state[name]
    for name in override.attributes:
        state.pop(name, None)
    return state


def _state(override: Any) -> dict[str, Any]:
    module = override.module()
    cls: Any = type(module)
    return _strip(cls.__getstate__(module), override)


def _deep_copy(override: Any, memo: dict[int, Any]) -> nn.Module:
    """Copies the whole state, in which each of our methods binds itself to the copy."""
    module = override.module()
    cls: Any = type(module)
    if hasattr(cls, "__deepcopy__"):
        return cls.__deepcopy__(module, memo)
    twin = memo[id(module)] = cls.__new__(cls)
    twin.__setstate__(copy.deepcopy(cls.__getstate__(module), memo))
    return twin


def _replica(override: Any) -> nn.Module:
    module = override.module()
    replica = torch_internals.replicate(module)
    rebound = copy.deepcopy(override, {id(module): replica})
    for name in _METHODS:
        if getattr(method := vars(replica)[name], "__self__", None) is override:
            vars(replica)[name] = MethodType(method.__func__, rebound)
    return replica


@functools.cache
def _entry(stock: Any) -> FunctionType:
    """The function behind the instance's `forward`, which looks like `stock` from outside.

    It has `stock`'s signature, source and globals, which transformers, TorchScript and torch.fx
    read. So it may itself name no global. It has a code object of its own, since `torch.compile`
    limits the recompilations of each.
    """
    _stock, _resolve, _call = stock, _module_and_forward, _outside_scope
    _is_compiling, _count_modes = torch.compiler.is_compiling, torch_internals.function_mode_count

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        module, function = _resolve(self, _stock)
        if _count_modes() and not _is_compiling():
            return _call(function, module, args, kwargs)
        return function(module, *args, **kwargs)

    entry = FunctionType(
        forward.__code__.replace(), stock.__globals__, None, None, forward.__closure__
    )
    functools.update_wrapper(entry, stock)
    entry.__name__ = "forward"
    return entry


def _module_and_forward(bound: Any, stock: Forward) -> tuple[nn.Module, Forward]:
    override: Override | None
    if isinstance(bound, Override):
        module, override = bound.module(), bound
    else:  # a tool has bound `forward.__func__` to the module, as mixed-precision wrappers do
        module, override = bound, _override_of(bound)
    if module is None:
        raise ReferenceError("keep a reference to an accelerated module while you use its forward")
    current = type(module).forward
    if override is None or override.forward is None:
        return module, current
    if current is not stock and not _is_same(current, stock):
        return module, current
    return module, override.forward


def _outside_scope(function: Forward, module: nn.Module, args: Any, kwargs: Any) -> Any:
    mode = torch_internals.current_function_mode()
    if not isinstance(mode, Scope):
        return function(module, *args, **kwargs)
    torch_internals.pop_function_mode()
    try:
        return function(module, *args, **kwargs)
    finally:
        torch_internals.push_function_mode(mode)
