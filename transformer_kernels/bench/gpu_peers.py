"""Contenders that exist only on a GPU. Those that are not installed are left out."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from .timing import Timer


def optional(module: str) -> Any:
    return (
        importlib.import_module(module) if importlib.util.find_spec(module.split(".")[0]) else None
    )


def liger(timer: Timer) -> Any:
    """Liger's module of functions, if it takes part."""
    takes_part = timer.on_gpu and timer.other_libraries
    return optional("liger_kernel.transformers.functional") if takes_part else None


def sdpa_choice(*args: Any) -> dict[str, str]:
    """Which of its back ends torch's attention takes for these arguments."""
    return {"torch_backend": SDPBackend(torch._fused_sdp_choice(*args)).name}


def flex(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None
) -> Callable[[], Tensor]:
    """FlexAttention has no dropout, so it joins only the cases without."""
    from torch.nn.attention.flex_attention import flex_attention  # slow to import

    compiled = torch.compile(flex_attention, dynamic=False)
    add_bias = None if bias is None else lambda score, b, h, i, j: score + bias[0, h, i, j]
    return lambda: compiled(query, key, value, score_mod=add_bias)


def flash(
    query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None = None, p: float = 0.0
) -> Callable[[], Tensor] | None:
    """With padding it is causal, and packs the keys on each call as its users must."""
    library = optional("flash_attn")
    if library is None or query.dtype == torch.float32:
        return None
    if padding is None:
        return lambda: library.flash_attn_func(
            *(t.transpose(1, 2) for t in (query, key, value))
        ).transpose(1, 2)
    rows = (~padding).flatten().nonzero()[:, 0]
    offsets, length = F.pad((~padding).sum(1).cumsum(0, dtype=torch.int32), (1, 0)), padding.size(1)

    def call() -> Tensor:
        packed = [t.transpose(1, 2).flatten(0, 1)[rows] for t in (query, key, value)]
        return library.flash_attn_varlen_func(
            *packed, offsets, offsets, length, length, p, causal=True
        )

    return call
