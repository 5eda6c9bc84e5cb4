import numpy as np

from .arrays import Array


def softmax(input: Array, mask: Array | None = None, scale: float = 1.0) -> Array:
    """A bool mask keeps where True, and a float one is added. A wholly hidden row is zero."""
    scores = input * scale
    if mask is not None and mask.dtype == np.bool_:
        scores = np.where(mask, scores, -np.inf)
    elif mask is not None:
        # A bias is added in float32, where one such as -1e9 swallows the score.
        scores = np.where(abs(mask) >= 2**24, (scores + mask).astype(np.float32), scores + mask)
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    powers = np.exp(scores - np.where(top == -np.inf, 0, top))
    total = powers.sum(-1, keepdims=True)
    return powers / np.where(total == 0, 1, total)


def softmax_backward(grad_out: Array, out: Array) -> Array:
    """The gradient of the scores: the mask's as it is, and the input's once scaled."""
    return out * (grad_out - (grad_out * out).sum(-1, keepdims=True))
