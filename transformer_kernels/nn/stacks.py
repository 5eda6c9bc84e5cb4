"""Stacks of layers, which pack a padded batch once and skip its padding throughout.

Padded rows are skipped by default only where the results cannot show it. Setting `skip_padding`
on a stack, as `accelerate(model, skip_padding=True)` does, skips them always; they come out zero.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ArgumentError
from .attention import attend_packed
from .drop_in import (
    as_bias,
    converting_init,
    is_dense,
    is_fusable,
    is_ours,
    is_stock,
    replaces_base,
)
from .layers import (
    TransformerDecoderLayer,
    TransformerEncoderLayer,
    is_transparent,
    is_transparent_child,
)
from .packing import Packing, can_read_values, hidden_positions, packing_of, zero_padding


def _is_look_ahead(mask: Tensor | None, length: int) -> bool:
    if mask is None or mask.shape != (length, length) or mask.requires_grad:
        return False
    if not can_read_values(mask) or not (mask.dtype == torch.bool or mask.is_floating_point()):
        return False
    future = torch.ones_like(mask, dtype=torch.bool).triu(1)
    return torch.equal(mask, as_bias(future, mask) if mask.is_floating_point() else future)  # type: ignore[arg-type]


def _causality(
    stack: Any, x: Tensor, mask: Tensor | None, is_causal: bool | None, is_open: bool
) -> tuple[Tensor | None, bool]:
    """The mask and the flag for the layers. A look-ahead mask is not passed to our own."""
    length = x.size(1 if x.dim() == 3 and _batch_first(stack) else 0)
    if _is_look_ahead(mask, length):
        return (None, True) if is_open else (mask, is_causal is not False)
    return mask, bool(is_causal)


def _batch_first(stack: Any) -> bool:
    return stack.layers[0].self_attn.batch_first


def _is_open(stack: Any) -> bool:
    return all(map(is_transparent, stack.layers))


def _finish(stack: Any, out: Tensor, padding_mask: Tensor | None) -> Tensor:
    out = out if stack.norm is None else stack.norm(out)
    if stack.skip_padding and padding_mask is not None:
        return zero_padding(out, padding_mask, _batch_first(stack))
    return out


def _encode(
    stack: Any,
    src: Tensor,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool | None,
    may_skip: bool,
) -> Tensor:
    is_open = _is_open(stack)
    zeroes = mask is None and padding is not None and _torch_would_pack(stack, src, padding)
    mask, is_causal = _causality(stack, src, mask, is_causal, is_open)
    if is_open and padding is not None and (may_skip or zeroes):
        packing = packing_of(src, padding, _batch_first(stack))
        if packing is not None:
            tokens = TransformerEncoder.forward_packed(
                stack, packing.pack(src), packing, mask, is_causal
            )
            return _finish(stack, packing.unpack(tokens), padding)
    masks = (mask, padding) if is_open else (as_bias(mask, src), as_bias(padding, src))
    for layer in stack.layers:
        src = layer(src, src_mask=masks[0], src_key_padding_mask=masks[1], is_causal=is_causal)
    if zeroes and padding is not None:
        src = zero_padding(src, padding != 0, batch_first=True)
    return _finish(stack, src, padding)


def _torch_would_pack(stack: Any, src: Tensor, padding: Tensor) -> bool:
    """Torch's inference path zeroes padded rows before the norm, so ours must do the same."""
    first = stack.layers[0]
    if first.training or not stack.use_nested_tensor or src.dim() != 3 or src.is_meta:
        return False
    if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
        return False
    if torch.is_grad_enabled() and any(t.requires_grad for t in (src, *first.parameters())):
        return False
    if padding.shape != src.shape[:2]:
        return False
    if not stack.mask_check:
        return True
    hidden = padding != 0
    return can_read_values(hidden) and not (hidden[:, :-1] & ~hidden[:, 1:]).any()


