"""A padded batch as one matrix of its real tokens."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.cuda import is_current_stream_capturing as is_capturing

from ..backends.torch import require
from ..backends.torch_internals import mode_obstacle
from ..errors import ArgumentError
from . import checks


def can_read_values(tensor: Tensor) -> bool:
    """Whether shapes may depend on the tensor's values: not while a graph is being recorded."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or mode_obstacle()
        or (tensor.is_cuda and is_capturing())
    )


class Packing(NamedTuple):
    """Where a batch's real tokens lie. It is made once, by `Packing.of`, and handed down."""

    padding: Tensor  # (batch, length) bool, True where there is no token
    offsets: Tensor  # (batch + 1,) int32: the packed row at which each sequence starts
    rows: Tensor | None  # each packed row's place in the flattened batch; None if nothing moves
    spare: Tensor | None  # True for the packed rows past the last token; None if there are none

    @staticmethod
    def of(padding: Tensor, *, max_tokens: int | None = None, multiple_of: int = 1) -> "Packing":
        """The packing of a (batch, length) bool mask that is True where there is no token.

        It has as many rows as there are tokens, which on a GPU takes one sync to count. With
        `max_tokens` it has that many rows instead, and nothing is read on the host. Either count
        is rounded up to `multiple_of`, and never exceeds the padded batch's.
        """
        checks.tensor("padding", padding)
        checks.dimensions("padding", padding, "batch", "length")
        if padding.dtype != torch.bool:
            raise ArgumentError(f"padding must be bool, not {padding.dtype}")
        if checks.integer("multiple_of", multiple_of) < 1:
            raise ArgumentError(f"multiple_of must be at least 1, not {multiple_of}")
        padding = padding.clone(memory_format=torch.contiguous_format)  # the caller may refill it
        present = ~padding
        offsets = F.pad(present.sum(1).cumsum(0, dtype=torch.int32), (1, 0))
        if max_tokens is None:
            if padding.is_cuda and not torch.compiler.is_compiling() and is_capturing():
                raise ArgumentError("tokens cannot be counted in a CUDA graph; pass max_tokens")
            rows = present.view(-1).nonzero().view(-1)
            if multiple_of == 1:
                is_whole = can_read_values(rows) and rows.size(0) == padding.numel()
                return Packing(padding, offsets, None if is_whole else rows, None)
            max_tokens = rows.size(0)
        elif checks.integer("max_tokens", max_tokens) < 0:
            raise ArgumentError(f"max_tokens must not be negative, but is {max_tokens}")
        else:
            require(offsets[-1] <= max_tokens, "the batch has more tokens than max_tokens")
        count = checks.smaller(-(-max_tokens // multiple_of) * multiple_of, padding.numel())
        # The tokens come first, in order. Padded places fill the rest, so no place occurs twice.
        is_padding, places = padding.view(-1).to(torch.uint8).sort(stable=True)
        return Packing(padding, offsets, places[:count], is_padding[:count].bool())

    @staticmethod
    def whole(batch: int, length: int, device: torch.device) -> "Packing":
        """Of a batch without padding."""
        padding = torch.zeros((batch, length), dtype=torch.bool, device=device)
        offsets = torch.arange(batch + 1, dtype=torch.int32, device=device) * length
        return Packing(padding, offsets, None, None)

    @property
    def batch(self) -> int:
        return self.padding.size(0)

    @property
    def length(self) -> int:
        return self.padding.size(1)

    @property
    def positions(self) -> Tensor:
        """Each packed row's column in the padded batch."""
        rows = self.rows
        if rows is None:
            rows = torch.arange(self.padding.numel(), device=self.padding.device)
        return rows % max(self.length, 1)

    def pack(self, batch: Tensor) -> Tensor:
        """From (batch, length, ...) to (rows, ...). Spare rows are zero."""
        checks.shape("the padding", self.padding, batch.shape[:2])
        tokens = batch.flatten(0, 1)
        if self.rows is None:
            return tokens
        return self._cleared(tokens.index_select(0, self.rows))

    def unpack(self, tokens: Tensor) -> Tensor:
        """From (rows, ...) to (batch, length, ...). Padded rows are zero."""
        if self.rows is not None:
            batch = tokens.new_zeros((self.padding.numel(), *tokens.shape[1:]))
            tokens = batch.index_copy_(0, self.rows, self._cleared(tokens))
        return tokens.unflatten(0, self.padding.shape)

    def _cleared(self, tokens: Tensor) -> Tensor:
        if self.spare is None:
            return tokens
        return tokens.masked_fill(self.spare[(..., *[None] * (tokens.dim() - 1))], 0)
