"""What a residual block is made of: weights and options, and what they compute, op by op.

These hold tensors and no modules, so a short adapter fits them to any model's layout.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import shared_masks
from ..backends import torch as composed
from .attention import Window, scaled_dot_product_attention, varlen_attention
from .dropout import dropout
from .gated_activation import gated_activation_with_dropout
from .layer_norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from .linear import ACTIVATIONS, linear
from .packing import Packing
from .rotary import rotary


class Norm(NamedTuple):
    """Along the last dimension."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float
    rms: bool = False

    def __call__(self, input: Tensor) -> Tensor:
        if self.rms:
            return rms_norm(input, input.shape[-1:], self.weight, self.eps)
        return layer_norm(input, input.shape[-1:], self.weight, self.bias, self.eps)


class LowRank(NamedTuple):
    """LoRA: adds `scale * up(down(dropout(x)))` to a projection, computed in that one's dtype."""

    down: Tensor  # (rank, in_features)
    up: Tensor  # (out_features, rank)
    scale: float = 1.0
    dropout_p: float = 0.0

    def added_to(self, projected: Tensor, input: Tensor) -> Tensor:
        down, up = self.down.to(projected.dtype), self.up.to(projected.dtype)
        low = linear(dropout(input.to(projected.dtype), self.dropout_p), down)
        return projected + linear(low * self.scale, up)


class Rotary(NamedTuple):
    """The tables are (batch or 1, length, width), and for packed rows (1, rows, width)."""

    cos: Tensor
    sin: Tensor
    interleaved: bool = False


class Visibility(NamedTuple):
    """Which keys each query sees. It is made by `Visibility.of`, once for a pass of a stack."""

    mask: Tensor | None  # broadcasts to (batch, heads, queries, keys); True keeps, a float is added
    key_padding: Tensor | None  # (batch, keys); True hides, and a float is added
    is_causal: bool  # aligns the first query with the first key
    queries: Packing | None  # both packings or neither; they stand for the key padding
    keys: Packing | None
    batch_first: bool

    @staticmethod
    def of(
        mask: Tensor | None = None,
        key_padding: Tensor | None = None,
        is_causal: bool = False,
        queries: Packing | None = None,
        keys: Packing | None = None,
        batch_first: bool = True,
    ) -> "Visibility":
        """Every layer and the backward pass share one summary of `mask`, so it must not change."""
        if mask is not None and composed.is_eager(mask):
            mask = shared_masks.share(mask)
        if key_padding is not None and torch.is_grad_enabled():
            key_padding = key_padding.clone()  # the caller may refill it before backward
        return Visibility(mask, key_padding, is_causal, queries, keys, batch_first)


