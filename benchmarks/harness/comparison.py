"""The package's timer, under pytest-benchmark and with the contenders that only the suite has."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from transformer_kernels.bench.timing import Call, Record, Timer

from . import onednn

UNQUANTISED = "ours without int8"


@dataclasses.dataclass(kw_only=True)
class Comparison(Timer):
    benchmark: Any
    full: bool

    def repeat(self, take_turns: Call, rounds: int) -> None:
        self.benchmark.pedantic(take_turns, rounds=rounds)

    def __call__(
        self,
        case: str,
        calls: Mapping[str, Call],
        dtype: torch.dtype = torch.float32,
        *,
        checked: Mapping[str, Call] | None = None,
        stock: str | None = None,
        **options: Any,
    ) -> Record:
        """`stock` names the contender that is a stock model, to be run on oneDNN's products too."""
        if stock and onednn.applies(self.device, dtype):
            calls = {**calls, onednn.NAME: onednn.on_onednn(calls[stock])}
            if checked:
                checked = {**checked, onednn.NAME: onednn.on_onednn(checked[stock])}
        record = super().__call__(case, calls, dtype, checked=checked, **options)
        self.benchmark.extra_info.update(record)
        return record


def compiled_by_layer(stock: nn.Module, layers: Any, dynamic: bool = False) -> nn.Module:
    """A copy whose modules of the classes `layers` are compiled, so that each compiles once."""
    model = copy.deepcopy(stock)
    found = [module for module in model.modules() if isinstance(module, layers)]
    assert found, f"{type(stock).__name__} has no layer to compile"
    for layer in found:
        layer.compile(dynamic=dynamic)
    return model
