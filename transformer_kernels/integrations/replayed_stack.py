"""A Hugging Face stack whose layers, for one new token, are one step of our decoder.

The stack's own `forward` still makes the embeddings, the rotary tables and the final norm. It runs
on a shallow copy of the stack, whose layers are stand-ins that only note their arguments. The last
of them runs the step.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from ..backends.interface import UNBOUNDED
from ..ops.branches import AttentionBranch, Rotary
from ..ops.decoder import Sizes
from ..ops.kept_decoders import Loan, room_for
from ..ops.network import Network
from . import fused_stack, lent_cache
from .batch import Batch
from .batching import MEMORY_MASK
from .fused_stack import Pass, named
from .layout import Arguments
from .parts import user_hooks

_TABLES = "position_embeddings"


class Refusal(Exception):
    """Says why this step must run without the decoder."""


class _StandIn:
    def __init__(self, layer: Any, replayed: "ReplayedStack", is_last: bool) -> None:
        self._layer, self._replayed, self._is_last = layer, weakref.proxy(replayed), is_last

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replayed.answer(self._layer, self._is_last, args, kwargs)


class ReplayedStack:
    """Serves one cache, from its first step until `close`."""

    def __init__(self, stack: Any, arguments: Arguments, expected_steps: int) -> None:
        self.stack, self.fusion, self.expected_steps = stack, stack._fusion, expected_steps
        self.layout = self.fusion.layout
        self.parts = {layer: parts for layer, (parts, _) in _pass(stack, arguments).layers.items()}
        self.options = _options(arguments)
        self.memory_mask = arguments.get(MEMORY_MASK)
        self.starts = _starts(arguments.get(self.layout.mask or ""))
        self.batch = Batch(True, (1, UNBOUNDED))  # so long that each window counts
        self.copy = object.__new__(type(stack))
        stand_ins = [_StandIn(x, self, n == len(self.parts)) for n, x in enumerate(self.parts, 1)]
        vars(self.copy).update(vars(stack), **{self.layout.layers: stand_ins})
        self.calls: list[Arguments] = []
        self.borrower: lent_cache.Borrower | None = None

    def is_full(self) -> bool:
        return self.loan.decoder.length == self.loan.decoder.sizes.capacity

    def obstacle(self, arguments: Arguments) -> str | None:
        """Why this call is not the next step after the last, if so."""
        if _options(arguments) != self.options:
            return "its arguments change from one step to the next"
        memory_mask = arguments.get(MEMORY_MASK)
        if memory_mask is not self.memory_mask and not torch.equal(memory_mask, self.memory_mask):  # type: ignore[arg-type]
            return "its encoder's mask changes from one step to the next"
        mask, decoder = arguments.get(self.layout.mask or ""), self.loan.decoder
        if mask is not None and not _is_left_padded(mask, decoder.starts, decoder.length + 1):
            return "its mask changes from one step to the next"
        return None

    def step(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        try:
            return fused_stack.forward_without_masks(self.copy, self.fusion, [*args], {**kwargs})
        finally:
            self.calls = []

    def answer(self, layer: Any, is_last: bool, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        arguments = named(self.fusion.layer_names, args, kwargs)
        hidden = arguments[self.fusion.layer_names[0]]
        self.calls.append(arguments)
        if is_last:
            if self.borrower is None:
                self._borrow(hidden, arguments["cache"])
            elif not self.borrower.is_open:
                raise Refusal("its own code reads its cache")
            for place, own in self.tables.items():
                for table, given in zip(own[:2], self.calls[place][_TABLES], strict=True):
                    table.copy_(given)
            hidden = self.loan.decoder.step(hidden[:, 0])[:, None].clone()
        return self.layout.output(hidden, self.parts[layer], self.batch, arguments)

    def close(self) -> None:
        if self.borrower is not None:
            self.borrower.give_back()
            self.loan.give_back()

    def _borrow(self, hidden: Tensor, cache: Any) -> None:
        network, places, users = self._network(hidden)
        if reason := network.obstacle(hidden) or lent_cache.obstacle(
            cache, network, places, hidden
        ):
            raise Refusal(reason)
        rows, length = hidden.size(0), cache.get_seq_length()
        sizes = Sizes(
            rows, room_for(length + self.expected_steps), is_padded=self.starts is not None
        )
        if network.attentions(True):
            keys = cache.cross_attention_cache.get_seq_length()
            sizes = sizes._replace(memories=rows, memory_capacity=room_for(keys - 1))
            mask = self.memory_mask
            if mask is not None and not (mask.shape == (rows, keys) and mask.any(1).all()):
                raise Refusal("its encoder's mask is not that of a plain padded batch")
        self.loan = Loan(self.stack, network, sizes, hidden)
        decoder = self.loan.decoder
        self.tables = {place: decoder.network.blocks[i][0].rotary for place, i in users.items()}
        decoder.starts[:] = 0 if self.starts is None else self.starts
        self.borrower = lent_cache.Borrower(cache, decoder, places, self.memory_mask)

    def _network(self, hidden: Tensor) -> tuple[Network, dict[int, int], dict[int, int]]:
        """Also each attention's index in the cache, and a layer and block for each rotary table."""
        layout, blocks, places, users = self.layout, list[tuple[Any, Any]](), {}, {}
        if layout.clamps_every and hidden.dtype is torch.float16:
            raise Refusal("it clamps its float16 values")
        bias = layout.distance_bias(next(iter(self.parts.values())))
        changes = {"cache": None, "position_bias": bias}  # the decoder applies both itself
        tables: dict[int, Rotary] = {}
        for place, (parts, call) in enumerate(zip(self.parts.values(), self.calls, strict=True)):
            paths = iter(layout.attentions)
            for branch, rate, norm in layout.steps(parts, self.batch, call | changes):
                if rate or _has_dropout(branch):
                    raise Refusal("its dropout is on")
                if type(branch) is AttentionBranch:
                    places[len(blocks)] = parts[next(paths)].layer_idx
                    if branch.transform or (branch.visibility.mask is not None and bias is None):
                        raise Refusal("its attention has options that the decoder lacks")
                    if (given := branch.rotary) is not None:
                        if given.cos is not call.get(_TABLES, [None])[0]:
                            raise Refusal("its layers make their own rotary tables")
                        if id(given.cos) not in tables:
                            cos, sin = (t.expand(len(hidden), 1, -1).clone() for t in given[:2])
                            tables[id(given.cos)] = Rotary(cos, sin, given.interleaved)
                            users[place] = len(blocks)
                        branch = branch._replace(rotary=tables[id(given.cos)])
                blocks.append((branch, norm))
        return Network(blocks, layout.norm_first, distance_bias=bias), places, users


