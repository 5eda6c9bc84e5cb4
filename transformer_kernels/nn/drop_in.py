"""How a torch module becomes ours, and when a child may be fused instead of called."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])

REPLACEMENTS: dict[type, type] = {}
"""Our class for each of torch's."""


def replaces_base(ours: ModuleClass) -> ModuleClass:
    REPLACEMENTS[ours.__bases__[0]] = ours
    return ours


def convert(module: nn.Module) -> bool:
    """Changes only the class, so parameters, hooks and references to the module all stay valid."""
    ours = REPLACEMENTS.get(type(module))
    if ours is not None:
        module.__class__ = ours
    return ours is not None


def converting_init(base: type[nn.Module]) -> Callable[..., None]:
    """The constructor of `base`, with its signature, that then converts the children it made."""

    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        base.__init__(self, *args, **kwargs)
        given = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, nn.Module)]
        users = {module for root in given for module in root.modules()}
        for module in self.modules():
            if module not in users:
                convert(module)

    __init__.__wrapped__ = base.__init__  # type: ignore[attr-defined]
    return __init__


def is_stock(module: Any, base: type[nn.Module]) -> bool:
    """Whether calling `module` would do just what `base` does: no override, wrapper or hook."""
    forward = getattr(type(module), "forward", None)
    return (
        (forward is base.forward or forward is REPLACEMENTS.get(base, base).forward)  # type: ignore[attr-defined]
        and "forward" not in module.__dict__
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


def is_dense(value: Any) -> bool:
    """Nested tensors and torch.fx's proxies are left to torch's own `forward`."""
    return isinstance(value, torch.Tensor) and not value.is_nested


def as_bias(mask: Tensor | None, like: Tensor) -> Tensor | None:
    """A mask in the float form in which torch hands it to a child that users may have replaced."""
    if mask is None or mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -torch.inf)
