"""A model of how Hopper's tensor cores round, which Triton's interpreter leaves out."""

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_KEPT_BITS = 25  # of each term, below the largest one's leading bit: float32's 23, and two more
_BYTES_A_STEP = 32  # of each operand's row, in one instruction


def _truncated(values, exponents, bits):
    quantum = np.ldexp(1.0, exponents - 1 - bits)
    return np.trunc(values / quantum) * quantum


def multiply(left, right, total, step):
    """Terms are exact, but lose their low bits when aligned, and each sum is cut toward zero."""
    left, right, total = (matrix.astype(np.float64) for matrix in (left, right, total))
    for start in range(0, left.shape[1], step):
        terms = left.T[start : start + step, :, None] * right[start : start + step, None]
        terms = np.concatenate([terms, total[None]])
        total = _truncated(terms, np.frexp(np.abs(terms).max(0))[1], _KEPT_BITS).sum(0)
        total = _truncated(total, np.frexp(total)[1], 23)
    return total.astype(np.float32)


def use_model(monkeypatch):
    """Goes on top of `interpreter.mended`. Returns the precision of each product that then runs."""
    exact, precisions = interpreter.InterpreterBuilder.create_dot, []

    def dot(self, left, right, total, precision, *rest):
        precisions.append("16-bit" if left.data.itemsize == 2 else precision.name.lower())
        if precisions[-1] == "ieee":
            return exact(self, left, right, total, precision, *rest)
        operands = []
        for operand in (left, right):
            data = operand.data
            if operand.dtype.scalar == tl.bfloat16:
                data = (data.astype(np.uint32) << 16).view(np.float32)
            elif operand.dtype.scalar == tl.float32:  # TF32 ignores the low 13 bits
                data = (np.ascontiguousarray(data).view(np.int32) & -0x2000).view(np.float32)
            operands.append(data)
        result = multiply(*operands, total.data, _BYTES_A_STEP // left.data.itemsize)
        return interpreter.TensorHandle(result, tl.float32)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
    return precisions
