"""Layers as a chain of residual blocks, in which each dropout, addition and norm is fused.

A child is fused only while it is stock. Otherwise it is called, just where torch would call it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled, nn

from .. import ops
from ..ops.blocks import residual_block
from ..ops.branches import Branch, Norm
from ..ops.seed import Seeds
from . import tiny
from .drop_in import is_stock

Function = Callable[[Tensor], Tensor] | Branch
Step = tuple[Function, float, Function | Norm]
"""A branch, the rate of the dropout after it, and its norm. The branch is fused if it is one of
`ops.branches`, and the norm if it is a `Norm`; any other function or module is called."""


def dropout(module: Any, x: Tensor) -> Tensor:
    if is_stock(module, nn.Dropout):
        return ops.dropout(x, module.p if module.training else 0.0)
    return module(x)


def run_steps(x: Tensor, steps: Sequence[Step], norm_first: bool) -> Tensor:
    """With `norm_first`, each norm joins the addition of the step before it.

    In training, an RMS norm stays with its own block unless it could take in a dropout too. That
    block then keeps the norm's input alone, and the large models that use one are short of memory.
    """
    if not is_grad_enabled() and tiny.is_tiny(x):
        out = tiny.encoder_layers(x, steps, norm_first)
        if out is not None:
            return out
    seeds = Seeds(len(steps))
    first = steps[0][2] if norm_first else None
    input, before = (x, first) if first is None or isinstance(first, Norm) else (first(x), None)
    for index, (branch, rate, norm) in enumerate(steps, 1):
        after: Any = norm if not norm_first else steps[index][2] if index < len(steps) else None
        if norm_first and isinstance(after, Norm) and after.rms and not rate and is_grad_enabled():
            input = x = residual_block(branch, input, x, rate, None, False, seeds, before)[0]
            before = after
            continue
        if isinstance(after, Norm):
            input, total = residual_block(branch, input, x, rate, after, norm_first, seeds, before)
        else:
            total = residual_block(branch, input, x, rate, None, False, seeds, before)[0]
            input = total if after is None else after(total)
        before = None
        x = total if norm_first and total is not None else input
    return x
