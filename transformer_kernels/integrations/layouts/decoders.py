"""Decoders: Llama and its kin, Mistral, Qwen, SmolLM, Phi-3, Gemma and GPT-2."""

from typing import Any

import torch
from torch import Tensor

from ...nn.blocks import Step
from ...ops.branches import Norm, Rotary
from ..batch import Batch
from ..causal_layout import CausalLayout
from ..layout import Arguments
from ..parts import Parts


class Llama(CausalLayout):
    stacks: tuple[str, ...] = ("LlamaModel",)
    attentions = ("self_attn",)
    projections: tuple[str, ...] = tuple(f"self_attn.{name}_proj" for name in "qkvo")

    def steps(self, parts: Parts, batch: Batch, arguments: Arguments) -> list[Step]:
        return [
            (self.attention(parts, batch, arguments), 0.0, self.norm(parts, "input_layernorm")),
            (self.feed_forward(parts), 0.0, self.norm(parts, "post_attention_layernorm")),
        ]

    def attention(self, parts: Parts, batch: Batch, arguments: Arguments, **options: Any) -> Any:
        own = parts["self_attn"]
        config, rotary = own.config, self.rotary(own, batch, arguments)
        if "self_attn.q_norm" in parts:
            options["query_norm"] = self.norm(parts, "self_attn.q_norm")
            options["key_norm"] = self.norm(parts, "self_attn.k_norm")
        return parts.attention(
            "self_attn",
            self.projections,
            config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            dropout_p=own.attention_dropout if own.training else 0.0,
            scale=own.scaling,
            rotary=rotary,
            **self.keys(batch, arguments, own.layer_idx, self.window(own), rotary),
            **options,
        )

    def feed_forward(self, parts: Parts, **options: Any) -> Any:
        linears = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
        return parts.feed_forward(linears, "mlp.act_fn", **options)

    def norm(self, parts: Parts, path: str) -> Any:
        module = parts[path]
        return Norm(module.weight, None, float(module.variance_epsilon), True)

    def rotary(self, attention: Any, batch: Batch, arguments: Arguments) -> Rotary | None:
        return batch.rotary(*arguments["position_embeddings"])

    def window(self, attention: Any) -> int | None:
        """How many keys a query sees, its own included."""
        return None

    def shrink(self, config: Any) -> None:
        super().shrink(config)
        rope = getattr(config, "rope_parameters", None) or {}
        pairs = int(config.hidden_size // config.num_attention_heads * _turned_share(rope)) // 2
        for name in ("short_factor", "long_factor"):  # LongRoPE has one for each pair
            if name in rope:
                rope[name] = rope[name][:pairs]


def _turned_share(rope: dict[str, Any]) -> float:
    return rope.get("partial_rotary_factor") or 1.0


class Mistral(Llama):
    stacks: tuple[str, ...] = ("MistralModel",)

    def window(self, attention: Any) -> int | None:
        return attention.config.sliding_window


class Qwen(Llama):
    stacks: tuple[str, ...] = ("Qwen2Model", "Qwen3Model")

    def window(self, attention: Any) -> int | None:
        config = attention.config
        slides = config.layer_types[attention.layer_idx] == "sliding_attention"
        return config.sliding_window if slides else None


class SmolLM3(Qwen):
    stacks = ("SmolLM3Model",)

    def rotary(self, attention: Any, batch: Batch, arguments: Arguments) -> Rotary | None:
        return super().rotary(attention, batch, arguments) if attention.use_rope else None


class Phi3(Mistral):
    stacks = ("Phi3Model",)
    projections = ("self_attn.qkv_proj", "self_attn.o_proj")

    def steps(self, parts: Parts, batch: Batch, arguments: Arguments) -> list[Step]:
        rates = parts.rate("resid_attn_dropout"), parts.rate("resid_mlp_dropout")
        steps = zip(super().steps(parts, batch, arguments), rates, strict=True)
        return [(branch, rate, norm) for (branch, _, norm), rate in steps]

    def feed_forward(self, parts: Parts, **options: Any) -> Any:
        return parts.feed_forward(("mlp.gate_up_proj", "mlp.down_proj"), "mlp.activation_fn")


class Gemma(Llama):
    stacks: tuple[str, ...] = ("GemmaModel",)

    def accepts(self, stack: Any, arguments: Arguments) -> bool:
        is_causal = not getattr(stack.config, "use_bidirectional_attention", False)
        return is_causal and super().accepts(stack, arguments)

    def norm(self, parts: Parts, path: str) -> Any:
        weight: Tensor = parts[path].weight
        gain = weight.to(torch.promote_types(weight.dtype, torch.float32)) + 1
        return Norm(gain, None, float(parts[path].eps), True)


class Gemma3(Gemma, Qwen):
    stacks = ("Gemma3TextModel",)

    def steps(self, parts: Parts, batch: Batch, arguments: Arguments) -> list[Step]:
        after = self.norm(parts, "post_attention_layernorm")
        attention = self.attention(parts, batch, arguments, output_norm=after)
        after = self.norm(parts, "post_feedforward_layernorm")
        feed_forward = self.feed_forward(parts, output_norm=after)
        return [
            (attention, 0.0, self.norm(parts, "input_layernorm")),
            (feed_forward, 0.0, self.norm(parts, "pre_feedforward_layernorm")),
        ]

    def shrink(self, config: Any) -> None:
        super().shrink(config)
        config.query_pre_attn_scalar = 4
        if config.attn_logit_softcapping is not None:
            config.attn_logit_softcapping = 1.0  # low enough to show


class Gemma2(Gemma3):
    stacks = ("Gemma2Model",)

    def attention(self, parts: Parts, batch: Batch, arguments: Arguments, **options: Any) -> Any:
        own = parts["self_attn"]
        is_capped = own.config._attn_implementation == "eager"  # "sdpa" drops the cap
        softcap = own.attn_logit_softcapping if is_capped else None
        return super().attention(parts, batch, arguments, softcap=softcap, **options)


class GPT2(CausalLayout):
    stacks = ("GPT2Model",)
    layers = "h"
    attentions = ("attn",)

    def accepts(self, stack: Any, arguments: Arguments) -> bool:
        return not stack.config.add_cross_attention and super().accepts(stack, arguments)

    def steps(self, parts: Parts, batch: Batch, arguments: Arguments) -> list[Step]:
        own = parts["attn"]
        attention = parts.attention(
            "attn",
            ("attn.c_attn", "attn.c_proj"),
            own.num_heads,
            dropout_p=parts["attn.attn_dropout"].p if own.training else 0.0,
            scale=own.scaling,
            **self.keys(batch, arguments, own.layer_idx),
        )
        feed_forward = parts.feed_forward(("mlp.c_fc", "mlp.c_proj"), "mlp.act")
        return [
            (attention, parts.rate("attn.resid_dropout"), parts.norm("ln_1")),
            (feed_forward, parts.rate("mlp.dropout"), parts.norm("ln_2")),
        ]
