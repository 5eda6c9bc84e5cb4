"""Encoders: BERT and its kin, DistilBERT, MPNet, ModernBERT and ViT."""

from typing import Any

import torch
from torch import Tensor

from ...nn.blocks import Step
from ...ops.branches import Visibility
from ..batch import Batch, packs_under_window
from ..layout import Arguments, Layout
from ..parts import Parts


def _bert_feed_forward(parts: Parts) -> Step:
    linears = ("intermediate.dense", "output.dense")
    branch = parts.feed_forward(linears, "intermediate.intermediate_act_fn")
    return branch, parts.rate("output.dropout"), parts.norm("output.LayerNorm")


class Bert(Layout):
    stacks = ("BertModel", "RobertaModel", "XLMRobertaModel", "CamembertModel", "ElectraModel")
    layers = "encoder.layer"
    attentions = ("attention.self",)
    has_fixed_steps = True
    linears = ("attention.self.query", "attention.self.key", "attention.self.value")

    def accepts(self, stack: Any, arguments: Arguments) -> bool:
        return not stack.config.is_decoder and arguments.get("cache") is None

    def steps(self, parts: Parts, batch: Batch, arguments: Arguments) -> list[Step]:
        own = parts["attention.self"]
        attention = parts.attention(
            "attention.self",
            (*self.linears, "attention.output.dense"),
            own.num_attention_heads,
            batch.own,
            dropout_p=parts["attention.self.dropout"].p if own.training else 0.0,
            scale=own.scaling,
        )
        after = parts.rate("attention.output.dropout"), parts.norm("attention.output.LayerNorm")
        return [(attention, *after), _bert_feed_forward(parts)]


class DistilBert(Layout):
    stacks = ("DistilBertModel",)
    layers = "transformer.layer"
    attentions = ("attention",)
    has_fixed_steps = True

    def steps(self, parts: Parts, batch: Batch, arguments: Arguments) -> list[Step]:
        own = parts["attention"]
        attention = parts.attention(
            "attention",
            ("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
            own.n_heads,
            batch.own,
            dropout_p=parts["attention.dropout"].p if own.training else 0.0,
            scale=own.scaling,
        )
        feed_forward = parts.feed_forward(("ffn.lin1", "ffn.lin2"), "ffn.activation")
        return [
            (attention, 0.0, parts.norm("sa_layer_norm")),
            (feed_forward, parts.rate("ffn.dropout"), parts.norm("output_layer_norm")),
        ]


class MPNet(Layout):
    stacks = ("MPNetModel",)
    layers = "encoder.layer"
    relay = "encoder"
    attentions = ("attention.attn",)

    def steps(self, parts: Parts, batch: Batch, arguments: Arguments) -> list[Step]:
        bias = arguments["position_bias"]

        def with_bias() -> Visibility:
            mask = bias[:1]  # every sequence has a copy of the same one
            mask = mask if batch.own.mask is None else mask + batch.own.mask
            return Visibility.of(mask, *batch.own[1:])

        attention = parts.attention(
            "attention.attn",
            ("attention.attn.q", "attention.attn.k", "attention.attn.v", "attention.attn.o"),
            parts["attention.attn"].num_attention_heads,
            batch.once("bias", bias, with_bias),
            dropout_p=parts.rate("attention.attn.dropout"),
        )
        after = parts.rate("attention.dropout"), parts.norm("attention.LayerNorm")
        return [(attention, *after), _bert_feed_forward(parts)]

    def output(self, hidden: Tensor, parts: Parts, batch: Batch, arguments: Arguments) -> Any:
        return (hidden,)


class ModernBert(Layout):
    stacks = ("ModernBertModel",)
    norm_first = True
    attentions = ("attn",)

    def is_banded(self, stack: Any) -> bool:
        return True

    def may_pack(self, stack: Any, arguments: Arguments) -> bool:
        return packs_under_window(arguments["attention_mask"], stack.config.sliding_window + 1)

    def shrink(self, config: Any) -> None:
        super().shrink(config)
        config.local_attention = 4

    def steps(self, parts: Parts, batch: Batch, arguments: Arguments) -> list[Step]:
        own = parts["attn"]
        reach = own.sliding_window and own.config.sliding_window
        attention = parts.attention(
            "attn",
            ("attn.Wqkv", "attn.Wo"),
            own.config.num_attention_heads,
            batch.own,
            dropout_p=own.attention_dropout if own.training else 0.0,
            window=(reach, reach) if reach else None,
            rotary=batch.rotary(*arguments["position_embeddings"]),
        )
        feed_forward = parts.feed_forward(("mlp.Wi", "mlp.Wo"), "mlp.act", parts.rate("mlp.drop"))
        return [
            (attention, parts.rate("attn.out_drop"), parts.norm("attn_norm")),
            (feed_forward, 0.0, parts.norm("mlp_norm")),
        ]


class ViT(Layout):
    stacks = ("ViTModel",)
    norm_first = True
    attentions = ("attention",)
    has_fixed_steps = True

    def shrink(self, config: Any) -> None:
        super().shrink(config)
        config.image_size, config.patch_size, config.pooler_output_size = 4, 2, 2

    def examples(self, twin: Any) -> list[Arguments]:
        return [{"pixel_values": torch.randn(2, twin.config.num_channels, 4, 4)}]

    def steps(self, parts: Parts, batch: Batch, arguments: Arguments) -> list[Step]:
        own, rate = parts["attention"], parts.rate("dropout")
        attention = parts.attention(
            "attention",
            ("attention.q_proj", "attention.k_proj", "attention.v_proj", "attention.o_proj"),
            own.num_attention_heads,
            batch.own,
            dropout_p=own.attention_dropout if own.training else 0.0,
            scale=own.scaling,
        )
        feed_forward = parts.feed_forward(("mlp.fc1", "mlp.fc2"), "mlp.activation_fn")
        return [
            (attention, rate, parts.norm("layernorm_before")),
            (feed_forward, rate, parts.norm("layernorm_after")),
        ]
