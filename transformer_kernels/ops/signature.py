"""Deciding once: a call's checks, dtypes and route are cached under its signature.

A signature is each tensor's dtype, device and need of a gradient, the op's flags, and the thread's
autocast, pin and capture. It holds no length, so varying lengths add none. Only calls on plain,
dense tensors have one; the rest, and all calls that are being traced, are decided each time.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..backends import tables, thread
from ..backends.torch_internals import dispatch_mode_count, is_any_autocast_enabled, mode_obstacle
from . import autocast, routing
from .routing import PLAIN_TYPES

Plan = TypeVar("Plan")

MOST_SIGNATURES = 1024  # a model has a few dozen


@tables.cached
def _plans() -> dict[tuple[Any, ...], Any]:
    return {}


def once_per_signature(plan: Callable[..., Plan]) -> Callable[..., Plan]:
    """Caches `plan(*tensors, *flags)`, which is then called as `plan(tensors, *flags)`.

    `plan` must read nothing of a tensor that the signature leaves out: no sizes and no strides.
    The op compares shapes on each call, and passes as a flag any size that its route depends on.
    """

    @functools.wraps(plan)
    def look_up(tensors: tuple[Any, ...], *flags: Any) -> Plan:
        if is_dynamo_compiling() or dispatch_mode_count() or mode_obstacle():
            return plan(*tensors, *flags)
        signature, grad_mode = None, is_grad_enabled()
        autocasts = is_any_autocast_enabled() and autocast.state()
        parts = [plan, flags, autocasts, thread.pin and routing.pinned(), thread.is_capturing]
        try:
            for t in tensors:
                if t is None:
                    parts.append(None)
                elif type(t) in PLAIN_TYPES and t.data_ptr() and not (t.is_nested or t.is_neg()):
                    parts += (t.dtype, t.device, grad_mode and t.requires_grad)
                else:
                    break
            else:
                signature = tuple(parts)
                if (found := _plans().get(signature)) is not None:
                    return found
        except (RuntimeError, TypeError):  # a tensor without storage, or an unhashable flag
            signature = None
        found = plan(*tensors, *flags)
        if signature and (tensors[0].is_cpu or tensors[0].is_cuda):  # as `autocast.state` covers
            plans = _plans()
            if len(plans) >= MOST_SIGNATURES:
                plans.clear()
            plans[signature] = found
        return found

    return look_up
