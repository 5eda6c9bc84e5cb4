"""Lets a user's model run, train and be accelerated, and then be exactly as it was.

A module's whole state is its `__dict__`. Each module is lent a copy of that, whose parameters share
the memory of the real ones but have gradients of their own. So no weight is copied, and a model
that `copy.deepcopy` would refuse, or whose closures name its modules, works too.
"""

import contextlib
import copy
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import ArgumentError
from ..nn.override import Override
from ..ops import kept_decoders

State = list[dict[str, Any]]  # for each module


class Sandbox:
    """A context, within which the model is in one of the states that `new_state` makes."""

    def __init__(self, model: nn.Module) -> None:
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            raise ArgumentError(
                "the model has lazy modules: call it once, so that they get weights"
            )
        self.modules = list(model.modules())
        self._own: State = [vars(module) for module in self.modules]
        self._grads = [(weight, weight.grad) for weight in model.parameters() if weight.is_leaf]
        # TorchScript keeps its state outside Python, so that is put back instead.
        scripted = [m for m in self.modules if isinstance(m, torch.jit.ScriptModule)]
        self._scripted = [
            (m, m.training, _copied(dict(m.named_buffers("", False)), {})) for m in scripted
        ]
        self._shared: dict[int, Any] = {id(module): module for module in self.modules}
        self._shared |= {id(weight): _alias(weight) for weight in model.parameters()}
        for module in self.modules:
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
                self._shared[id(module.weight)] = copy.deepcopy(module.weight)  # it rescales rows

    def __enter__(self) -> "Sandbox":
        for weight, _ in self._grads:  # a closure may reach the real parameter
            weight.grad = None
        return self

    def __exit__(self, *exception: object) -> None:
        self.use(self._own)
        for weight, grad in self._grads:
            weight.grad = grad
        for script, training, buffers in self._scripted:
            script.training = training
            for name, values in buffers.items():
                getattr(script, name).data.copy_(values)
        for module in self.modules:
            kept_decoders.forget(module)

    def new_state(self) -> State:
        """Puts the model in a copy of its own state, and returns that."""
        memo = dict(self._shared)
        state = [_copied(attributes, memo) for attributes in self._own]
        self.use(state)
        return state

    def use(self, state: State) -> None:
        for module, attributes in zip(self.modules, state, strict=True):
            object.__setattr__(module, "__dict__", attributes)

    def inputs(self, arguments: Any) -> Any:
        """A deep copy, since a call may write to its inputs, and adds to a cache."""
        try:
            with _CopyingDetached():
                return copy.deepcopy(arguments, dict(self._shared))
        except TypeError as error:
            raise ArgumentError(
                f"each call needs its own copy of the inputs, but: {error}"
            ) from None


def _alias(weight: nn.Parameter) -> Tensor:
    if not weight.requires_grad:
        return weight
    alias = nn.Parameter(weight.detach())
    vars(alias).update(vars(weight))
    return alias


def _detached_copy(tensor: Tensor) -> Tensor:
    twin = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if torch.is_grad_enabled() and not tensor.is_leaf:  # a leaf could not be written to
        twin = twin.clone()
        twin.retain_grad()
    return twin


class _CopyingDetached(TorchFunctionMode):
    """Torch's deep copy refuses a tensor that has a history, and copies all of a view's base."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            _detached_copy(args[0]) if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})
        )


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """Copies tensors, Python's containers and what `accelerate` installed. Other objects may be
    large, as a trainer is, and are shared."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, MethodType) and isinstance(value.__self__, Override):
        return copy.deepcopy(value, memo)
    if isinstance(value, Tensor):
        memo[id(value)] = _detached_copy(value)
    elif type(value) in (dict, OrderedDict, defaultdict):
        twin = memo[id(value)] = copy.copy(value)
        twin.update((key, _copied(part, memo)) for key, part in value.items())
    elif type(value) in (list, deque, set):
        twin = memo[id(value)] = copy.copy(value)
        twin.clear()
        (twin.update if type(value) is set else twin.extend)(_copied(part, memo) for part in value)
    elif type(value) is tuple:
        return tuple(_copied(part, memo) for part in value)
    return memo.get(id(value), value)


@contextlib.contextmanager
def kept_random_states(devices: set[torch.device]) -> Iterator[None]:
    """Those of Python, NumPy, torch's CPU and `devices`."""
    python, numpy = random.getstate(), np.random.get_state()
    others = [device for device in devices if device.type != "cpu"]
    try:
        with torch.random.fork_rng(others, device_type=others[0].type if others else "cpu"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
