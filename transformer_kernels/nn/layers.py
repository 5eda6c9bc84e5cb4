"""The encoder and decoder layers, as adapters from their children to residual blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends.torch_internals import children_of, parameters_of
from ..ops.blocks import residual_block
from ..ops.branches import FeedForwardBranch, Norm
from . import blocks
from .attention import MultiheadAttention, attention_branch, has_extra_keys
from .blocks import Function, Step, run_steps
from .drop_in import (
    POSITION_WISE,
    converting_init,
    is_dense,
    is_fusable,
    replaces_base,
    stock_classes,
)
from .masks import as_bias, visibility_of

Attend = Callable[[MultiheadAttention, Tensor], Tensor]

_METHODS = ("_sa_block", "_mha_block", "_ff_block")
_DROPOUTS_AND_NORMS = (("dropout1", "norm1"), ("dropout2", "norm2"), ("dropout3", "norm3"))
_NORMS = (nn.LayerNorm, nn.RMSNorm)
_POSITION_WISE_FUNCTIONS = (
    F.relu,
    F.gelu,
    F.silu,
    F.mish,
    F.elu,
    F.leaky_relu,
    F.tanh,
    torch.relu,
    torch.tanh,
)


def is_position_wise(module: Any, stock: type | None) -> bool:
    """Given what `stock_classes` says of it."""
    return stock in POSITION_WISE and (stock not in _NORMS or len(module.normalized_shape) == 1)


class Parts:
    """A layer's children, and which of them are stock, as found at the start of a call."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.children = layer, children_of(layer)
        self.stock_layer, *classes = stock_classes(layer, *self.children.values())
        self.stock = dict(zip(self.children, classes, strict=True))
        is_decoder = isinstance(layer, nn.TransformerDecoderLayer)
        base = nn.TransformerDecoderLayer if is_decoder else nn.TransformerEncoderLayer
        self.overridden = []
        for name in _METHODS:
            if name in layer.__dict__ or getattr(type(layer), name, 0) is not getattr(
                base, name, 0
            ):
                self.overridden.append(name)

    def is_transparent(self) -> bool:
        """Whether no code of the user's sees inside the layer, so it may run on packed rows."""
        layer = self.layer
        if self.stock_layer is None or self.overridden:
            return False
        if not ("forward" in layer.__dict__ or hasattr(layer, "forward_with")):
            return False
        activation = layer.activation
        if not (isinstance(activation, nn.Module) or activation in _POSITION_WISE_FUNCTIONS):
            return False
        for name, child in self.children.items():
            stock = self.stock[name]
            if not (is_position_wise(child, stock) or self._is_fused_attention(name)):
                return False
        return True

    def _is_fused_attention(self, name: str) -> bool:
        attention = self.children[name]
        return (
            self.stock[name] is nn.MultiheadAttention
            and hasattr(attention, "_recorded")
            and not has_extra_keys(attention)
        )

    def attention(
        self,
        x: Tensor,
        memory: Tensor | None,
        mask: Tensor | None,
        padding: Tensor | None,
        is_causal: bool,
    ) -> Function:
        """The branch that attends to `memory`, or with none to its own input."""
        if memory is None:
            name, method, source = "self_attn", "_sa_block", x
        else:
            name, method, source = "multihead_attn", "_mha_block", memory
        attention = self.children[name]
        is_fused = method not in self.overridden and self._is_fused_attention(name)
        if is_fused and x.dim() == source.dim() == 3 and x.size(2) == attention.embed_dim:
            layout = (attention.num_heads, attention.batch_first)
            visibility = visibility_of(*layout, x, source, mask, padding, is_causal)
            return attention_branch(attention, visibility, memory)

        def branch(x: Tensor) -> Tensor:
            masks = (mask, padding) if is_fused else (as_bias(mask, x), as_bias(padding, x))
            if method in self.overridden:
                inputs = (x,) if memory is None else (x, memory)
                return getattr(self.layer, method)(*inputs, *masks, is_causal=is_causal)
            source = x if memory is None else memory
            options = {"attn_mask": masks[0], "key_padding_mask": masks[1], "is_causal": is_causal}
            return attention(x, source, source, need_weights=False, **options)[0]

        return branch

    def _feed_forward(self) -> Function:
        if "_ff_block" in self.overridden:
            return self.layer._ff_block
        children, stock = self.children, self.stock
        up, dropout, down = children["linear1"], children["dropout"], children["linear2"]
        activation = self.layer.activation
        if not (
            stock["linear1"] is stock["linear2"] is nn.Linear and stock["dropout"] is nn.Dropout
        ):
            return lambda x: down(blocks.dropout(dropout, activation(up(x))))
        # A copied decoder layer hides an activation module behind a function.
        kind = stock.get("activation") if activation is children.get("activation") else None
        if activation is F.relu or kind is nn.ReLU:
            activation = "relu"
        elif activation is F.gelu:
            activation = "gelu"
        elif kind is nn.GELU:
            activation = "gelu_tanh" if activation.approximate == "tanh" else "gelu"
        weights, biases = zip(*parameters_of(up, down), strict=True)
        return FeedForwardBranch(
            weights, biases, activation, dropout.p if dropout.training else 0.0
        )

    def steps(self, *attentions: Function, is_whole: bool = True) -> list[Step]:
        """An encoder layer has one attention, and a decoder layer two.

        Unless `is_whole` is False, an overridden attention block has applied its own dropout.
        """
        methods = (*_METHODS[: len(attentions)], "_ff_block")
        branches = (*attentions, self._feed_forward())
        steps: list[Step] = []
        for branch, method, names in zip(branches, methods, _DROPOUTS_AND_NORMS, strict=False):
            dropout, norm, rate = self.children[names[0]], self.children[names[1]], 0.0
            if method not in self.overridden or not (is_whole or method == "_ff_block"):
                if self.stock[names[0]] is not nn.Dropout:
                    branch = partial(_followed_by, dropout, branch)
                elif dropout.training:
                    rate = dropout.p
            stock = self.stock[names[1]]
            if stock in _NORMS and len(norm.normalized_shape) == 1 and norm.elementwise_affine:
                ((weight, bias),) = parameters_of(norm)
                norm = Norm(weight, bias, norm.eps, stock is nn.RMSNorm)
            steps.append((branch, rate, norm))
        return steps