def _pass(stack: Any, arguments: Arguments) -> Pass:
    """Raises unless every layer can be fused, and nobody watches any."""
    layout, cache = stack._fusion.layout, arguments["cache"]
    for half in lent_cache.halves_of(cache):
        if type(half) is not DynamicCache or half.offloading:
            raise Refusal("its cache is not a plain DynamicCache")
    if not layout.calls_every_layer(stack, arguments):
        raise Refusal("it may skip layers")
    if torch.is_grad_enabled():
        raise Refusal("gradients are enabled")
    run = fused_stack.begin(stack, stack._fusion, arguments)
    if isinstance(run, str) or run.obstacle is not None:
        raise Refusal(run if isinstance(run, str) else run.obstacle)
    if fused_stack.is_asked(stack, arguments, "output_hidden_states"):
        raise Refusal("output_hidden_states is set")
    layers = fused_stack.layers_of(stack, layout)
    called = len(layers) if stack.config.is_encoder_decoder else stack.config.num_hidden_layers
    if layers[:called] != list(run.layers):
        raise Refusal("a layer is wrapped, or never called")
    for layer, (parts, _) in run.layers.items():
        if user_hooks(layer) or parts.is_recorded(layout.attentions):
            raise Refusal("a hook or record_attention watches a layer")
    mask = arguments.get(layout.mask or "")
    if mask is not None and not _is_left_padded(mask, _starts(mask), cache.get_seq_length() + 1):
        raise Refusal("its mask hides more than padding on the left")
    return run


def _has_dropout(branch: Any) -> bool:
    parts = (branch, *getattr(branch, "adapters", ()))
    return any(getattr(part, "dropout_p", 0) for part in parts)


def _options(arguments: Arguments) -> Arguments:
    """What must stay the same from step to step."""
    return {
        name: (value.shape[:1], value.dtype) if isinstance(value, Tensor) else value
        for name, value in arguments.items()
        if name != "cache"
    }


def _starts(mask: Any) -> Tensor | None:
    """How many positions each row hides."""
    return (mask == 0).sum(1) if isinstance(mask, Tensor) and mask.dim() == 2 else None


def _is_left_padded(mask: Tensor, starts: Tensor | None, length: int) -> bool:
    if starts is None or mask.shape != (starts.size(0), length) or mask.device != starts.device:
        return False
    first = starts.clamp(max=length - 1)[:, None]  # the new token sees itself
    return torch.equal(mask != 0, torch.arange(length, device=mask.device) >= first)
