import numpy as np

from .arrays import Array
from .softmax import softmax


def _target_mass(
    target: Array, classes: int, weight: Array | float, smoothing: float, ignore_index: int
) -> Array:
    """How much each class counts in each row's loss."""
    mass = (1 - smoothing) * (np.arange(classes) == target[:, None]) + smoothing / classes
    return mass * weight * (target != ignore_index)[:, None]


def cross_entropy(
    logits: Array,
    target: Array,
    weight: Array | float = 1.0,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
) -> Array:
    """The loss of each row of (rows, classes)."""
    mass = _target_mass(target, logits.shape[1], weight, label_smoothing, ignore_index)
    shifted = logits - logits.max(-1, keepdims=True)
    surprise = np.log(np.exp(shifted).sum(-1, keepdims=True)) - shifted
    return (mass * np.where(mass == 0, 0, surprise)).sum(-1)


def cross_entropy_backward(
    grad_losses: Array,
    logits: Array,
    target: Array,
    weight: Array | float = 1.0,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
) -> Array:
    mass = _target_mass(target, logits.shape[1], weight, label_smoothing, ignore_index)
    return (softmax(logits) * mass.sum(-1, keepdims=True) - mass) * grad_losses[:, None]
