"""Stacks of layers, which prepare their masks once and may skip a batch's padding throughout.

Padded rows are skipped by default only where the results cannot show it. Setting `skip_padding`
on a stack, as `accelerate(model, skip_padding=True)` does, or passing it a `Packing` as a padding
mask, skips them always; they come out zero. Whatever is read on the host is read before the layers.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ArgumentError
from ..ops.branches import Visibility
from ..ops.packing import Packing, can_read_values
from .attention import attention_branch
from .blocks import Step, run_steps
from .drop_in import (
    converting_init,
    is_dense,
    is_fusable,
    is_ours,
    replaces_base,
    stock_classes,
)
from .layers import Parts, is_position_wise
from .masks import (
    Padding,
    as_bias,
    as_mask,
    is_look_ahead,
    is_worth_a_sync,
    packing_of,
    visibility_of,
    zero_padding,
)


class Layers:
    """A stack's layers, as found at the start of a call."""

    def __init__(self, stack: Any) -> None:
        self.stack, self.parts = stack, list(map(Parts, stack.layers))
        self.norm = stack.norm
        first = stack.layers[0]
        self.batch_first = first.self_attn.batch_first
        self.heads, self.norm_first, self.width = 0, False, 0
        layouts: set[tuple[Any, ...]] = set()
        for parts in self.parts:
            if not parts.is_transparent():
                layouts = set()
                break
            for name in ("self_attn", "multihead_attn"):
                if (attention := parts.children.get(name)) is not None:
                    sizes = (attention.num_heads, attention.embed_dim)
                    layouts.add((*sizes, parts.layer.norm_first, attention.batch_first))
        # The layers then run as one chain of blocks, and are not called.
        self.is_fused = len(layouts) == 1
        if self.is_fused:
            self.heads, self.width, self.norm_first, _ = layouts.pop()

    def takes(self, x: Tensor) -> bool:
        return self.is_fused and x.dim() == 3 and x.size(2) == self.width

    def has_position_wise_norm(self) -> bool:
        return self.norm is None or is_position_wise(self.norm, stock_classes(self.norm)[0])

    def run(
        self, x: Tensor, own: Visibility, memory: Tensor | None = None, cross: Any = None
    ) -> Tensor:
        steps: list[Step] = []
        for parts in self.parts:
            attentions = [attention_branch(parts.children["self_attn"], own, None)]
            if memory is not None:
                attentions.append(attention_branch(parts.children["multihead_attn"], cross, memory))
            steps += parts.steps(*attentions, is_whole=False)
            if not self.is_fused:
                x, steps = run_steps(x, steps, parts.layer.norm_first), []
        return run_steps(x, steps, self.norm_first) if steps else x

    def packing(self, batch: Tensor, padding: Padding) -> Packing | None:
        return packing_of(batch, padding, self.batch_first, self.width // self.heads)

    def skips(self, padding: Padding) -> bool:
        return isinstance(padding, Packing) or (self.stack.skip_padding and padding is not None)

    def causality(
        self, x: Tensor, mask: Tensor | None, is_causal: bool | None, padding: Padding, syncs: bool
    ) -> tuple[Tensor | None, bool]:
        """The mask and the flag for the layers. Fused ones get no look-ahead mask, but the flag.

        A GPU's mask is read only if the call `syncs` anyway, or where torch would read it.
        """
        if mask is None:
            return None, bool(is_causal)
        length = x.size(1 if x.dim() == 3 and self.batch_first else 0)
        if not self.takes(x):
            return mask, is_look_ahead(mask, length) if is_causal is None else is_causal
        if is_causal and padding is None:
            return mask, True
        if (syncs or mask.is_cpu) and can_read_values(mask):
            return (None, True) if is_look_ahead(mask, length) else (mask, False)
        return mask, bool(is_causal)

    def batch_major(self, x: Tensor) -> Tensor:
        """To or from (batch, length, width)."""
        return x if self.batch_first else x.transpose(0, 1).contiguous()

    def finish(self, out: Tensor, padding: Padding) -> Tensor:
        out = out if self.norm is None else self.norm(out)
        mask = as_mask(padding)
        if mask is not None and self.skips(padding):
            return zero_padding(out, mask, self.batch_first)
        return out

    def finish_packed(self, tokens: Tensor, packing: Packing, padding: Padding) -> Tensor:
        if not (self.skips(padding) and self.has_position_wise_norm()):
            return self.finish(self.batch_major(packing.unpack(tokens)), padding)
        return self.batch_major(packing.unpack(tokens if self.norm is None else self.norm(tokens)))


def _encode(
    layers: Layers, src: Tensor, mask: Tensor | None, padding: Padding, is_causal: bool | None
) -> Tensor:
    stack, skips, key_padding = layers.stack, layers.skips(padding), as_mask(padding)
    zeroes = not skips and mask is None and _torch_would_pack(stack, src, key_padding)
    packing = None
    if layers.takes(src) and (skips or zeroes):
        packing = layers.packing(src, padding)
    syncs = packing is not None and packing is not padding
    mask, is_causal = layers.causality(src, mask, is_causal, padding, syncs)
    if packing is not None:
        own = visibility_of(layers.heads, True, packing, packing, mask, None, is_causal)
        tokens = layers.run(packing.pack(layers.batch_major(src)), own)
        return layers.finish_packed(tokens, packing, padding)
    if layers.takes(src):
        layout = (layers.heads, layers.batch_first)
        src = layers.run(src, visibility_of(*layout, src, src, mask, key_padding, is_causal))
    else:
        masks = {"src_mask": as_bias(mask, src), "src_key_padding_mask": as_bias(key_padding, src)}
        for layer in stack.layers:
            src = layer(src, **masks, is_causal=is_causal)
    if zeroes and key_padding is not None:
        src = zero_padding(src, key_padding != 0, batch_first=True)
    return layers.finish(src, padding)


def _torch_would_pack(stack: Any, src: Tensor, padding: Tensor | None) -> bool:
    """Torch's inference path zeroes padded rows before the norm, so ours must do the same."""
    if padding is None or not stack.use_nested_tensor or src.dim() != 3 or src.is_meta:
        return False
    first = stack.layers[0]
    if first.training or torch.is_autocast_enabled():
        return False
    if not torch.backends.mha.get_fastpath_enabled() or padding.shape != src.shape[:2]:
        return False
    if torch.is_grad_enabled() and any(t.requires_grad for t in (src, *first.parameters())):
        return False
    if not stack.mask_check:
        return True
    hidden = padding != 0
    return can_read_values(hidden) and not (hidden[:, :-1] & ~hidden[:, 1:]).any()


def _decoder_packings(
    layers: Layers, tgt: Tensor, memory: Tensor, padding: Padding, memory_padding: Padding
) -> tuple[Packing | None, Packing | None]:
    """The target's and the memory's. Nobody sees the memory's padded rows, so it may come alone."""
    packing = layers.packing(tgt, padding) if layers.skips(padding) else None
    is_wanted = memory_padding is not None and (
        layers.skips(memory_padding) or is_worth_a_sync(memory)
    )
    if packing is None and not is_wanted:
        return None, None
    memory_packing = layers.packing(memory, memory_padding)
    return None if memory_packing is None else packing, memory_packing


def _decode(
    layers: Layers,
    tgt: Tensor,
    memory: Tensor,
    mask: Tensor | None,
    memory_mask: Tensor | None,
    padding: Padding,
    memory_padding: Padding,
    is_causal: bool | None,
    memory_is_causal: bool,
) -> Tensor:
    key_padding, memory_key_padding = as_mask(padding), as_mask(memory_padding)
    if not (layers.takes(tgt) and memory.dim() == 3):
        mask, is_causal = layers.causality(tgt, mask, is_causal, padding, False)
        for layer in layers.stack.layers:
            tgt = layer(
                tgt,
                memory,
                tgt_mask=mask,
                memory_mask=memory_mask,
                tgt_key_padding_mask=key_padding,
                memory_key_padding_mask=memory_key_padding,
                tgt_is_causal=is_causal,
                memory_is_causal=memory_is_causal,
            )
        return layers.finish(tgt, padding)
    packing, memory_packing = _decoder_packings(layers, tgt, memory, padding, memory_padding)
    syncs = packing is not None and packing is not padding
    mask, is_causal = layers.causality(tgt, mask, is_causal, padding, syncs)
    heads = layers.heads
    if memory_packing is None:
        layout = (heads, layers.batch_first)
        own = visibility_of(*layout, tgt, tgt, mask, key_padding, is_causal)
        cross = visibility_of(
            *layout, tgt, memory, memory_mask, memory_key_padding, memory_is_causal
        )
        return layers.finish(layers.run(tgt, own, memory, cross), padding)
    tgt, memory = layers.batch_major(tgt), memory_packing.pack(layers.batch_major(memory))
    queries = Packing.whole(tgt.size(0), tgt.size(1), tgt.device) if packing is None else packing
    # Beside key padding, torch goes by the mask and not by the hint.
    memory_is_causal = memory_is_causal and (memory_mask is None or memory_padding is None)
    cross = visibility_of(heads, True, queries, memory_packing, memory_mask, None, memory_is_causal)
    if packing is None:
        own = visibility_of(heads, True, tgt, tgt, mask, key_padding, is_causal)
        return layers.finish(layers.batch_major(layers.run(tgt, own, memory, cross)), padding)
    own = visibility_of(heads, True, packing, packing, mask, None, is_causal)
    return layers.finish_packed(layers.run(packing.pack(tgt), own, memory, cross), packing, padding)


@replaces_base
class TransformerEncoder(nn.TransformerEncoder):
    skip_padding = False
    __init__ = converting_init(nn.TransformerEncoder)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Padding = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding = src_key_padding_mask
        if not is_fusable(src, self.skip_padding or isinstance(padding, Packing)):
            return nn.TransformerEncoder.forward(self, src, mask, as_mask(padding), is_causal)
        return _encode(Layers(self), src, mask, padding, is_causal)

    def forward_packed(self, tokens: Tensor, packing: Packing, is_causal: bool = False) -> Tensor:
        """The layers, without the final norm, on (tokens, width)."""
        return Layers(self).run(tokens, Visibility.of(None, None, is_causal, packing, packing))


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
        tgt_key_padding_mask: Padding = None,
        memory_key_padding_mask: Padding = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks, flags = (tgt_mask, memory_mask), (tgt_is_causal, memory_is_causal)
        padding, memory_padding = tgt_key_padding_mask, memory_key_padding_mask
        skips = self.skip_padding or isinstance(padding, Packing)
        if not (is_fusable(tgt, skips) and is_dense(memory)):
            paddings = as_mask(padding), as_mask(memory_padding)
            return nn.TransformerDecoder.forward(self, tgt, memory, *masks, *paddings, *flags)
        return _decode(Layers(self), tgt, memory, *masks, padding, memory_padding, *flags)

    def forward_packed(
        self,
        tokens: Tensor,
        packing: Packing,
        memory: Tensor,
        memory_packing: Packing,
        is_causal: bool = False,
    ) -> Tensor:
        """The layers, without the final norm, on (tokens, width)."""
        own = Visibility.of(None, None, is_causal, packing, packing)
        cross = Visibility.of(None, None, False, packing, memory_packing)
        return Layers(self).run(tokens, own, memory, cross)


def _are_one_mask(first: Padding, second: Padding) -> bool:
    if first is second:
        return True
    if not (isinstance(first, Tensor) and isinstance(second, Tensor) and can_read_values(first)):
        return False
    is_alike = first.dtype == second.dtype and first.device == second.device
    return is_alike and torch.equal(first, second)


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
        src_key_padding_mask: Padding = None,
        tgt_key_padding_mask: Padding = None,
        memory_key_padding_mask: Padding = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        source: Any = src_key_padding_mask
        target: Any = tgt_key_padding_mask
        remembered: Any = memory_key_padding_mask
        is_fused = (
            is_ours(self.encoder, nn.TransformerEncoder)
            and is_ours(self.decoder, nn.TransformerDecoder)
            and is_fusable(src, self.encoder.skip_padding)
            and is_dense(tgt)
        )
        if is_fused:
            encoder, decoder = Layers(self.encoder), Layers(self.decoder)
        if not (is_fused and encoder.takes(src) and decoder.takes(tgt)):
            masks = (src_mask, tgt_mask, memory_mask, source, target, remembered)
            flags = (src_is_causal, tgt_is_causal, memory_is_causal)
            return nn.Transformer.forward(self, src, tgt, *masks, *flags)
        if src.size(-1) != self.d_model or tgt.size(-1) != self.d_model:
            raise ArgumentError(f"src and tgt must have width d_model, {self.d_model}")

        # The packings are made here, so that a GPU is not waited for between the stacks.
        def packed(layers: Layers, batch: Tensor, padding: Padding) -> Padding:
            packing = None if padding is None else layers.packing(batch, padding)
            return padding if packing is None else packing

        if decoder.skips(remembered) or is_worth_a_sync(src):
            is_shared = _are_one_mask(source, remembered)
            remembered = packed(decoder, src, remembered)
            if is_shared and encoder.has_position_wise_norm():  # nobody sees its padded rows
                source = remembered
        if encoder.skips(source):
            source = packed(encoder, src, source)
        if decoder.skips(target):
            target = packed(decoder, tgt, target)
        syncs = source is not src_key_padding_mask or target is not tgt_key_padding_mask
        src_mask, src_is_causal = encoder.causality(src, src_mask, src_is_causal, source, syncs)
        tgt_mask, tgt_is_causal = decoder.causality(tgt, tgt_mask, tgt_is_causal, target, syncs)
        memory = _encode(encoder, src, src_mask, source, src_is_causal)
        options = (tgt_mask, memory_mask, target, remembered, tgt_is_causal, memory_is_causal)
        return _decode(decoder, tgt, memory, *options)
