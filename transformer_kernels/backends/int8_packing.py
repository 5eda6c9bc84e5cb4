"""Rounds a matrix to int8 in the form that `interface.Kernels.int8_linear` reads, and back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .interface import INT8_GROUP, INT8_OFFSET, INT8_PANEL, INT8_QUAD

_ELEMENTS_AT_ONCE = 2**20  # keeps the temporaries small, and in cache


def rotate(rows: Tensor) -> Tensor:
    """The Walsh-Hadamard transform of each group, in float32. Twice is `INT8_GROUP` times `rows`.

    It spreads an outlier over its group, which would otherwise be rounded in the outlier's steps.
    """
    groups = F.pad(rows.float(), (0, -rows.size(-1) % INT8_GROUP)).unflatten(-1, (-1, INT8_GROUP))
    for _ in range(INT8_GROUP.bit_length() - 1):
        even, odd = groups[..., ::2], groups[..., 1::2]
        groups = torch.cat([even + odd, even - odd], -1)
    return groups.flatten(-2)


def pack(integers: Tensor) -> Tensor:
    """The codes of a float matrix of whole numbers, whose rows are whole groups."""
    padded = F.pad(integers, (0, 0, 0, -integers.size(0) % INT8_PANEL))
    codes = (padded + INT8_OFFSET).to(torch.uint8)
    quads = codes.unflatten(1, (-1, INT8_QUAD)).unflatten(0, (-1, INT8_PANEL))
    return quads.transpose(1, 2).contiguous()


def unpack(codes: Tensor, outputs: int) -> Tensor:
    """Undoes `pack`, in float32."""
    return codes.transpose(1, 2).flatten(2).flatten(0, 1)[:outputs].float() - INT8_OFFSET


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and each output's scale."""
    codes, scales = [], []
    panels = max(1, _ELEMENTS_AT_ONCE // (INT8_PANEL * weight.size(1)))
    for rows in weight.detach().split(panels * INT8_PANEL):
        rotated = rotate(rows)
        scales.append(rotated.abs().amax(1) / 127)
        steps = torch.where(scales[-1] == 0, 1, scales[-1])[:, None]
        codes.append(pack(rotated.div_(steps).round_().clamp_(-127, 127)))
    return torch.cat(codes), torch.cat(scales)


def rotated_weight(codes: Tensor, scales: Tensor) -> Tensor:
    return unpack(codes, scales.size(0)) * scales[:, None]


def dequantize(codes: Tensor, scales: Tensor, inputs: int) -> Tensor:
    return rotate(rotated_weight(codes, scales))[:, :inputs] / INT8_GROUP
