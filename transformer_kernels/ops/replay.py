"""The CPU's counterpart of a CUDA graph: record a call's kernels once, then run only those.

In a decoding step, Python costs as much as the kernels do, and leaves every core but one idle.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .. import backends


class Recording(TorchDispatchMode):
    """Within the block, work runs as usual. `replay` repeats it, on the same tensors' new values.

    The work must not depend on those values for its shapes or its branches, and takes no gradients.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], object]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo, which takes over a second

    def __enter__(self) -> "Recording":
        backends.listener.record = self.steps.append
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        backends.listener.record = None
        super().__exit__(*details)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **kwargs or {})
        result = call()
        if op._schema.is_mutable:
            self.steps.append(call)
        elif "empty" not in op.__name__ and not _memory(result) <= _memory(args):  # nor a view
            self.steps.append(partial(_compute_into, tree_leaves(result), call))
        return result

    def replay(self) -> None:
        for step in self.steps:
            step()


def _memory(values: Any) -> set[int]:
    values = values if isinstance(values, (tuple, list)) else (values,)
    return {value.untyped_storage().data_ptr() for value in values if isinstance(value, Tensor)}


def _compute_into(targets: list[Tensor], call: Callable[[], Any]) -> None:
    result = call()
    for target, value in zip(
        targets, [result] if isinstance(result, Tensor) else result, strict=True
    ):
        target.copy_(value)
