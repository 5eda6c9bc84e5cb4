"""Finds the activation checkpoint around a call, for which torch has no public function."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import CheckpointFunction

from ..backends import torch_internals


class Checkpoint(NamedTuple):
    owner: Any
    attribute: str | None  # of `owner`: the function to run again. None while it is running again.

    def wrap_once(self, decorator: Callable[[Any], Any]) -> None:
        """Decorate the function that will recompute this checkpoint."""
        assert self.attribute is not None
        if not hasattr(self.owner, "is_wrapped"):
            function = getattr(self.owner, self.attribute)
            setattr(self.owner, self.attribute, decorator(lambda *args: function(*args)))
            self.owner.is_wrapped = True


def current() -> Checkpoint | None:
    """The innermost checkpoint that is running or being recomputed, reentrant or not."""
    if torch.compiler.is_compiling():
        return None
    in_a_function = not (
        torch_internals.is_forward_grad_enabled() or torch.is_inference_mode_enabled()
    )
    if in_a_function and (ctx := _context_of(CheckpointFunction.forward)):
        return Checkpoint(ctx, "run_function")
    hooks = torch_internals.saved_tensor_hooks()
    if hooks and getattr(hooks[1], "__module__", None) == CheckpointFunction.__module__:
        frame = inspect.getclosurevars(hooks[1]).nonlocals.get("frame")
        return Checkpoint(frame, "recompute_fn") if frame else Checkpoint(hooks[1], None)
    if torch_internals.is_in_backward() and (ctx := _context_of(CheckpointFunction.backward)):
        return Checkpoint(ctx, None)
    return None


def _context_of(method: Any) -> Any:
    """The `ctx` of the nearest call of `method` on this thread's stack."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not method.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["ctx"]
