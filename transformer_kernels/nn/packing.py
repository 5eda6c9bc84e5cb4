"""A padded batch as one matrix of its real tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor


def can_read_values(tensor: Tensor) -> bool:
    """Whether shapes may depend on the tensor's values: not while a graph is being recorded."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def hidden_positions(padding_mask: Tensor) -> Tensor:
    return padding_mask.isneginf() if padding_mask.is_floating_point() else padding_mask


def zero_padding(batch: Tensor, padding_mask: Tensor, batch_first: bool) -> Tensor:
    hidden = hidden_positions(padding_mask)
    return batch.masked_fill((hidden if batch_first else hidden.t())[..., None], 0.0)


class Packing:
    """Moves between a padded batch and (tokens, width). Making one syncs with a GPU, once."""

    def __init__(self, padding: Tensor, batch_first: bool = True) -> None:
        """`padding` is (batch, length), and True where there is no token."""
        self.padding: Tensor | None = padding
        self.batch, self.length, self.batch_first = *padding.shape, batch_first
        self.masks_keys = False
        present = ~padding
        sequences, self.positions = present.nonzero().unbind(1)
        if batch_first:
            self.rows = sequences * self.length + self.positions
        else:
            self.rows = self.positions * self.batch + sequences
        self.offsets = F.pad(present.sum(1).cumsum(0, dtype=torch.int32), (1, 0))
        self._is_view = batch_first and self.rows.size(0) == padding.numel()

    def pack(self, batch: Tensor) -> Tensor:
        rows = batch.flatten(0, 1)
        return rows if self._is_view else rows.index_select(0, self.rows)

    def unpack(self, tokens: Tensor) -> Tensor:
        """Padded rows are zero."""
        if not self._is_view:
            rows = tokens.new_zeros((self.batch * self.length, *tokens.shape[1:]))
            tokens = rows.index_copy_(0, self.rows, tokens)
        shape = (self.batch, self.length)
        return tokens.unflatten(0, shape if self.batch_first else shape[::-1])


def packing_of(
    batch: Tensor, padding_mask: Tensor | None, batch_first: bool, skips: bool = True
) -> Packing | None:
    """The packing of a batch, or None if the mask is more than padding or cannot be read now.

    Unless it `skips`, it keeps every row, and attention must still mask the padded keys. A mask
    that does not fit also gives None, and is reported by the attention module.
    """
    if batch.dim() != 3 or not can_read_values(batch):
        return None
    shape = batch.shape[:2] if batch_first else batch.shape[1::-1]
    padding = None if padding_mask is None else hidden_positions(padding_mask)
    if padding is not None and padding_mask is not None:
        if (padding.shape, padding.dtype, padding.device) != (shape, torch.bool, batch.device):
            return None
        if padding_mask.is_floating_point() and (
            padding_mask.requires_grad or padding_mask.masked_fill(padding, 0.0).any()
        ):
            return None
        if skips:
            return Packing(padding, batch_first)
    whole = Packing(batch.new_zeros(shape, dtype=torch.bool), batch_first)
    whole.padding, whole.masks_keys = padding, padding is not None
    return whole
