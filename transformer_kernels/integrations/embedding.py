"""The gradient of a large embedding table on a CPU.

It is mostly zeros, in memory that is mapped afresh at each step. Torch takes a page fault for every
4 KB of it, which is ten times as slow as zeroing huge pages.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..backends import load, why_not_installed
from ..backends.torch import is_eager
from ..nn import override
from ..ops.registration import backward_needs_torch, is_traced

SMALLEST = 2**25  # bytes; malloc serves a smaller block from memory that it has kept


def install(module: nn.Module) -> tuple[str, str] | None:
    """Returns a verb and the rest of the report's line, if there is one to give."""
    if type(module) is not nn.Embedding or why_not_installed("cpp"):
        return None
    if not _is_large(module.weight) or override.is_installed(module) or override.obstacle(module):
        return None
    override.install(module, _forward)
    return "replaced", "the gradient of Embedding"


def _is_large(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_cpu and weight.nbytes >= SMALLEST


def _forward(module: Any, input: Tensor) -> Tensor:
    if torch.is_grad_enabled() and isinstance(input, Tensor) and is_eager(input):
        weight = module.weight
        is_plain = module.max_norm is None and not (module.sparse or module.scale_grad_by_freq)
        if is_plain and _is_large(weight) and weight.requires_grad and not input.is_nested:
            return _Lookup.apply(weight, input, module.padding_idx)
    return nn.Embedding.forward(module, input)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding_idx = weight.shape, padding_idx
        return nn.functional.embedding(ids, weight, padding_idx)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (ids,), rows = ctx.saved_tensors, grad_out.reshape(-1, ctx.shape[1])
        if is_traced() or backward_needs_torch(grad_out):
            grad = rows.new_zeros(ctx.shape).index_add(0, ids.flatten(), rows)
        else:
            grad = rows.new_empty(ctx.shape)
            load("cpp").extension.prefer_huge_pages(grad)
            grad.zero_().index_add_(0, ids.flatten(), rows)
        if ctx.padding_idx is not None:
            grad[ctx.padding_idx] = 0
        return grad, None, None
