import functools

import numpy as np

from .arrays import Array
from .linear import linear

GROUP = 64
_HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6)


def _rotated_groups(rows: Array) -> Array:
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % GROUP)))
    return padded.reshape(len(rows), -1, GROUP) @ _HADAMARD


def _rounded(values: Array, axes: tuple[int, ...]) -> Array:
    step = np.abs(values).max(axes, keepdims=True) / 127
    return np.rint(values / np.where(step == 0, 1, step)) * step


def int8_linear(
    input: Array,
    weight: Array,
    bias: Array | float = 0.0,
    activation: str | None = None,
    rounds_input: bool = False,
) -> Array:
    """Both matrices are rotated in groups, which leaves their product as it is, and then rounded.

    A row of the weight has one scale. The CPU kernel rounds the input too, with one for each group.
    """
    rows, columns = _rotated_groups(input) / GROUP, _rounded(_rotated_groups(weight), (1, 2))
    rows = _rounded(rows, (2,)) if rounds_input else rows
    return linear(rows.reshape(len(input), -1), columns.reshape(len(weight), -1), bias, activation)
