"""Keeps what inference has found out about an encoder's layers, until anything in them changes.

No weight is copied or packed, so an update in place needs no notice.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.blocks import Step
from ..ops import encoder
from ..ops.int8_weight import Int8Weight
from ..ops.network import Network
from .snapshot import Snapshot

_kept: "weakref.WeakKeyDictionary[nn.Module, KeptEncoder]" = weakref.WeakKeyDictionary()


class KeptEncoder:
    def __init__(self, layers: list[Any], survey: Any) -> None:
        self.layers, self.survey, self.snapshot = layers, survey, Snapshot(layers)
        self.encoder: encoder.Encoder | None = None
        self.is_refused = False

    def steps(self, layout: Any, batch: Any, arguments: Any) -> list[Step]:
        layers = self.survey.layers.values()
        return [step for parts, _ in layers for step in layout.steps(parts, batch, arguments)]

    def run(self, rows: Tensor, layout: Any, batch: Any, arguments: Any) -> Tensor | None:
        """The layers' output, or None if this call must run its `steps`."""
        if self.is_refused or batch.own.mask is not None or not encoder.is_suited(rows):
            return None
        if self.encoder is None:
            steps = self.steps(layout, batch, arguments)
            network = Network([(branch, norm) for branch, _, norm in steps], layout.norm_first)
            clamps = layout.clamps_every and rows.dtype is torch.float16
            if clamps or any(rate for _, rate, _ in steps) or not encoder.can_record(network, rows):
                self.is_refused = True
                return None
            self.encoder = encoder.Encoder(network, rows)
        return self.encoder.run(rows, batch.own)


def find(stack: nn.Module, layers: list[Any]) -> KeptEncoder | None:
    kept = _kept.get(stack)
    if kept is None or (kept.layers == layers and kept.snapshot.is_current()):
        return kept
    forget(stack)
    return None


def keep(stack: nn.Module, layers: list[Any], survey: Any) -> KeptEncoder | None:
    """Only on a CPU, where what is kept can hold no memory of a GPU's."""
    weights = (weight for layer in layers for weight in layer.parameters())
    if not all(type(weight) in (nn.Parameter, Int8Weight) and weight.is_cpu for weight in weights):
        return None
    _kept[stack] = kept = KeptEncoder(layers, survey)
    return kept


def forget(stack: nn.Module) -> None:
    _kept.pop(stack, None)
