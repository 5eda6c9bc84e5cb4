"""What a `Network` is made of, in two forms: run now, or added to a list of CPU launches.

Every tensor has one row for each token.
"""

from typing import Any

from torch import Tensor

from ..backends import torch as composed
from ..backends.interface import Decode
from .attention import band_of
from .branches import LowRank, Norm, Rotary, add_and_norm
from .decode_attention import decode_attention
from .gated_activation import gated_activation_with_dropout
from .int8_weight import Int8Weight
from .linear import ACTIVATIONS, linear
from .rotary import rotary


class Immediate:
    """The public ops, on any device. A norm or an activation may be any function."""

    def linear(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        adapter: LowRank | None = None,
        activation: Any = None,
    ) -> Tensor:
        if adapter is None and activation in ACTIVATIONS:
            return linear(input, weight, bias, activation=activation)
        out = linear(input, weight, bias)
        out = out if adapter is None else adapter.added_to(out, input)
        is_named = activation in ACTIVATIONS
        return (composed.ACTIVATIONS[activation or "identity"] if is_named else activation)(out)

    def gate(self, gate: Tensor, up: Tensor, activation: Any) -> Tensor:
        if activation not in ACTIVATIONS:
            return activation(gate) * up
        return gated_activation_with_dropout(gate, up, activation or "identity", 0.0)

    def norm(self, input: Tensor, norm: Any) -> Tensor:
        return norm(input).to(input.dtype)

    def add_and_norm(
        self, input: Tensor, residual: Tensor, norm: Any, return_sum: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`norm(input + residual)`, if there is a norm, and on request the sum."""
        if isinstance(norm, Norm):
            return add_and_norm(input, residual, 0.0, norm, return_sum)
        total = residual + input
        return total if norm is None else norm(total), total if return_sum else None

    def rotary(self, query: Tensor, key: Tensor, tables: Rotary) -> tuple[Tensor, Tensor]:
        heads = query[:, :, None], key[:, :, None]
        query, key = rotary(*heads, tables.cos, tables.sin, interleaved=tables.interleaved)
        return query[:, :, 0], key[:, :, 0]

    def attend(self, *tensors: Tensor, **options: Any) -> Tensor:
        return decode_attention(*tensors, **options)


class Prepared(Immediate):
    """Allocates each result, which the launches fill. Between these calls, take only views."""

    def __init__(self, launches: Any) -> None:
        """`launches` has the `add` and `add_product` of `replay.Launches`."""
        self.launches = launches

    def linear(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        adapter: LowRank | None = None,
        activation: Any = None,
    ) -> Tensor:
        out = input.new_empty(input.size(0), weight.size(0))
        fused, activation = (None, activation) if adapter else (activation, None)
        if isinstance(weight, Int8Weight):
            operands = input, weight.codes, weight.scales, bias
            self.launches.add("int8_linear", out, *operands, fused or "identity")
        else:
            self.launches.add_product(out, input, weight.t(), bias, fused or "identity")
        if adapter is not None:
            low = self.linear(input, adapter.down.to(input.dtype), None)
            added = self.linear(low, (adapter.up * adapter.scale).to(input.dtype), None)
            out = self.add_and_norm(added, out, None, False)[0]
        if activation is not None:
            self.launches.add("activation_forward", out, out, None, None, 0.0, activation)
        return out

    def gate(self, gate: Tensor, up: Tensor, activation: Any) -> Tensor:
        name, out = activation or "identity", gate.new_empty(gate.shape)
        self.launches.add("gated_activation_forward", out, gate, up, None, 0.0, name)
        return out

    def norm(self, input: Tensor, norm: Any) -> Tensor:
        return self._norm(None, input, None, norm)

    def add_and_norm(
        self, input: Tensor, residual: Tensor, norm: Any, return_sum: bool
    ) -> tuple[Tensor, Tensor | None]:
        total = input.new_empty(input.shape) if return_sum or norm is None else None
        # The norm's kernel is the one that adds. With no norm, its other result goes unused.
        out = self._norm(total, input, residual, norm or Norm(None, None, 1.0, True))
        return total if norm is None and total is not None else out, total if return_sum else None

    def _norm(
        self, total: Tensor | None, input: Tensor, residual: Tensor | None, norm: Norm
    ) -> Tensor:
        out, (weight, bias, eps, rms) = input.new_empty(input.shape), norm
        self.launches.add(
            "layer_norm_forward",
            *(out, total, None, input, residual, weight, bias, None, 0.0, eps, rms),
        )
        return out

    def rotary(self, query: Tensor, key: Tensor, tables: Rotary) -> tuple[Tensor, Tensor]:
        heads = query[:, :, None], key[:, :, None]
        self.launches.add("rotary", *heads, *heads, *tables, False)
        return query, key

    def attend(self, *tensors: Tensor, **options: Any) -> Tensor:
        out = tensors[0].new_empty(tensors[0].shape)
        query, key_cache, value_cache, lengths = tensors
        get, (left, right) = options.get, band_of(options.get("window"), True)
        call = Decode(
            *(query, key_cache, value_cache, lengths),
            *(get("key"), get("value"), get("cache_index")),
            starts=get("starts"),
            bias=get("bias"),
            scale=options["scale"],
            softcap=get("softcap") or 0.0,
            left=left,
            right=right,
        )
        self.launches.add("decode_attention", out, call)
        return out
