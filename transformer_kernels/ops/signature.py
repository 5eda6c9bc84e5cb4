"""Deciding once: a call's checks, dtypes and route are cached under its signature.

A signature is each tensor's type, dtype, device, layout and need of a gradient, the op's flags, and
the thread's grad mode, autocast, pin and capture. It holds no length, so varying lengths add none.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import is_grad_enabled
from torch.compiler import is_compiling

from ..backends import tables, thread
from ..backends.torch_internals import (
    dispatch_mode_count,
    has_storage,
    is_any_autocast_enabled,
    is_zero_tensor,
    mode_obstacle,
)
from . import autocast, routing

Plan = TypeVar("Plan")

MOST_SIGNATURES = 256  # of one op; a model has a handful


@tables.cached
def _plans() -> dict[Any, dict[Any, Any]]:
    return {}


def once_per_signature(plan: Callable[..., Plan]) -> Callable[..., Plan]:
    """Caches `plan(*tensors, *flags)`, which is then called as `plan(tensors, *flags)`.

    `plan` must read nothing of a tensor that the signature leaves out: no sizes and no strides.
    The op compares shapes on each call, and passes as a flag any size that its route depends on.
    """

    @functools.wraps(plan)
    def look_up(tensors: tuple[Any, ...], *flags: Any) -> Plan:
        if is_compiling() or dispatch_mode_count() or mode_obstacle():
            return plan(*tensors, *flags)
        signature = [
            flags,
            is_grad_enabled(),
            is_any_autocast_enabled() and autocast.state(),
            thread.pin and routing.pinned(),
            thread.is_capturing,
        ]
        try:
            for t in tensors:
                signature += (
                    (None,)
                    if t is None
                    else (
                        type(t),
                        t.dtype,
                        t.device,
                        t.requires_grad,
                        t.is_nested,
                        t.is_neg() or is_zero_tensor(t) or not has_storage(t),
                    )
                )
            return _plans()[plan][tuple(signature)]
        except KeyError:
            key = tuple(signature)
        except (AttributeError, TypeError):  # a wrong argument has no signature; `plan` names it
            key = None
        found = plan(*tensors, *flags)
        if key and (tensors[0].is_cpu or tensors[0].is_cuda):  # `autocast.state` knows no others
            known = _plans().setdefault(plan, {})
            if len(known) >= MOST_SIGNATURES:
                known.clear()
            known[key] = found
        return found

    return look_up
