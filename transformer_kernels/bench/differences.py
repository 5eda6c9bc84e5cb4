"""How far a model's accelerated results are from its stock ones."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_HIDING_MASKS = ("src_key_padding_mask", "tgt_key_padding_mask")


class Difference(NamedTuple):
    """Both are None if there is nothing to compare."""

    largest: float | None = None  # absolute
    largest_value: float | None = None  # of stock's, for scale


def tensors_in(value: Any) -> list[Tensor]:
    """Those in sequences, mappings and dataclasses. Other objects, such as a cache, are left."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if not isinstance(value, (tuple, list)):
        return []
    return [tensor for part in value for tensor in tensors_in(part)]


class Padding:
    """The rows that `skip_padding` leaves out, as the masks that reach the stacks show them."""

    def __init__(self) -> None:
        self.masks: list[Tensor] = []  # true at padding, and laid out as the rows are

    @contextlib.contextmanager
    def watching(self, stacks: Iterable[nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for stack in stacks:
                hooks.enter_context(stack.register_forward_pre_hook(self._note, with_kwargs=True))
            yield

    def _note(self, stack: Any, args: Any, kwargs: Any) -> None:
        names = list(inspect.signature(type(stack).forward).parameters)[1:]
        for name, mask in (dict(zip(names, args, strict=False)) | kwargs).items():
            if not (isinstance(mask, Tensor) and mask.dim() == 2):
                continue
            if name == "attention_mask":
                self.masks.append(mask == 0)
            elif name in _HIDING_MASKS:
                is_batch_first = stack.layers[0].self_attn.batch_first
                self.masks.append(mask != 0 if is_batch_first else mask.t() != 0)

    def zeroed(self, tensor: Tensor) -> Tensor:
        for mask in self.masks:
            if tensor.is_floating_point() and tensor.shape[:2] == mask.shape:
                rows = mask.to(tensor.device)[(..., *[None] * (tensor.dim() - 2))]
                tensor = tensor.masked_fill(rows, 0)
        return tensor


def difference(stock: Sequence[Tensor], ours: Sequence[Tensor]) -> Difference:
    """Over the floating-point tensors. A NaN on one side alone, or another shape, is infinite."""
    if len(stock) != len(ours):
        return Difference(math.inf, 0.0)
    found = [_difference(a, b) for a, b in zip(stock, ours, strict=True) if a.is_floating_point()]
    return Difference(*map(max, zip(*found, strict=True)))


def _difference(stock: Tensor, ours: Tensor) -> Difference:
    if stock.shape != ours.shape or not stock.numel():
        return Difference(0.0 if stock.shape == ours.shape else math.inf, 0.0)
    dtype = torch.promote_types(stock.dtype, torch.float32)
    stock, ours = (tensor.to_dense().to(stock.device, dtype) for tensor in (stock, ours))
    is_same = (stock == ours) | (stock.isnan() & ours.isnan())
    gaps = (stock - ours).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(is_same, 0)
    return Difference(gaps.max().item(), stock.abs().nan_to_num_(0, 0).max().item())


def equal_share(stock: Sequence[Tensor], ours: Sequence[Tensor]) -> float | None:
    """Of the integers, such as tokens. Sequences that end apart are compared as far as both go."""
    equal = count = 0
    for a, b in zip(stock, ours, strict=False):
        if not a.is_floating_point():
            common = tuple(slice(min(sizes)) for sizes in zip(a.shape, b.shape, strict=True))
            equal += int((a[common] == b[common]).sum())
            count += max(a.numel(), b.numel())
    return equal / count if count else None
