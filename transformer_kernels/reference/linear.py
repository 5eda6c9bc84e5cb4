import math

import numpy as np

from .arrays import Array, sum_to_shape

_erf = np.vectorize(math.erf, otypes=[float])


def _activate(x: Array, activation: str | None) -> tuple[Array, Array | float]:
    """The activation's value and slope."""
    if activation is None:
        return x, 1.0
    if activation == "relu":
        return np.maximum(x, 0), x > 0
    if activation == "gelu":
        gate = (1 + _erf(x / math.sqrt(2))) / 2
        return x * gate, gate + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    steepness, cubic = math.sqrt(2 / math.pi), 0.044715
    gate = (1 + np.tanh(steepness * (x + cubic * x**3))) / 2
    return x * gate, gate + 2 * x * gate * (1 - gate) * steepness * (1 + 3 * cubic * x * x)


def linear(
    input: Array, weight: Array, bias: Array | float = 0.0, activation: str | None = None
) -> Array:
    return _activate(input @ weight.T + bias, activation)[0]


def linear_backward(
    grad_out: Array,
    input: Array,
    weight: Array,
    bias: Array | float = 0.0,
    activation: str | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients of the input, the weight and the bias."""
    grad = grad_out * _activate(input @ weight.T + bias, activation)[1]
    leading = list(range(input.ndim - 1))
    grad_weight = np.tensordot(grad, input, (leading, leading))
    return grad @ weight, grad_weight, sum_to_shape(grad, weight.shape[:1])
