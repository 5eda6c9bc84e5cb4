"""Our class for each of torch's, and when a child may be fused instead of called."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..ops.flop_counting import is_counting_flops
from . import override

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])

REPLACEMENTS: dict[type, Any] = {}
"""Our class for each of torch's. `accelerate` runs its `forward` on instances of torch's class, so
that must use neither `super()` nor a method that torch's class lacks."""


def replaces_base(ours: ModuleClass) -> ModuleClass:
    REPLACEMENTS[ours.__bases__[0]] = ours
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


def is_stock(module: Any, base: type[nn.Module]) -> bool:
    """Whether calling `module` would do just what `base` does: no override, wrapper or hook."""
    forward = getattr(type(module), "forward", None)
    return (
        (forward is base.forward or forward is REPLACEMENTS.get(base, base).forward)
        and ("forward" not in module.__dict__ or override.is_overridden(module))
        and not (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or torch_module._global_forward_hooks
            or torch_module._global_forward_pre_hooks
            or torch_module._global_backward_hooks
            or torch_module._global_backward_pre_hooks
        )
    )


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
    return is_dense(value) and (is_beyond_torch or not is_counting_flops())


def as_bias(mask: Tensor | None, like: Tensor) -> Tensor | None:
    """A mask in the float form in which torch hands it to a child that users may have replaced."""
    if mask is None or mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)
