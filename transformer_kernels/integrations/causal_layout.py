"""What the layouts of decoder-only models share: which keys a layer sees, and its cache.

A call that starts its sequences attends to its own keys, packed or not, and then stores them. One
that continues a cache attends to what the cache returns, under the mask that the stack has built.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from ..ops.branches import Rotary, Visibility
from .batch import Batch, packs_under_window
from .fused_stack import parameter_names
from .layout import Arguments, Layout

_CACHES = (cache_utils.DynamicCache, cache_utils.StaticCache, cache_utils.QuantizedCache)


class CausalLayout(Layout):
    norm_first = True

    def keys(
        self,
        batch: Batch,
        arguments: Arguments,
        index: int,
        window: int | None = None,
        rotary: Rotary | None = None,
    ) -> dict[str, Any]:
        """The options of `Parts.attention` that say which keys layer `index` sees and keeps.

        `window` counts a query's own key.
        """
        cache, (_, length) = arguments.get("cache"), batch.shape or (0, 0)

        def update(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            if rotary is not None:  # under autocast, transformers keeps keys in the tables' dtype
                key = key.to(torch.promote_types(key.dtype, rotary.cos.dtype))
            return cache.update(key, value, index)  # type: ignore[union-attr]

        def store(key: Tensor, value: Tensor) -> None:
            update(batch.unpack(key).transpose(1, 2), batch.unpack(value).transpose(1, 2))

        if batch.has_built_masks:
            mask = arguments.get("attention_mask")
            seen = batch.once(
                "seen", mask, lambda: Visibility.of(mask, None, mask is None and length > 1)
            )
            return {"seen": seen, "cache": None if cache is None else update}
        reach = None if window is None or window >= length else (window - 1, None)
        return {"seen": batch.own, "window": reach, "store": None if cache is None else store}

    def is_causal(self, stack: Any) -> bool:
        return True

    def accepts(self, stack: Any, arguments: Arguments) -> bool:
        ids, cache, mask = map(arguments.get, ("input_ids", "cache", "attention_mask"))
        if ids is None and arguments.get("inputs_embeds") is None:
            return False
        if isinstance(ids, Tensor) and ids.dim() != 2:
            return False
        if not _is_plain(mask):
            is_eager = stack.config._attn_implementation == "eager"
            for each in mask.values() if isinstance(mask, dict) else [mask]:
                if each is not None and not (isinstance(each, Tensor) and each.dim() == 4):
                    return False
                if is_eager and (each is None or not each.is_floating_point()):
                    return False
        return cache is None or type(cache) in _CACHES

    def needs_built_masks(self, stack: Any, arguments: Arguments) -> bool:
        cache, mask = arguments.get("cache"), arguments.get("attention_mask")
        if cache is not None and (type(cache) is not _CACHES[0] or cache.get_seq_length() != 0):
            return True
        if _checkpoints(stack) and not torch.is_grad_enabled():
            return True  # releases differ on whether this call has a cache
        tokens = arguments.get("input_ids")
        tokens = arguments["inputs_embeds"] if tokens is None else tokens
        if not _is_plain(mask) or (mask is not None and mask.size(1) != tokens.size(1)):
            return True
        # Under eager attention, a padded query that sees no key takes the mean of all values.
        is_eager = stack.config._attn_implementation == "eager"
        return is_eager and mask is not None and not stack.skip_padding

    def has_cache(self, stack: Any, arguments: Arguments) -> bool:
        if arguments.get("cache") is None and _checkpoints(stack):
            return False
        return super().has_cache(stack, arguments)

    def may_pack(self, stack: Any, arguments: Arguments) -> bool:
        window = getattr(stack.config, "sliding_window", None)
        return packs_under_window(arguments["attention_mask"], window)

    def examples(self, twin: Any) -> list[Arguments]:
        """Also a step after a cache that the stock code has filled."""
        (first,) = super().examples(twin)
        name = "cache" if "cache" in parameter_names(twin) else "past_key_values"
        ids, mask = first["input_ids"], first["attention_mask"]
        if twin.config._attn_implementation == "eager":  # in float64, a blind query gives NaN
            mask[:, :-1] = 1
        cache = twin(input_ids=ids, attention_mask=mask, use_cache=True)[name]
        longer = torch.cat((mask, torch.ones_like(mask[:, :2])), 1)
        return [first, {"input_ids": ids[:, :2], "attention_mask": longer, name: cache}]


def _is_plain(mask: Any) -> bool:
    return mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)


def _checkpoints(stack: Any) -> bool:
    return stack.training and stack.gradient_checkpointing
