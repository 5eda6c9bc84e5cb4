import numpy as np

from .activation import activate
from .arrays import Array, sum_to_shape


def linear(
    input: Array, weight: Array, bias: Array | float = 0.0, activation: str | None = None
) -> Array:
    return activate(input @ weight.T + bias, activation)[0]


def linear_backward(
    grad_out: Array,
    input: Array,
    weight: Array,
    bias: Array | float = 0.0,
    activation: str | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients of the input, the weight and the bias."""
    grad = grad_out * activate(input @ weight.T + bias, activation)[1]
    leading = list(range(input.ndim - 1))
    grad_weight = np.tensordot(grad, input, (leading, leading))
    return grad @ weight, grad_weight, sum_to_shape(grad, weight.shape[:1])
