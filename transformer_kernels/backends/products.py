"""Matrix products on the fastest library that the device has. No autograd and no autocast."""

import torch
from torch import Tensor


def product(
    left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """`left @ right + bias`, contiguous. The operands are matrices with any strides."""
    if out is None:
        out = left.new_empty((left.shape[0], right.shape[1]))
    return (
        torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)
    )


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` is float32."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += product(left, right)


def column_sums(matrix: Tensor, out: Tensor) -> None:
    torch.sum(matrix, 0, out=out)
