"""The encoder and decoder layers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import MultiheadAttention
from .blocks import Branch, deferring, feed_forward, run_branches
from .drop_in import (
    as_bias,
    converting_init,
    is_dense,
    is_fusable,
    is_ours,
    is_stock,
    replaces_base,
)

Attend = Callable[[MultiheadAttention, Tensor], Tensor]

_BLOCKS = ("_sa_block", "_mha_block", "_ff_block")
_POSITION_WISE = (
    nn.Linear,
    nn.Dropout,
    nn.LayerNorm,
    nn.RMSNorm,
    nn.ReLU,
    nn.GELU,
    nn.SiLU,
    nn.Mish,
    nn.ELU,
    nn.LeakyReLU,
    nn.Tanh,
    nn.Identity,
)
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


def _base(layer: nn.Module) -> type[nn.Module]:
    is_decoder = isinstance(layer, nn.TransformerDecoderLayer)
    return nn.TransformerDecoderLayer if is_decoder else nn.TransformerEncoderLayer


def _overrides(layer: nn.Module, block: str) -> bool:
    base = _base(layer)
    return block in layer.__dict__ or getattr(type(layer), block, 0) is not getattr(base, block, 0)


def is_transparent(layer: Any) -> bool:
    """Whether no code of the user's sees inside the layer, so that it may run on packed rows."""
    if not is_ours(layer, _base(layer)) or any(_overrides(layer, block) for block in _BLOCKS):
        return False
    activation = layer.activation
    if not (isinstance(activation, nn.Module) or activation in _POSITION_WISE_FUNCTIONS):
        return False
    return all(map(is_transparent_child, layer.children()))


def is_transparent_child(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return is_ours(module, nn.MultiheadAttention)
    if isinstance(module, (nn.LayerNorm, nn.RMSNorm)) and len(module.normalized_shape) != 1:
        return False
    return any(isinstance(module, base) and is_stock(module, base) for base in _POSITION_WISE)


def _attention_branch(
    layer: nn.Module,
    block: str,
    attention: nn.Module,
    dropout: nn.Module,
    memory: Tensor | None,
    masks: tuple[Tensor | None, Tensor | None],
    is_causal: bool,
) -> Branch:
    def branch(x: Tensor) -> tuple[Tensor, float]:
        mask, padding = masks
        is_overridden = _overrides(layer, block)
        if is_overridden or not is_transparent_child(attention):
            mask, padding = as_bias(mask, x), as_bias(padding, x)
        if is_overridden:
            inputs = (x,) if memory is None else (x, memory)
            return getattr(layer, block)(*inputs, mask, padding, is_causal=is_causal), 0.0
        source = x if memory is None else memory
        options = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": is_causal}
        return deferring(dropout, attention(x, source, source, need_weights=False, **options)[0])

    return branch


def _feed_forward_branch(layer: Any, dropout: nn.Module) -> Branch:
    if _overrides(layer, "_ff_block"):
        return lambda x: (layer._ff_block(x), 0.0)
    return lambda x: deferring(dropout, feed_forward(layer, x))


def _run(layer: Any, x: Tensor, *attentions: Branch) -> Tensor:
    """An encoder layer has one attention, and a decoder layer two."""
    norms: tuple[nn.Module, ...] = (layer.norm1, layer.norm2)
    if len(attentions) == 1:
        dropout = layer.dropout2
    else:
        dropout, norms = layer.dropout3, (*norms, layer.norm3)
    branches = (*attentions, _feed_forward_branch(layer, dropout))
    return run_branches(x, branches, norms, layer.norm_first)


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
        masks = (src_mask, src_key_padding_mask)
        attend = _attention_branch(
            self, "_sa_block", self.self_attn, self.dropout1, None, masks, is_causal
        )
        return _run(self, src, attend)

    def forward_with(self, tokens: Tensor, attend: Attend) -> Tensor:
        """The layer around another way to attend: to packed rows, say, or to a cache."""
        return _run(self, tokens, lambda x: deferring(self.dropout1, attend(self.self_attn, x)))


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
        own_masks = (tgt_mask, tgt_key_padding_mask)
        memory_masks = (memory_mask, memory_key_padding_mask)
        attend_self = _attention_branch(
            self, "_sa_block", self.self_attn, self.dropout1, None, own_masks, tgt_is_causal
        )
        attend_memory = _attention_branch(
            self,
            "_mha_block",
            self.multihead_attn,
            self.dropout2,
            memory,
            memory_masks,
            memory_is_causal,
        )
        return _run(self, tgt, attend_self, attend_memory)

    def forward_with(self, tokens: Tensor, attend_self: Attend, attend_memory: Attend) -> Tensor:
        """As the encoder layer's `forward_with`."""
        return _run(
            self,
            tokens,
            lambda x: deferring(self.dropout1, attend_self(self.self_attn, x)),
            lambda x: deferring(self.dropout2, attend_memory(self.multihead_attn, x)),
        )
