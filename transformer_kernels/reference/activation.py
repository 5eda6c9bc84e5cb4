import math

import numpy as np

from .arrays import Array

_erf = np.vectorize(math.erf, otypes=[float])


def activate(x: Array, activation: str | None) -> tuple[Array, Array | float]:
    """The activation's value and slope."""
    if activation is None:
        return x, 1.0
    if activation == "relu":
        return np.maximum(x, 0), x > 0
    if activation == "gelu":
        gate = (1 + _erf(x / math.sqrt(2))) / 2
        return x * gate, gate + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    if activation == "silu":
        gate = np.exp(-np.logaddexp(0, -x))
        return x * gate, gate + x * gate * (1 - gate)
    steepness, cubic = math.sqrt(2 / math.pi), 0.044715
    gate = (1 + np.tanh(steepness * (x + cubic * x**3))) / 2
    return x * gate, gate + 2 * x * gate * (1 - gate) * steepness * (1 + 3 * cubic * x * x)


def gated_activation(gate: Array, up: Array, activation: str = "silu") -> Array:
    return activate(gate, activation)[0] * up


def gated_activation_backward(
    grad_out: Array, gate: Array, up: Array, activation: str = "silu"
) -> tuple[Array, Array]:
    value, slope = activate(gate, activation)
    return grad_out * up * slope, grad_out * value
