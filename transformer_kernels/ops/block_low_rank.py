"""LoRA in a block's node. Only the narrow product is kept; the dropout is drawn again."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from ..backends import load
from ..backends.products import add_product, product, wide_product
from .block_options import Name, Options


def _dropped(options: Options, index: int, rows: Tensor) -> Tensor:
    seed = options.adapter_seeds[index]
    if seed is None:
        return rows
    rows, rate = rows.contiguous(), options.branch.adapters[index].dropout_p
    out = torch.empty_like(rows)
    load(options.backend).activation_forward(out, rows, None, seed, rate, "identity")
    return out


def add_low_rank(
    options: Options, index: int, down: Tensor, up: Tensor, rows: Tensor, projected: Tensor
) -> Tensor:
    """Adds that adapter's share to `projected`, and returns the narrow product, scaled."""
    low = product(options.backend, _dropped(options, index, rows), down.t())
    if (scale := options.branch.adapters[index].scale) != 1:
        low *= scale
    add_product(options.backend, projected, low, up.t())
    return low


class LowRankBackward:
    """Of one adapter, given its projection's gradient and what the forward pass kept."""

    def __init__(
        self, options: Options, index: int, upstream: Tensor, down: Tensor, up: Tensor, low: Tensor
    ) -> None:
        self.options, self.index, self.upstream = options, index, upstream
        self.down, self.low = down, low
        self.grad_low = product(options.backend, upstream, up)
        if (scale := options.branch.adapters[index].scale) != 1:
            self.grad_low *= scale

    def add_to_input(self, grad_rows: Tensor) -> None:
        options, index = self.options, self.index
        if options.adapter_seeds[index] is None:
            add_product(options.backend, grad_rows, self.grad_low, self.down)
        else:
            share = product(options.backend, self.grad_low, self.down)
            grad_rows += _dropped(options, index, share)

    def fill(self, rows: Tensor, wanted: Container[Name], grads: dict[Name, Any]) -> None:
        options, index = self.options, self.index
        down, up = options.branch.adapters[index][:2]
        if (index, "down") in wanted:
            grad = grads[index, "down"] = down.new_empty(down.shape)
            wide_product(options.backend, grad, self.grad_low.t(), _dropped(options, index, rows))
        if (index, "up") in wanted:
            grad = grads[index, "up"] = up.new_empty(up.shape)
            wide_product(options.backend, grad, self.upstream.t(), self.low)
