"""Inputs that several cases share."""

import random

import torch
from torch import Tensor

from ..reference.arrays import Array

F32, BF16 = torch.float32, torch.bfloat16
_WORDS = (
    "a the man woman dog child red small two people on in with street ball water runs sits holds"
)


def main_dtype(device: torch.device) -> torch.dtype:
    return BF16 if device.type == "cuda" else F32


def arrays(*tensors: Tensor) -> list[Array]:
    """For the NumPy reference, which has no 16-bit arithmetic to speak of."""
    return [(t.float() if t.is_floating_point() else t).detach().cpu().numpy() for t in tensors]


def made_up_sentences(count: int) -> list[str]:
    """As long as image captions."""
    draw, words = random.Random(0), _WORDS.split()
    lengths = [max(3, round(draw.lognormvariate(2.5, 0.3))) for _ in range(count)]
    return [" ".join(draw.choices(words, k=length)) for length in lengths]


def padding_mask(lengths: Tensor, length: int) -> Tensor:
    return torch.arange(length, device=lengths.device) >= lengths[:, None]
