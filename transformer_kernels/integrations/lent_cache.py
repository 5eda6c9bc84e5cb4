"""Moves the keys of a transformers cache into our decoder, and back.

Meanwhile the cache is a `LentCache`. It answers what `generate` asks on each step, and any other
use brings the keys back first, so that nobody sees anything but a stock cache.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from ..ops.decoder import Decoder
from ..ops.network import Network, head_size

_BORROWER, _FLAGS = "_borrower", "_flags"
_KINDS_OF_LAYER = ("is_sliding", "is_linear", "is_dummy")  # mask builders ask these on each step


def halves_of(cache: Any) -> tuple[Any, ...]:
    """That of the self-attentions, and then any for the attentions to an encoder's states."""
    if type(cache) is EncoderDecoderCache:
        return cache.self_attention_cache, cache.cross_attention_cache
    return (cache,)


def obstacle(cache: Any, network: Network, places: dict[int, int], like: Tensor) -> str | None:
    """Why the cache cannot be lent, if so. `places` has each attention's index in its half."""
    halves, length = halves_of(cache), cache.get_seq_length()
    for to_memory in (False, True):
        branches = network.attentions(to_memory)
        if len({places[index] for index in branches}) < len(branches):
            return "its layers share their keys"
        for index, branch in branches.items():
            layers = halves[to_memory].layers if to_memory < len(halves) else []
            layer = layers[places[index]] if places[index] < len(layers) else None
            if type(layer) is DynamicSlidingWindowLayer:
                is_known = branch.window == (layer.sliding_window - 1, None)
                is_known = is_known and not getattr(layer, "record_past", False)
            else:
                is_known = type(layer) is DynamicLayer
            keys = getattr(layer, "keys", None)
            if not is_known or keys is None or keys.dim() != 4:
                return "a layer of its cache is not one that we know"
            shape = (like.size(0), branch.kv_heads, keys.size(2), head_size(branch))
            if (keys.shape, keys.dtype, keys.device) != (shape, like.dtype, like.device):
                return "its cache has another shape, dtype or device than its layers"
            if not to_memory and layer.get_seq_length() != length:  # type: ignore[union-attr]
                return "the layers of its cache differ in length"
    return None


class Borrower:
    """Holds the cache only weakly, so that one which nobody wants is never filled again."""

    def __init__(
        self, cache: Any, decoder: Decoder, places: dict[int, int], memory_mask: Tensor | None
    ) -> None:
        halves = halves_of(cache)
        self.decoder, self.is_open, self.is_reordered = decoder, True, False
        self.halves = [weakref.ref(half) for half in halves]
        self.places = {index: places[index] for index in decoder.network.attentions(False)}
        decoder.restart(cache.get_seq_length())
        if len(halves) == 2:
            self._copy_memory(halves[1], places, memory_mask)
        for index, place in self.places.items():
            layer, own = halves[0].layers[place], decoder.caches[index]
            held = slice(decoder.length - layer.keys.size(2), decoder.length)
            own[0, :, :, held], own[1, :, :, held] = layer.keys, layer.values
        for place in self.places.values():
            halves[0].layers[place].keys = halves[0].layers[place].values = None
        for half in halves:
            vars(half)[_FLAGS] = {name: getattr(half, name, None) for name in _KINDS_OF_LAYER}
            vars(half)[_BORROWER], half.__class__ = self, LentCache

    def _copy_memory(self, half: Any, places: dict[int, int], mask: Tensor | None) -> None:
        """Without its padding, so that a length describes each sequence's keys."""
        decoder = self.decoder
        rows = torch.arange(decoder.count, device=decoder.input.device)
        order = None
        if mask is not None and ((mask[:, :-1] == 0) & (mask[:, 1:] != 0)).any():
            order = (mask == 0).argsort(dim=1, stable=True)
        for index in decoder.network.attentions(True):
            layer = half.layers[places[index]]
            for own, given in zip(decoder.caches[index], (layer.keys, layer.values), strict=True):
                if order is not None:
                    given = given[rows[:, None], :, order].transpose(1, 2)
                own[:, :, : given.size(2)] = given
            decoder.memory_lengths[:] = given.size(2) if mask is None else (mask != 0).sum(1)
        decoder.memory_rows.copy_(rows)

    def give_back(self) -> None:
        if not self.is_open:
            return
        self.is_open, decoder = False, self.decoder
        own, *others = halves = [half() for half in self.halves]
        for half in halves:
            if half is not None:
                half.__class__ = DynamicCache
                del vars(half)[_BORROWER], vars(half)[_FLAGS]
        for index, place in self.places.items() if own is not None else ():
            layer, first = own.layers[place], 0  # type: ignore[union-attr]
            if layer.is_sliding:
                first = max(0, decoder.length - layer.sliding_window + 1)
                layer.cumulative_length = decoder.length
            layer.keys, layer.values = decoder.gathered(index, first)
        for half in others:
            if half is not None and self.is_reordered:
                half.reorder_cache(decoder.memory_rows.long())


def _remembered(flag: str) -> Any:
    return property(lambda cache: vars(cache)[_FLAGS][flag])


class LentCache(DynamicCache):
    is_compileable = False
    is_sliding, is_linear, is_dummy = map(_remembered, _KINDS_OF_LAYER)

    @property
    def layers(self) -> Any:  # type: ignore[override]
        vars(self)[_BORROWER].give_back()
        return self.layers

    @layers.setter
    def layers(self, layers: Any) -> None:
        vars(self)[_BORROWER].give_back()
        self.layers = layers

    def __len__(self) -> int:
        return len(vars(self)["layers"])

    def __reduce_ex__(self, protocol: Any) -> Any:
        vars(self)[_BORROWER].give_back()
        return self.__reduce_ex__(protocol)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        borrower = vars(self)[_BORROWER]
        if borrower.halves[0]() is self and layer_idx in borrower.places.values():
            return borrower.decoder.length
        return vars(self)["layers"][layer_idx].get_seq_length()

    def reorder_cache(self, beam_idx: Tensor) -> None:  # type: ignore[override]
        borrower = vars(self)[_BORROWER]
        if beam_idx.shape != (borrower.decoder.count,):
            borrower.give_back()
            self.reorder_cache(beam_idx)
        elif borrower.halves[0]() is self:  # which moves the other half's rows too
            borrower.decoder.select(beam_idx.to(borrower.decoder.input.device))
            borrower.is_reordered = True
