"""A layout says where a family of Hugging Face models keeps its layers, and what each computes.

It has no `forward`. The model's own makes the embeddings, rotary tables, final norm and output, and
only the calls of its layers are answered from `Layout.steps`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..nn.blocks import Step
from .batch import Batch
from .parts import Parts

Arguments = dict[str, Any]
"""Those of a call, by name. A cache is under "cache", whatever this release calls it."""

LAYOUTS: dict[str, "Layout"] = {}
"""By the name of a stack's class."""

_HEADS, _HEAD_SIZE, _VOCABULARY = 4, 8, 32
_SMALL = {
    ("hidden_size", "d_model"): _HEADS * _HEAD_SIZE,
    ("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"): _HEADS,
    ("head_dim", "d_kv"): _HEAD_SIZE,
    ("intermediate_size", "hidden_dim", "n_inner", "d_ff"): 24,
    ("encoder_ffn_dim", "decoder_ffn_dim"): 24,
    ("vocab_size", "decoder_vocab_size"): _VOCABULARY,
    ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"): 1,
}


class Layout:
    """Subclasses register themselves, and hold no state."""

    stacks: tuple[str, ...] = ()  # the classes whose `forward` takes the (batch, length) mask
    layers = "layers"  # the path from there to the list of layers
    relay: str | None = None  # the child on that path to which the stack hands no keywords
    norm_first = False
    mask: str | None = "attention_mask"  # the stack's argument, or None if it reads no mask
    attentions: tuple[str, ...] = ()  # the paths, in a layer, that `record_attention` names
    clamps_every = 0  # if not 0, a float16 hidden state goes through `clamp` after so many steps
    has_fixed_steps = False  # whether they depend on the call only through `batch.own`

    def __init_subclass__(cls) -> None:
        LAYOUTS.update(dict.fromkeys(vars(cls).get("stacks", ()), cls()))

    def steps(self, parts: Parts, batch: Batch, arguments: Arguments) -> list[Step]:
        """The blocks of one layer, given the arguments of the layer's call.

        They may run later, with those of the next layers, so this must not read the hidden state.
        """
        raise NotImplementedError

    def output(self, hidden: Tensor, parts: Parts, batch: Batch, arguments: Arguments) -> Any:
        """What the layer returns."""
        return hidden

    def clamp(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def implied_mask(self, stack: Any, arguments: Arguments) -> Tensor | None:
        """Where the tokens are in a call that has no mask, for `skip_padding`."""
        return None

    def distance_bias(self, parts: Parts) -> Tensor | None:
        """From the first layer, what every self-attention adds to a key so far behind its query.

        It is float32 (heads, distances), and the last entry serves all greater distances.
        """
        return None

    def is_causal(self, stack: Any) -> bool:
        return False

    def is_banded(self, stack: Any) -> bool:
        """Whether a padded query may see no key, though its sequence has tokens."""
        return self.is_causal(stack)

    def accepts(self, stack: Any, arguments: Arguments) -> bool:
        """Whether `steps` covers this call of the stack. Any other runs as stock."""
        return not self.has_cache(stack, arguments)

    def has_cache(self, stack: Any, arguments: Arguments) -> bool:
        """Whether the layers will be given a cache."""
        if arguments.get("cache") is not None:
            return True
        if not self.is_causal(stack):
            return False
        wanted = arguments.get("use_cache")
        return bool(getattr(stack.config, "use_cache", False) if wanted is None else wanted)

    def needs_built_masks(self, stack: Any, arguments: Arguments) -> bool:
        """Whether `steps` reads the masks that the stack builds, as it must after a cache."""
        return False

    def may_pack(self, stack: Any, arguments: Arguments) -> bool:
        """Whether the steps of this call can work on packed rows."""
        return True

    def calls_every_layer(self, stack: Any, arguments: Arguments) -> bool:
        """False under LayerDrop, say. Each layer then finishes its own work."""
        return True

    def shrink(self, config: Any) -> None:
        """Make the probe's copy of the config tiny. It keeps its layers and options."""
        heads = getattr(config, "num_attention_heads", None)
        if getattr(config, "num_key_value_heads", None):
            config.num_key_value_heads = _HEADS // (1 if config.num_key_value_heads == heads else 2)
        for names, size in _SMALL.items():
            for name in names:
                is_derived = isinstance(getattr(type(config), name, None), property)
                if getattr(config, name, None) is not None and not is_derived:
                    setattr(config, name, size)
        if vars(config).get("sliding_window"):
            config.sliding_window = 3

    def twin(self, stack: Any, config: Any) -> nn.Module:
        """A new stack of the same class, from the tiny config."""
        return type(stack)(config)

    def examples(self, twin: Any) -> list[Arguments]:
        """The calls on which the probe compares the twin, stock and fused."""
        ids = torch.randint(2, _VOCABULARY, (3, 7))
        mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3, [0] * 2 + [1] * 5])
        extra = {"use_cache": False} if self.is_causal(twin) else {}
        return [{"input_ids": ids, "attention_mask": mask, **extra}]
