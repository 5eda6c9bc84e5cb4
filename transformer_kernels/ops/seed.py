"""The seed of one call's dropout."""

import torch
from torch import Tensor

from . import routing


def draw_seed(dropout_p: float, like: Tensor) -> Tensor | None:
    """Drawn on the device, so it needs no sync and changes with each replay of a CUDA graph.

    A device without our kernels gets none, and uses torch's dropout. That depends on the device
    alone, so that a recomputation on another back end still draws the same mask.
    """
    if dropout_p == 0.0 or not routing.has_kernels(like.device):
        return None
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device=like.device)
