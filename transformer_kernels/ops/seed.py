"""The seed of one call's dropout."""

import torch
from torch import Tensor


def draw_seed(dropout_p: float, like: Tensor) -> Tensor | None:
    """Drawn on the device, so it needs no sync and changes with each replay of a CUDA graph."""
    if dropout_p == 0.0:
        return None
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device=like.device)
