"""The CPU's counterpart of a CUDA graph: record a call's kernels once, then run only those.

In a decoding step, Python costs as much as the kernels do, and leaves every core but one idle.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends import thread
from ..backends.torch_internals import DispatchMode, writes_to_an_argument

_aten = torch.ops.aten
_ALLOCATIONS = (
    _aten.empty,
    _aten.empty_like,
    _aten.empty_strided,
    _aten.new_empty,
    _aten.new_empty_strided,
)


class Recording(DispatchMode):
    """Within the block, work runs as usual. `replay` repeats it, on the same tensors' new values.

    A step is a kernel with its arguments bound: one of ours, or whatever torch runs between them.
    The work must not depend on those values for its shapes or its branches, and takes no gradients.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], object]] = []

    def __enter__(self) -> "Recording":
        thread.record = self.steps.append
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        thread.record = None
        super().__exit__(*details)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **kwargs or {})
        result = call()
        if writes_to_an_argument(op):
            self.steps.append(call)
        elif op.overloadpacket not in _ALLOCATIONS and not _memory(result) <= _memory(args):
            self.steps.append(partial(_compute_into, result, call))  # a view needs no step
        return result

    def replay(self) -> None:
        for step in self.steps:
            step()


def _memory(values: Any) -> set[int]:
    values = values if isinstance(values, (tuple, list)) else (values,)
    return {value.untyped_storage().data_ptr() for value in values if isinstance(value, Tensor)}


def _compute_into(targets: Any, call: Callable[[], Any]) -> None:
    if isinstance(targets, Tensor):
        targets.copy_(call())
    else:
        for target, value in zip(targets, call(), strict=True):
            target.copy_(value)
