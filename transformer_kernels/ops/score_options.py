"""The soft cap, ALiBi slopes and sinks that all three attention functions take."""

import math
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError
from . import checks


def checked_score_options(
    query: Tensor,
    sequences: int,
    heads: int,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
) -> dict[str, Any]:
    """Those that are given, as fields of `Attention` or `Decode`."""
    options: dict[str, Any] = {}
    if softcap is not None:
        options["softcap"] = checked_softcap(softcap)
    dtype = torch.promote_types(query.dtype, torch.float32)
    if alibi_slopes is not None:
        checks.floating("alibi_slopes", alibi_slopes, query)
        shape = (heads,) if alibi_slopes.dim() < 2 else (sequences, heads)
        checks.shape("alibi_slopes", alibi_slopes, shape)
        options["alibi_slopes"] = alibi_slopes.to(dtype).expand(sequences, heads)
    if sinks is not None:
        checks.floating("sinks", sinks, query)
        checks.shape("sinks", sinks, (heads,))
        options["sinks"] = sinks.to(dtype).contiguous()
    return options


def checked_softcap(softcap: float) -> float:
    cap = checks.number("softcap", softcap)
    if not 0 < cap < math.inf:
        raise ArgumentError(f"softcap must be a positive number or None, not {softcap}")
    return cap
