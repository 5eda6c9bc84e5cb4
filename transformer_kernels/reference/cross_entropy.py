import numpy as np

from .arrays import Array
from .softmax import softmax


def _target_mass(
    target: Array, classes: int, weight: Array | float, smoothing: float, ignore_index: int
) -> Array:
    """How much each class counts in each row's loss."""
    mass = (1 - smoothing) * (np.arange(classes) == target[:, None]) + smoothing / classes
    return mass * weight * (target != ignore_index)[:, None]


def _capped(logits: Array, softcap: float | None) -> tuple[Array, Array | float]:
    """The logits under the soft cap, and its slope."""
    if softcap is None:
        return logits, 1.0
    ratio = np.tanh(logits / softcap)
    return softcap * ratio, 1 - ratio**2


def cross_entropy(
    logits: Array,
    target: Array,
    weight: Array | float = 1.0,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    softcap: float | None = None,
) -> Array:
    """The loss of each row of (rows, classes)."""
    mass = _target_mass(target, logits.shape[1], weight, label_smoothing, ignore_index)
    logits, _ = _capped(logits, softcap)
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
    softcap: float | None = None,
) -> Array:
    mass = _target_mass(target, logits.shape[1], weight, label_smoothing, ignore_index)
    logits, slope = _capped(logits, softcap)
    return (softmax(logits) * mass.sum(-1, keepdims=True) - mass) * slope * grad_losses[:, None]
