import numpy as np

from .arrays import Array


def _quarter_turn(x: Array, interleaved: bool) -> Array:
    """Each pair (a, b) becomes (-b, a). Its members are neighbours, or half the width apart."""
    if interleaved:
        return np.stack([-x[..., 1::2], x[..., 0::2]], -1).reshape(x.shape)
    first, second = np.split(x, 2, -1)
    return np.concatenate([-second, first], -1)


def rotary(input: Array, cos: Array, sin: Array, interleaved: bool = False) -> Array:
    """Of a query or a key, (batch, heads, length, dim). The tables are (batch, length, width)."""
    x, rest = np.split(input, [cos.shape[-1]], -1)
    turned = x * cos[:, None] + _quarter_turn(x, interleaved) * sin[:, None]
    return np.concatenate([turned, rest], -1)


def rotary_backward(grad_out: Array, cos: Array, sin: Array, interleaved: bool = False) -> Array:
    """The map is linear, so its gradient needs no input."""
    grad, rest = np.split(grad_out, [cos.shape[-1]], -1)
    turned = grad * cos[:, None] - _quarter_turn(grad * sin[:, None], interleaved)
    return np.concatenate([turned, rest], -1)
