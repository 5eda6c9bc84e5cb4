"""What the layers of one call of a Hugging Face stack share: its masks, and where its rows lie."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.torch_internals import mode_obstacle
from ..ops.branches import Rotary, Visibility
from ..ops.packing import Packing, can_read_values


class Batch:
    """The steps see (batch, length, width), or with a `packing` (rows, width)."""

    def __init__(self, is_causal: bool, shape: tuple[int, ...] | None) -> None:
        self.is_causal = is_causal
        self.shape = shape  # (batch, length), if the stack's arguments show it
        self.padding: Tensor | None = None  # (batch, keys), True where there is no token
        self.packing: Packing | None = None
        self.memory_packing: Packing | None = None
        self.own = self.cross = Visibility(None, None, False, None, None, True)
        self.has_built_masks = False  # whether the layers' own arguments hold the masks
        self.is_split = False  # whether each row of the batch holds several sequences
        self.shares = True  # False if a layer may run again in backward, and so must keep nothing
        self._kept: list[tuple[Any, Any, Any]] = []

    def hide(
        self, padding: Tensor | None, memory_padding: Tensor | None, lowest: float | None
    ) -> None:
        """Padded rows are computed, and only hidden as keys. Eager attention adds `lowest`."""
        self.padding = padding
        self.own = _padded_visibility(padding, self.is_causal, lowest)
        self.cross = _padded_visibility(memory_padding, False, lowest)

    def skip(self, packing: Packing, memory_packing: Packing | None) -> None:
        self.padding, self.packing, self.memory_packing = packing.padding, packing, memory_packing
        self.own = Visibility(None, None, self.is_causal, packing, packing, True)
        self.cross = Visibility(None, None, False, packing, memory_packing, True)

    def split(self, position_ids: Tensor) -> None:
        """A new sequence starts wherever the position does not go up by one."""
        assert self.shape is not None
        starts = F.pad(position_ids.expand(self.shape).diff() != 1, (1, 0), value=True)
        if not can_read_values(starts):
            sequence = starts.cumsum(1)
            mask = sequence[:, None, :, None] == sequence[:, None, None, :]
            self.own = Visibility.of(mask, None, self.is_causal)
            return
        offsets = F.pad(starts.view(-1).nonzero().view(-1), (0, 1), value=starts.numel())
        if offsets.size(0) - 1 > starts.size(0):
            lengths = offsets.diff()
            columns = torch.arange(int(lengths.max()), device=starts.device)
            self.skip(Packing.of(columns >= lengths[:, None]), None)
            self.padding, self.is_split = None, True

    def pack(self, hidden: Tensor) -> Tensor:
        if self.packing is None:
            return hidden
        return hidden.flatten(0, 1) if self.is_split else self.packing.pack(hidden)

    def unpack(self, rows: Tensor) -> Tensor:
        if self.packing is None:
            return rows
        return rows.unflatten(0, self.shape) if self.is_split else self.packing.unpack(rows)

    def rotary(self, cos: Tensor, sin: Tensor) -> Rotary:
        """From transformers' (batch or 1, length, width) tables, laid out as the rows are."""
        if self.packing is None or self.shape is None:
            return Rotary(cos, sin)
        shape = (*self.shape, -1)

        def packed() -> Rotary:
            return Rotary(self.pack(cos.expand(shape))[None], self.pack(sin.expand(shape))[None])

        return self.once("rotary", cos, packed)

    def memory(self, states: Tensor) -> Tensor:
        """The encoder's states, as `cross` expects them."""
        packing = self.memory_packing
        if packing is None:
            return states
        return self.once("memory", states, lambda: packing.pack(states))

    def once(self, name: str, source: Any, make: Callable[[], Any]) -> Any:
        """`make()`, which later layers reuse if they give this name and this very source."""
        if not self.shares:
            return make()
        for kept_name, kept_source, value in self._kept:
            if kept_name == name and kept_source is source:
                return value
        value = make()
        self._kept.append((name, source, value))
        return value


def _padded_visibility(padding: Tensor | None, is_causal: bool, lowest: float | None) -> Visibility:
    if padding is None or lowest is None:
        return Visibility(None, padding, is_causal, None, None, True)
    return Visibility.of(padding[:, None, None, :] * lowest, None, is_causal)


def can_count(padding: Tensor) -> bool:
    """Whether a packing can be made now. Compiled code takes its size as a symbol."""
    return can_read_values(padding) or (torch.compiler.is_compiling() and not mode_obstacle())


def packs_under_window(mask: Tensor, window: int | None) -> bool:
    """A window counts the padding between two tokens, and packed rows have none."""
    if window is None or window >= mask.size(1):
        return True
    if not can_read_values(mask):
        return False
    is_token = (mask != 0).to(torch.int8)
    starts = (is_token.diff() == 1).sum(1) + is_token[:, 0]
    return bool((starts <= 1).all())
