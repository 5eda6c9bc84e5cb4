"""Our class for each of torch's, and when a child may be fused instead of called."""

from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..backends.torch_internals import dispatch_mode_count, without_hooks
from ..ops.flop_counting import is_counting_flops
from . import override
from .override import Override

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])

REPLACEMENTS: dict[type, Any] = {}
"""Our class for each of torch's. `accelerate` runs its `forward` on instances of torch's class, so
that must use neither `super()` nor a method that torch's class lacks."""

POSITION_WISE = (
    nn.Linear,
    nn.Dropout,
    nn.LayerNorm,
    nn.RMSNorm,
    nn.ReLU,
    nn.GELU,
    nn.SiLU,
    nn.Mish,
    nn.ELU,
    nn.LeakyReLU,
    nn.Tanh,
    nn.Identity,
)
_BASES: dict[Any, type] = {base.forward: base for base in POSITION_WISE}
"""The class of torch's whose work each `forward` does."""


def replaces_base(ours: ModuleClass) -> ModuleClass:
    base: Any = ours.__bases__[0]
    REPLACEMENTS[base] = ours
    _BASES[base.forward] = _BASES[ours.forward] = base
    return ours


def added_attributes(ours: type) -> dict[str, Any]:
    """The defaults that our class adds to torch's, such as a stack's `skip_padding`."""
    return {k: v for k, v in vars(ours).items() if not (k.startswith("__") or callable(v))}


def converting_init(base: type[nn.Module]) -> Callable[..., None]:
    """The constructor of `base`, with its signature, that then converts the children it made."""

    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        base.__init__(self, *args, **kwargs)
        given = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, nn.Module)]
        users = {module for root in given for module in root.modules()}
        for module in self.modules():
            if module not in users and type(module) in REPLACEMENTS:
                override.remove(module)  # a stack's layers may be copies of an accelerated one
                module.__class__ = REPLACEMENTS[type(module)]

    __init__.__wrapped__ = base.__init__  # type: ignore[attr-defined]
    return __init__


def stock_classes(*modules: Any) -> list[type | None]:
    """For each, the class of torch's that calling it amounts to, or None if it may do more.

    It may if it has a hook, a wrapper or a `forward` of its own. One call serves a whole layer.
    """
    found: list[type | None] = []
    for module in without_hooks(modules):
        forward = None if module is None else module.__dict__.get("forward")
        is_ours = isinstance(forward, MethodType) and type(forward.__self__) is Override
        is_plain = module is not None and (forward is None or is_ours)
        found.append(_BASES.get(type(module).forward) if is_plain else None)
    return found


def is_stock(module: Any, base: type[nn.Module]) -> bool:
    return stock_classes(module)[0] is base


def is_ours(module: Any, base: type[nn.Module]) -> bool:
    """Whether `module` is a stock `base` that runs our `forward`, by class or by `accelerate`."""
    return is_stock(module, base) and (
        "forward" in module.__dict__ or isinstance(module, REPLACEMENTS[base])
    )


def is_dense(value: Any) -> bool:
    """Nested and sparse tensors, and torch.fx's proxies, are left to torch's own `forward`."""
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def is_fusable(value: Any, is_beyond_torch: bool = False) -> bool:
    """Whether our `forward` takes the call. Unless only ours can, a FLOP counter gets torch's."""
    if not is_dense(value):
        return False
    if is_beyond_torch or is_dynamo_compiling() or not dispatch_mode_count():
        return True
    return not is_counting_flops()
