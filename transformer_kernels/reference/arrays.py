from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]


def sum_to_shape(array: Array, shape: tuple[int, ...]) -> Array:
    """The gradient of broadcasting from `shape`."""
    padded = (1,) * (array.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return array.sum(axes).reshape(shape)
