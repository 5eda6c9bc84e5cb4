"""Keeps decoders on a GPU between calls, since capturing a graph costs as much as many steps.

A graph reads memory by address. So a call reads its network from the model anew, and takes a kept
decoder only if every option is equal and every weight matrix lies where it did. Vectors and tables,
which a model may compute afresh, are copied into the decoder's own. A kept decoder holds no weight,
and serves one call at a time.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.torch_internals import copy_each
from . import routing
from .branches import AttentionBranch, Rotary, Visibility
from .decoder import Decoder, Sizes
from .int8_weight import Int8Weight
from .network import Network

MOST_DECODERS = 8  # in a process
MOST_OF_THE_MEMORY = 1 / 16  # of a GPU's, for the caches of all those on it
_SMALLEST_ROOM = 128


class _Kept(NamedTuple):
    owner: int
    key: Any
    decoder: Decoder
    copies: list[Tensor]
    is_idle: Any  # an event, since the next call may be on another stream


_kept: list[_Kept] = []  # the most recently used is last
_owners: set[int] = set()
_lock = threading.RLock()  # a collected owner is forgotten on whichever thread allocates


def room_for(length: int) -> int:
    """A capacity above `length`. It takes few values, so that calls can share a decoder."""
    unit = max(_SMALLEST_ROOM, 2 ** (length.bit_length() - 2))
    return (length // unit + 1) * unit


def is_worth_keeping(like: Tensor) -> bool:
    return like.is_cuda


class Loan:
    """A decoder for one call of `owner`'s. `give_back` offers it to later calls."""

    def __init__(self, owner: object, network: Network, sizes: Sizes, like: Tensor) -> None:
        self._owner, self._key, self._copies = owner, None, []
        if not is_worth_keeping(like) or network.obstacle(like) is not None:
            self.decoder = Decoder(network, sizes, like)
            return
        places: dict[int, int] = {}  # of the tensors to copy, by their id
        values: dict[int, Tensor] = {}

        def describe(tensor: Tensor, is_copied: bool) -> Any:
            if isinstance(tensor, Int8Weight):
                return describe(tensor.codes, False), describe(tensor.scales, False), tensor.inputs
            if not is_copied:
                return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            place = places.setdefault(id(tensor), len(places))
            values[place] = tensor
            return place, tensor.shape, tensor.dtype

        settings = torch.backends.cuda.matmul.fp32_precision, torch.is_inference_mode_enabled()
        self._key = _mapped(network, describe), sizes, like.device, routing.pinned(), settings
        if kept := _take(id(owner), self._key):
            self.decoder, self._copies = kept.decoder, kept.copies
            torch.cuda.current_stream(like.device).wait_event(kept.is_idle)
            copy_each(self._copies, list(values.values()))
            self.decoder.restart(0)
        else:
            self.decoder = Decoder(network, sizes, like)
            self._copies = [tensor.detach().clone() for tensor in values.values()]
        self.decoder.network = _mapped(
            network, lambda tensor, copied: self._copies[places[id(tensor)]] if copied else tensor
        )

    def give_back(self) -> None:
        key, self._key, decoder = self._key, None, self.decoder
        if key is None:
            return
        del decoder.network
        device, owner = decoder.input.device, id(self._owner)
        is_idle = torch.cuda.current_stream(device).record_event()
        budget = MOST_OF_THE_MEMORY * torch.cuda.get_device_properties(device).total_memory
        if _bytes(decoder) > budget:
            return
        with _lock:
            if owner not in _owners:
                _owners.add(owner)
                weakref.finalize(self._owner, _bury, owner)
            _kept.append(_Kept(owner, key, decoder, self._copies, is_idle))
            while len(_kept) > MOST_DECODERS or _bytes_on(device) > budget:
                del _kept[0]


def forget(owner: object) -> None:
    """Frees the decoders that are kept for it."""
    _drop(id(owner))


def _drop(owner: int) -> None:
    with _lock:
        _kept[:] = [kept for kept in list(_kept) if kept.owner != owner]


def _bury(owner: int) -> None:
    _owners.discard(owner)
    _drop(owner)


def _take(owner: int, key: Any) -> _Kept | None:
    with _lock:
        found = next((k for k in list(_kept) if k.owner == owner and k.key == key), None)
        _kept[:] = [kept for kept in list(_kept) if kept is not found]
    return found


def _bytes(decoder: Decoder) -> int:
    return sum(cache.nbytes for cache in decoder.caches.values())


def _bytes_on(device: torch.device) -> int:
    return sum(_bytes(kept.decoder) for kept in list(_kept) if kept.decoder.input.device == device)


def _mapped(network: Network, function: Callable[[Tensor, bool], Any]) -> Any:
    """With `function(tensor, whether it is copied)` in place of each tensor that a step reads."""

    def visit(value: Any, is_table: bool = False) -> Any:
        if isinstance(value, Tensor):
            return function(value, is_table or value.dim() < 2)
        if type(value) is Visibility:
            return None
        if type(value) is AttentionBranch and value.memory is not None:
            value = value._replace(memory=True)  # type: ignore[arg-type]
        if not isinstance(value, (tuple, list)):
            return value
        fields = [visit(field, type(value) is Rotary) for field in value]
        return tuple.__new__(type(value) if isinstance(value, tuple) else tuple, fields)

    rest = visit(network._replace(distance_bias=None))
    return rest._replace(distance_bias=visit(network.distance_bias, True))