@replaces_base
class TransformerEncoder(nn.TransformerEncoder):
    skip_padding = False
    __init__ = converting_init(nn.TransformerEncoder)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        if not is_fusable(src, self.skip_padding):
            return nn.TransformerEncoder.forward(self, src, mask, src_key_padding_mask, is_causal)
        return _encode(self, src, mask, src_key_padding_mask, is_causal, self.skip_padding)

    def forward_packed(
        self, tokens: Tensor, packing: Packing, mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        """The layers, without the final norm, on (tokens, width)."""

        def attend(attention: Any, x: Tensor) -> Tensor:
            return attend_packed(attention, x, packing, x, packing, mask, is_causal)

        layer: Any
        for layer in self.layers:
            tokens = TransformerEncoderLayer.forward_with(layer, tokens, attend)
        return tokens


@replaces_base
class TransformerDecoder(nn.TransformerDecoder):
    skip_padding = False
    __init__ = converting_init(nn.TransformerDecoder)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        padding, memory_padding = tgt_key_padding_mask, memory_key_padding_mask
        if not (is_fusable(tgt, self.skip_padding) and is_dense(memory)):
            masks = (tgt_mask, memory_mask, padding, memory_padding)
            return nn.TransformerDecoder.forward(
                self, tgt, memory, *masks, tgt_is_causal, memory_is_causal
            )
        is_open = _is_open(self)
        tgt_mask, tgt_is_causal = _causality(self, tgt, tgt_mask, tgt_is_causal, is_open)
        # Nobody can see the memory's padded rows, so they are skipped whatever `skip_padding` is.
        if is_open and (memory_padding is not None or (self.skip_padding and padding is not None)):
            packing = packing_of(tgt, padding, _batch_first(self), self.skip_padding)
            memory_packing = packing and packing_of(memory, memory_padding, _batch_first(self))
            if packing and memory_packing and packing.batch == memory_packing.batch:
                packed = (packing.pack(tgt), packing, memory_packing.pack(memory), memory_packing)
                options = (tgt_mask, memory_mask, tgt_is_causal, memory_is_causal)
                return _finish(
                    self,
                    packing.unpack(TransformerDecoder.forward_packed(self, *packed, *options)),
                    padding,
                )
        for layer in self.layers:
            tgt = layer(
                tgt,
                memory,
                tgt_mask=tgt_mask,
                memory_mask=memory_mask,
                tgt_key_padding_mask=padding,
                memory_key_padding_mask=memory_padding,
                tgt_is_causal=tgt_is_causal,
                memory_is_causal=memory_is_causal,
            )
        return _finish(self, tgt, padding)

    def forward_packed(
        self,
        tokens: Tensor,
        packing: Packing,
        memory: Tensor,
        memory_packing: Packing,
        mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """The layers, without the final norm, on (tokens, width)."""

        def attend_self(attention: Any, x: Tensor) -> Tensor:
            return attend_packed(attention, x, packing, x, packing, mask, is_causal)

        def attend_memory(attention: Any, x: Tensor) -> Tensor:
            return attend_packed(
                attention, x, packing, memory, memory_packing, memory_mask, memory_is_causal
            )

        layer: Any
        for layer in self.layers:
            tokens = TransformerDecoderLayer.forward_with(layer, tokens, attend_self, attend_memory)
        return tokens


def _hides_padded_memory(
    model: Any, src: Tensor, padding: Tensor | None, memory_padding: Tensor | None
) -> bool:
    """Whether the encoder's padded rows are hidden from the decoder, and from everyone else."""
    if padding is None or memory_padding is None or not is_fusable(src):
        return False
    encoder, decoder = model.encoder, model.decoder
    return (
        is_ours(encoder, nn.TransformerEncoder)
        and (encoder.norm is None or is_transparent_child(encoder.norm))
        and is_stock(decoder, nn.TransformerDecoder)
        and _is_open(decoder)
        and can_read_values(src)
        and torch.equal(hidden_positions(padding), hidden_positions(memory_padding))
    )


@replaces_base
class Transformer(nn.Transformer):
    __init__ = converting_init(nn.Transformer)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks = (tgt_mask, memory_mask)
        paddings = (tgt_key_padding_mask, memory_key_padding_mask)
        flags = (tgt_is_causal, memory_is_causal)
        if not _hides_padded_memory(self, src, src_key_padding_mask, memory_key_padding_mask):
            return nn.Transformer.forward(
                self,
                src,
                tgt,
                src_mask,
                *masks,
                src_key_padding_mask,
                *paddings,
                src_is_causal,
                *flags,
            )
        if src.size(-1) != self.d_model or tgt.size(-1) != self.d_model:
            raise ArgumentError(f"src and tgt must have width d_model, {self.d_model}")
        memory = _encode(self.encoder, src, src_mask, src_key_padding_mask, src_is_causal, True)
        return self.decoder(tgt, memory, *masks, *paddings, *flags)
