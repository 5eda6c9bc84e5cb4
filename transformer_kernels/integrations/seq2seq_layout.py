"""What the layouts of encoder-decoders share: cross attention, and a cache in two halves.

One layout serves a family's encoder and its decoder, since T5 has one class for both.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from ..ops.branches import AttentionBranch, Visibility
from .batch import Batch
from .causal_layout import CausalLayout
from .fused_loss import running_labels
from .fused_stack import parameter_names
from .layout import Arguments, Layout

_IGNORED_LABEL = -100


class Seq2SeqLayout(CausalLayout):
    def own_keys(self, batch: Batch, arguments: Arguments, index: int) -> dict[str, Any]:
        """As `keys`, for a layer's attention to its own sequence."""
        return self.keys(batch, _with_own_cache(arguments), index)

    def across(
        self, branch: AttentionBranch, batch: Batch, arguments: Arguments, index: int
    ) -> Any:
        """`branch`, as layer `index`'s attention to the encoder's states."""
        cache, packing, seen = arguments.get("cache"), batch.memory_packing, batch.cross
        if batch.has_built_masks:
            mask = arguments.get("encoder_attention_mask")
            seen = batch.once("across", mask, lambda: Visibility.of(mask))
        if cache is not None and cache.is_updated.get(index):
            held = cache.cross_attention_cache.layers[index]
            return partial(branch._replace(visibility=seen).recall, held.keys, held.values)

        def store(*heads: Tensor) -> None:
            padded = heads if packing is None else map(packing.unpack, heads)
            cache.cross_attention_cache.update(*(t.transpose(1, 2) for t in padded), index)  # type: ignore[union-attr]
            cache.is_updated[index] = True  # type: ignore[union-attr]

        memory = batch.memory(arguments["encoder_hidden_states"])
        return branch._replace(
            visibility=seen, memory=memory, store=None if cache is None else store
        )

    def is_causal(self, stack: Any) -> bool:
        return type(stack).__name__.endswith("Decoder")

    def accepts(self, stack: Any, arguments: Arguments) -> bool:
        cache = arguments.get("cache")
        if not self.is_causal(stack):
            return cache is None
        if type(cache) is EncoderDecoderCache:
            halves = cache.self_attention_cache, cache.cross_attention_cache
            if any(type(half) is not DynamicCache for half in halves):
                return False
        elif cache is not None and (
            type(cache) is not DynamicCache or arguments.get("encoder_hidden_states") is not None
        ):
            return False
        return super().accepts(stack, _with_own_cache(arguments))

    def needs_built_masks(self, stack: Any, arguments: Arguments) -> bool:
        if not self.is_causal(stack):
            return False
        if any(getattr(arguments.get("cache"), "is_updated", {}).values()):
            return True
        return super().needs_built_masks(stack, _with_own_cache(arguments))

    def may_pack(self, stack: Any, arguments: Arguments) -> bool:
        return True

    def implied_mask(self, stack: Any, arguments: Arguments) -> Tensor | None:
        """Collators give a decoder no mask. They pad its labels, and its input is their shift."""
        labels, ids = running_labels(), arguments.get("input_ids")
        if arguments.get("encoder_hidden_states") is None or arguments.get("cache") is not None:
            return None
        if not (isinstance(labels, Tensor) and isinstance(ids, Tensor) and ids.dim() == 2):
            return None
        if labels.shape != ids.shape or labels.device != ids.device:
            return None
        is_token = ids != stack.config.pad_token_id
        if isinstance(end := stack.config.eos_token_id, int):
            is_token &= ids != end  # the shift moves it to the first place without a label
        is_needed = is_token | (labels != _IGNORED_LABEL)
        return is_needed.flip(1).cumsum(1).flip(1) > 0

    def examples(self, twin: Any) -> list[Arguments]:
        """For a decoder, also a step after a cache that the stock code has filled."""
        (first,) = Layout.examples(self, twin)
        if not self.is_causal(twin):
            return [first]
        names, ids, mask = parameter_names(twin), first["input_ids"], first["attention_mask"]
        memory = {"encoder_hidden_states": torch.randn(3, 5, twin.config.d_model).double()}
        if "encoder_attention_mask" in names:
            memory["encoder_attention_mask"] = mask[:, 2:].clone()
        mask[:, 0] = 1  # in float64, a query that sees no key can give NaN
        name = "cache" if "cache" in names else "past_key_values"
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        first, more = first | memory, {name: cache, "use_cache": True}
        twin(**first | more)
        longer = torch.cat((mask, torch.ones_like(mask[:, :2])), 1)
        return [first, first | more | {"input_ids": ids[:, :2], "attention_mask": longer}]


def _with_own_cache(arguments: Arguments) -> Arguments:
    cache = arguments.get("cache")
    if type(cache) is not EncoderDecoderCache:
        return arguments
    return {**arguments, "cache": cache.self_attention_cache}