class AttentionBranch(NamedTuple):
    """Projections, attention and the output projection."""

    weights: Sequence[Tensor]  # (query, key, value, output), or with the first three as one matrix
    biases: Sequence[Tensor | None]
    heads: int
    kv_heads: int
    visibility: Visibility
    memory: Tensor | None = None  # the source of keys and values, if that is not the input
    dropout_p: float = 0.0
    scale: float | None = None
    window: Window | None = None
    # Any other function of query and key, each (..., heads, dim). It follows norms and rotary.
    transform: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    recorded: list[Tensor] | None = None  # receives the attention weights
    adapters: Sequence[LowRank | None] = ()  # none, or an entry for each weight
    output_norm: Norm | None = None
    query_norm: Norm | None = None  # of each head, before rotary
    key_norm: Norm | None = None
    rotary: Rotary | None = None
    softcap: float | None = None
    # Is given this call's key and value, each (..., kv_heads, dim), as they are attended to.
    store: Callable[[Tensor, Tensor], object] | None = None
    # From this call's keys and values to all that it attends to, as (batch, kv_heads, length, dim).
    # The masks cover all of those, and the rows must not be packed.
    cache: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None

    def __call__(self, input: Tensor) -> Tensor:
        source = input if self.memory is None else self.memory
        head_dim = self.weights[-1].size(1) // self.heads
        parameters = self.weights[:-1], self.biases[:-1]
        counts = self.heads, self.kv_heads, self.kv_heads
        query, key, value = project(
            (input, source, source), *parameters, counts, head_dim, self.adapters[:-1]
        )
        query = query if self.query_norm is None else self.query_norm(query).to(value.dtype)
        key = key if self.key_norm is None else self.key_norm(key).to(value.dtype)
        if self.rotary is not None:
            query, key = self._turned(query, key, self.rotary)
        if self.transform is not None:
            query, key = self.transform(query, key)
        if self.store is not None:
            self.store(key, value)
        return _project_out(self, self.attend(query, key, value).flatten(-2))

    def recall(self, key: Tensor, value: Tensor, input: Tensor) -> Tensor:
        """Attends to a memory whose (batch, kv_heads, length, dim) key and value are at hand."""
        query = _projection(self, 0, input).unflatten(-1, (self.heads, -1))
        out = self.attend(query, key.transpose(1, 2), value.transpose(1, 2))
        return _project_out(self, out.flatten(-2))

    def _turned(self, query: Tensor, key: Tensor, tables: Rotary) -> tuple[Tensor, Tensor]:
        shapes, order, back = (query.shape, key.shape), (0, 2, 1, 3), (0, 2, 1, 3)
        if self.visibility.queries is not None:
            query, key = query.flatten(0, -3)[None], key.flatten(0, -3)[None]
        elif not self.visibility.batch_first:
            order, back = (1, 2, 0, 3), (2, 0, 1, 3)
        heads = query.permute(order), key.permute(order)
        query, key = rotary(*heads, tables.cos, tables.sin, interleaved=tables.interleaved)
        return query.permute(back).reshape(shapes[0]), key.permute(back).reshape(shapes[1])

    def needs_positions(self) -> bool:
        """Whether packed rows must go back to their places in the batch for the attention."""
        seen = self.visibility
        if seen.mask is not None or self.recorded is not None:
            return True
        return (seen.is_causal or self.window is not None) and self.memory is not None

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From and to (..., heads, dim)."""
        _, padding, is_causal, queries, keys, batch_first = self.visibility
        if queries is None or keys is None:
            return self._attend_padded(query, key, value, padding, batch_first)
        shape = query.shape
        query, key, value = (heads.flatten(0, -3) for heads in (query, key, value))
        if self.needs_positions():
            padded = queries.unpack(query), keys.unpack(key), keys.unpack(value)
            return queries.pack(self._attend_padded(*padded, keys.padding, True)).reshape(shape)
        offsets, lengths = (queries.offsets, keys.offsets), (queries.length, keys.length)
        options: Any = {"scale": self.scale, "window": self.window, "softcap": self.softcap}
        return varlen_attention(
            query, key, value, *offsets, *lengths, self.dropout_p, is_causal, **options
        ).reshape(shape)

    def _attend_padded(
        self, query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, batch_first: bool
    ) -> Tensor:
        order = (0, 2, 1, 3) if batch_first else (1, 2, 0, 3)
        query, key, value = query.permute(order), key.permute(order), value.permute(order)
        if self.cache is not None:
            key, value = self.cache(key, value)
        out: Any = scaled_dot_product_attention(  # type: ignore[call-overload, misc]
            *(query, key, value),
            self.visibility.mask,
            self.dropout_p,
            self.visibility.is_causal,
            scale=self.scale,
            enable_gqa=self.kv_heads != self.heads,
            key_padding_mask=padding,
            window=self.window,
            softcap=self.softcap,
            need_weights=self.recorded is not None,
        )
        if self.recorded is not None:
            out, weights = out
            self.recorded.append(weights.detach())
        return out.permute((0, 2, 1, 3) if batch_first else (2, 0, 1, 3))


class FeedForwardBranch(NamedTuple):
    """`down(dropout(activation(up(x))))`, or with a gate `activation(gate(x)) * up(x)` inside."""

    # (up, down) or (gate, up, down), or the latter with the first two as one matrix
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    activation: Any  # a name that `linear` takes, or a function of each row alone
    dropout_p: float = 0.0
    adapters: Sequence[LowRank | None] = ()  # none, or an entry for each weight
    output_norm: Norm | None = None

    def __call__(self, input: Tensor) -> Tensor:
        weights, biases, activation, rate, adapters, _ = self
        is_named = activation in ACTIVATIONS
        is_gated = len(weights) == 3 or weights[0].size(0) == 2 * weights[1].size(-1)
        if is_named and not is_gated and not (adapters and adapters[0]):
            hidden = linear(input, weights[0], biases[0], activation=activation, dropout_p=rate)
            return _project_out(self, hidden)
        projected = [_projection(self, index, input) for index in range(len(weights) - 1)]
        if is_gated and len(projected) == 1:
            projected = list(projected[0].chunk(2, -1))
        if is_named and is_gated:
            gate, up = projected
            hidden = gated_activation_with_dropout(gate, up, activation or "identity", rate)
            return _project_out(self, hidden)
        function = composed.ACTIVATIONS[activation or "identity"] if is_named else activation
        hidden = function(projected[0])
        return _project_out(self, dropout(hidden * projected[1] if is_gated else hidden, rate))


Branch = AttentionBranch | FeedForwardBranch


def _projection(branch: Branch, index: int, input: Tensor) -> Tensor:
    out = linear(input, branch.weights[index], branch.biases[index])
    adapter = branch.adapters[index] if branch.adapters else None
    return out if adapter is None else adapter.added_to(out, input)


def _project_out(branch: Branch, hidden: Tensor) -> Tensor:
    out = _projection(branch, -1, hidden)
    return out if branch.output_norm is None else branch.output_norm(out).to(out.dtype)


def project(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    counts: Sequence[int],
    head_dim: int,
    adapters: Sequence[LowRank | None] = (),
) -> list[Tensor]:
    """Each of `inputs` as (..., its count of heads, head_dim).

    With one joint weight, neighbouring inputs that are one tensor share one product.
    """
    sources, groups = [inputs[0]], [[counts[0]]]
    for input, count in zip(inputs[1:], counts[1:], strict=True):
        if len(weights) == 1 and input is sources[-1]:
            groups[-1].append(count)
        else:
            sources.append(input)
            groups.append([count])
    if len(weights) < len(sources):  # split, since each slice's gradient would be a whole matrix
        sizes = [sum(group) * head_dim for group in groups]
        weights, bias = weights[0].split_with_sizes(sizes), biases[0]
        biases = [None] * len(sizes) if bias is None else bias.split_with_sizes(sizes)
        joint = adapters[0] if adapters else None
        adapters = [joint._replace(up=up) for up in joint.up.split(sizes)] if joint else ()
    heads: list[Tensor] = []
    parts = zip(sources, weights, biases, groups, adapters or [None] * len(sources), strict=True)
    for input, weight, bias, group, adapter in parts:
        if bias is not None and bias.dtype != weight.dtype:
            bias = bias.to(weight.dtype)  # torch's attention takes this one in any dtype
        projected = linear(input, weight, bias)
        if adapter is not None:
            projected = adapter.added_to(projected, input)
        projected = projected.view(*input.shape[:-1], sum(group), head_dim)
        heads += projected.split_with_sizes(group, -2) if len(group) > 1 else [projected]
    return heads


def add_and_norm(
    input: Tensor, residual: Tensor | None, dropout_p: float, norm: Norm | None, return_sum: bool
) -> tuple[Tensor, Tensor | None]:
    """`norm(residual + dropout(input))`, without any part that is None, and on request the sum."""
    if residual is None or norm is None:
        total = dropout(input, dropout_p) if dropout_p else input
        total = total if residual is None else residual + total
        return total if norm is None else norm(total), total if return_sum else None
    add: Any = add_rms_norm if norm.rms else add_layer_norm
    parameters = norm[:1] if norm.rms else norm[:2]
    out = add(input, residual, *parameters, norm.eps, dropout_p=dropout_p, return_sum=return_sum)
    return out if return_sum else (out, None)