def _followed_by(dropout: nn.Module, branch: Function, x: Tensor) -> Tensor:
    return dropout(residual_block(branch, x)[0])


@replaces_base
class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    self_attn: MultiheadAttention
    __init__ = converting_init(nn.TransformerEncoderLayer)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if not is_fusable(src, is_causal and src_mask is None):
            return nn.TransformerEncoderLayer.forward(
                self, src, src_mask, src_key_padding_mask, is_causal
            )
        parts = Parts(self)
        attention = parts.attention(src, None, src_mask, src_key_padding_mask, is_causal)
        return run_steps(src, parts.steps(attention), self.norm_first)

    def forward_with(self, tokens: Tensor, attend: Attend) -> Tensor:
        """The layer around another way to attend, such as to a cache."""
        steps = Parts(self).steps(partial(attend, self.self_attn), is_whole=False)
        return run_steps(tokens, steps, self.norm_first)


@replaces_base
class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    self_attn: MultiheadAttention
    multihead_attn: MultiheadAttention
    __init__ = converting_init(nn.TransformerDecoderLayer)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        if not (is_fusable(tgt) and is_dense(memory)):
            masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
            return nn.TransformerDecoderLayer.forward(
                self, tgt, memory, *masks, tgt_is_causal, memory_is_causal
            )
        parts = Parts(self)
        steps = parts.steps(
            parts.attention(tgt, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal),
            parts.attention(tgt, memory, memory_mask, memory_key_padding_mask, memory_is_causal),
        )
        return run_steps(tgt, steps, self.norm_first)

    def forward_with(self, tokens: Tensor, attend_self: Attend, attend_memory: Attend) -> Tensor:
        """As the encoder layer's `forward_with`."""
        attentions = (
            partial(attend_self, self.self_attn),
            partial(attend_memory, self.multihead_attn),
        )
        return run_steps(tokens, Parts(self).steps(*attentions, is_whole=False), self.norm_first)
