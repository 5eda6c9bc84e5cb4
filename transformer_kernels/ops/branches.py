"""What a residual block is made of: weights and options, and what they compute, op by op.

These hold tensors and no modules, so a short adapter fits them to any model's layout.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import shared_masks
from ..backends.torch import is_eager
from .attention import Window, scaled_dot_product_attention, varlen_attention
from .dropout import dropout
from .layer_norm import add_layer_norm, layer_norm, rms_norm
from .linear import ACTIVATIONS, linear
from .packing import Packing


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
        if mask is not None and is_eager(mask):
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
    # Such as rotary positions or a norm of each head: query and key, each (..., heads, dim).
    transform: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    recorded: list[Tensor] | None = None  # receives the attention weights

    def __call__(self, input: Tensor) -> Tensor:
        source = input if self.memory is None else self.memory
        head_dim = self.weights[-1].size(1) // self.heads
        parameters = self.weights[:-1], self.biases[:-1]
        counts = self.heads, self.kv_heads, self.kv_heads
        query, key, value = project((input, source, source), *parameters, counts, head_dim)
        if self.transform is not None:
            query, key = self.transform(query, key)
        out = self._attend(query, key, value)
        return linear(out.flatten(-2), self.weights[-1], self.biases[-1])

    def needs_positions(self) -> bool:
        """Whether packed rows must go back to their places in the batch for the attention."""
        seen = self.visibility
        if seen.mask is not None or self.recorded is not None:
            return True
        return (seen.is_causal or self.window is not None) and self.memory is not None

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        _, padding, is_causal, queries, keys, batch_first = self.visibility
        if queries is None or keys is None:
            return self._attend_padded(query, key, value, padding, batch_first)
        shape = query.shape
        query, key, value = (heads.flatten(0, -3) for heads in (query, key, value))
        if self.needs_positions():
            padded = queries.unpack(query), keys.unpack(key), keys.unpack(value)
            return queries.pack(self._attend_padded(*padded, keys.padding, True)).reshape(shape)
        offsets, lengths = (queries.offsets, keys.offsets), (queries.length, keys.length)
        options: Any = {"scale": self.scale, "window": self.window}
        return varlen_attention(
            query, key, value, *offsets, *lengths, self.dropout_p, is_causal, **options
        ).reshape(shape)

    def _attend_padded(
        self, query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, batch_first: bool
    ) -> Tensor:
        order = (0, 2, 1, 3) if batch_first else (1, 2, 0, 3)
        out: Any = scaled_dot_product_attention(  # type: ignore[call-overload]
            *(heads.permute(order) for heads in (query, key, value)),
            self.visibility.mask,
            self.dropout_p,
            self.visibility.is_causal,
            scale=self.scale,
            enable_gqa=self.kv_heads != self.heads,
            key_padding_mask=padding,
            window=self.window,
            need_weights=self.recorded is not None,
        )
        if self.recorded is not None:
            out, weights = out
            self.recorded.append(weights.detach())
        return out.permute((0, 2, 1, 3) if batch_first else (2, 0, 1, 3))


class FeedForwardBranch(NamedTuple):
    """`down(dropout(activation(up(x))))`, or with a gate `activation(gate(x)) * up(x)` inside."""

    weights: Sequence[Tensor]  # (up, down) or (gate, up, down)
    biases: Sequence[Tensor | None]
    activation: Any  # a name that `linear` takes, or a function of each row alone
    dropout_p: float = 0.0

    def __call__(self, input: Tensor) -> Tensor:
        weights, biases, activation = self.weights, self.biases, self.activation
        is_named, is_gated = activation in ACTIVATIONS, len(weights) == 3
        rate = self.dropout_p if is_named and not is_gated else 0.0
        name = activation if is_named else None
        hidden = linear(input, weights[0], biases[0], activation=name, dropout_p=rate)
        if not is_named:
            hidden = activation(hidden)
        if is_gated:
            hidden = hidden * linear(input, weights[1], biases[1])
        if rate != self.dropout_p:
            hidden = dropout(hidden, self.dropout_p)
        return linear(hidden, weights[-1], biases[-1])


Branch = AttentionBranch | FeedForwardBranch


def project(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    counts: Sequence[int],
    head_dim: int,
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
    heads: list[Tensor] = []
    for input, weight, bias, group in zip(sources, weights, biases, groups, strict=True):
        if bias is not None and bias.dtype != weight.dtype:
            bias = bias.to(weight.dtype)  # torch's attention takes this one in any dtype
        projected = linear(input, weight, bias).view(*input.shape[:-1], sum(group), head_dim)
        heads += projected.split_with_sizes(group, -2) if len(group) > 1 else [projected]
    return heads


def add_and_norm(
    input: Tensor, residual: Tensor | None, dropout_p: float, norm: Norm | None, return_sum: bool
) -> tuple[Tensor, Tensor | None]:
    """`norm(residual + dropout(input))`, without any part that is None, and on request the sum."""
    if residual is None or norm is None or norm.rms:
        total = dropout(input, dropout_p) if dropout_p else input
        total = total if residual is None else residual + total
        return total if norm is None else norm(total), total if return_sum else None
    args = (input, residual, norm.weight, norm.bias, norm.eps)
    if return_sum:
        return add_layer_norm(*args, dropout_p=dropout_p, return_sum=True)
    return add_layer_norm(*args, dropout_p=dropout_p), None
