"""What the GPU back ends need to know of a card."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .interface import Decode, decode_capacity
from .torch_internals import constant_under_compile


class Card(NamedTuple):
    architecture: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # bytes that one block may have


_LEAST_SHARED_MEMORY = 99 * 1024
_INTERPRETER = Card(86, 4, _LEAST_SHARED_MEMORY)
_BLOCKS_PER_MULTIPROCESSOR = 4  # enough loads in flight to fill the memory bus
_MOST_SPLITS = 64  # one block merges them all
_FEWEST_KEYS_IN_A_SPLIT = 256  # below this, merging the splits costs more than they gain


@functools.cache
def card(index: int) -> Card:
    """By `Tensor.get_device()`. On the CPU, a small card for Triton's interpreter."""
    if index < 0:
        return _INTERPRETER
    found: Any = torch.cuda.get_device_properties(index)
    architecture = 10 * found.major + found.minor
    return Card(architecture, found.multi_processor_count, found.shared_memory_per_block_optin)


@constant_under_compile
def is_small(index: int) -> bool:
    """Whether the card has the least shared memory of all, as sm_86 and sm_89 do."""
    return card(index).shared_memory <= _LEAST_SHARED_MEMORY


def blocks_to_fill(tensor: Tensor) -> int:
    return _BLOCKS_PER_MULTIPROCESSOR * card(tensor.get_device()).multiprocessors


def decode_partials(out: Tensor, call: Decode) -> Tensor | None:
    """Room to split each sequence's keys across blocks, if the batch alone leaves the card idle.

    A split leaves its weighted values, its largest score and its sum. The count comes from the
    cache's capacity, since reading the lengths would sync.
    """
    batch, kv_heads, value_dim = out.shape[0], call.key_cache.shape[1], out.shape[-1]
    capacity = min(decode_capacity(call), call.left + 1)
    splits = min(blocks_to_fill(out) // (batch * kv_heads), capacity // _FEWEST_KEYS_IN_A_SPLIT)
    if splits <= 1:
        return None
    shape = (batch, out.numel() // (batch * value_dim), min(splits, _MOST_SPLITS), value_dim + 2)
    return out.new_empty(shape, dtype=torch.float32)
