import numpy as np

from .arrays import Array, sum_to_shape


def _standardize(input: Array, eps: float, rms: bool) -> tuple[Array, Array]:
    centred = input if rms else input - input.mean(-1, keepdims=True)
    deviation = np.sqrt((centred * centred).mean(-1, keepdims=True) + eps)
    return centred / deviation, deviation


def layer_norm(
    input: Array,
    weight: Array | float = 1.0,
    bias: Array | float = 0.0,
    eps: float = 1e-5,
    rms: bool = False,
) -> Array:
    return _standardize(input, eps, rms)[0] * weight + bias


def layer_norm_backward(
    grad_out: Array, input: Array, weight: Array | float = 1.0, eps: float = 1e-5, rms: bool = False
) -> tuple[Array, Array, Array]:
    """The gradients of the input, the weight and the bias."""
    normal, deviation = _standardize(input, eps, rms)
    grad_normal = grad_out * weight
    grad = grad_normal - normal * (grad_normal * normal).mean(-1, keepdims=True)
    if not rms:
        grad = grad - grad_normal.mean(-1, keepdims=True)
    width = input.shape[-1:]
    return grad / deviation, sum_to_shape(grad_out * normal, width), sum_to_shape(grad_out, width)
