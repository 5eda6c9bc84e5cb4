"""Keeps one gradient's memory until the next training step, so that the rest stays mapped.

When the gradients are freed, glibc gives the top of its heap back to the system, and the next step
takes a page fault for every 4 KB of it. That can be a fifth of a step. The heap cannot shrink past
a live block, so we hold the highest one. What lies below is free for any other use.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

_LARGEST = 2**25  # bytes; a larger block is never on the heap


class _Anchor(NamedTuple):
    address: int
    storage: Any
    parameter: Any  # a weak reference


_anchor: _Anchor | None = None


def offer(parameters: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    """The anchor goes with its parameter, or when a later gradient takes its place."""
    global _anchor
    for parameter, grad in zip(parameters, grads, strict=False):
        if grad is not None and grad.nbytes < _LARGEST:
            held, address = _anchor, grad.data_ptr()
            if held is None or address > held.address or held.parameter() is parameter:
                _anchor = _Anchor(address, grad.untyped_storage(), weakref.ref(parameter, release))


def release(_: object = None) -> None:
    global _anchor
    _anchor = None
