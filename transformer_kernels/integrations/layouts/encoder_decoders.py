"""Encoder-decoders: T5, BART, Marian and Whisper."""

from typing import Any

import torch
from torch import Tensor

from ...nn.blocks import Step
from ...ops.branches import Norm, Visibility
from ...ops.packing import can_read_values
from ..batch import Batch
from ..layout import Arguments
from ..parts import Parts
from ..seq2seq_layout import Seq2SeqLayout

_LARGEST_HALF = torch.finfo(torch.float16).max
_CLAMPED_HALF = _LARGEST_HALF - 1000


def _clamped_if(overflows: Tensor, rows: Tensor) -> Tensor:
    bound = torch.where(overflows, _CLAMPED_HALF, _LARGEST_HALF)
    return rows.clamp(-bound, bound)


class T5(Seq2SeqLayout):
    stacks = ("T5Stack", "MT5Stack")
    layers = "block"
    attentions = ("layer.0.SelfAttention", "layer.1.EncDecAttention")
    clamps_every = 1

    def steps(self, parts: Parts, batch: Batch, arguments: Arguments) -> list[Step]:
        own, across = self.attentions
        index, last = parts[own].layer_idx, len(parts["layer"]) - 1
        keys, bias = self.own_keys(batch, arguments, index), self.bias(parts, batch, arguments)
        seen = batch.once("biased", bias, lambda: _with_bias(keys["seen"], bias))
        branches = {0: self.attention(parts, own, **keys | {"seen": seen})}
        if across in parts and arguments.get("encoder_hidden_states") is not None:
            branch = self.attention(parts, across, seen=batch.cross)
            branches[1] = self.across(branch, batch, arguments, index)
        dense = f"layer.{last}.DenseReluDense"
        names = ("wi", "wo") if f"{dense}.wi" in parts else ("wi_0", "wi_1", "wo")
        linears = tuple(f"{dense}.{name}" for name in names)
        branch = parts.feed_forward(linears, f"{dense}.act", parts.rate(f"{dense}.dropout"))
        # Loaded in float16, T5 keeps `wo` in float32, and its own modules cast between the two.
        dtype = arguments["hidden_states"].dtype
        is_mixed = any(weight.dtype != dtype for weight in branch.weights)
        branches[last] = parts[dense] if is_mixed else branch
        steps = []
        for place, branch in branches.items():
            norm = parts[f"layer.{place}.layer_norm"]
            if not is_mixed and norm.weight.dtype == dtype:
                norm = Norm(norm.weight, None, float(norm.variance_epsilon), True)
            steps.append((branch, parts.rate(f"layer.{place}.dropout"), norm))
        return steps

    def attention(self, parts: Parts, path: str, **options: Any) -> Any:
        own, linears = parts[path], tuple(f"{path}.{name}" for name in "qkvo")
        rate = own.dropout if own.training else 0.0
        return parts.attention(path, linears, own.n_heads, dropout_p=rate, scale=1.0, **options)

    def bias(self, parts: Parts, batch: Batch, arguments: Arguments) -> Tensor:
        """The first layer makes it, as (1, heads, queries, keys), and each hands it on."""
        if arguments.get("position_bias") is None:
            cache, length = arguments.get("cache"), arguments["hidden_states"].size(1)
            past = 0 if cache is None else cache.get_seq_length()
            bias = parts[self.attentions[0]].compute_bias(length, past + length, None, past)
            arguments["position_bias"] = bias.clone(memory_format=torch.contiguous_format)
        return arguments["position_bias"]

    def distance_bias(self, parts: Parts) -> Tensor:
        own = parts[self.attentions[0]]
        farthest = own.relative_attention_max_distance
        bias = own.compute_bias(1, farthest + 1, None, farthest)
        return bias[0, :, 0].flip(1).float().contiguous()

    def output(self, hidden: Tensor, parts: Parts, batch: Batch, arguments: Arguments) -> Any:
        return hidden, arguments["position_bias"], None

    def clamp(self, rows: Tensor) -> Tensor:
        return _clamped_if(rows.isinf().any(), rows)

    def is_causal(self, stack: Any) -> bool:
        return stack.is_decoder

    def accepts(self, stack: Any, arguments: Arguments) -> bool:
        mask = arguments.get("encoder_attention_mask" if stack.is_decoder else "attention_mask")
        is_readable = mask is not None and can_read_values(mask) and mask.dim() == 2
        if is_readable and not stack.skip_padding and not mask.any(1).all():  # type: ignore[union-attr]
            return False  # from a source with no token, it takes the mean of all values
        is_across = arguments.get("encoder_hidden_states") is not None
        # In any other model, it would keep both attentions' keys in one cache.
        is_usual = stack.is_decoder and stack.config.is_encoder_decoder
        return (is_usual or not is_across) and super().accepts(stack, arguments)

    def needs_built_masks(self, stack: Any, arguments: Arguments) -> bool:
        if super().needs_built_masks(stack, arguments):
            return True
        mask = arguments.get("attention_mask")
        if mask is None or stack.skip_padding or not stack.is_decoder:
            return False
        # Padding on the left sees no key, and then takes the mean of all values.
        return not (can_read_values(mask) and mask[:, 0].all())


def _with_bias(seen: Visibility, bias: Tensor) -> Visibility:
    if seen.mask is not None and seen.mask.dtype is torch.bool:
        bias = bias.masked_fill(~seen.mask, torch.finfo(bias.dtype).min)
    elif seen.mask is not None:
        bias = bias + seen.mask
    return Visibility.of(bias, *seen[1:])


class Bart(Seq2SeqLayout):
    stacks: tuple[str, ...] = ("BartDecoder", "MarianDecoder")
    norm_first = False
    attentions = ("self_attn", "encoder_attn")

    def steps(self, parts: Parts, batch: Batch, arguments: Arguments) -> list[Step]:
        layer, index = parts[""], parts["self_attn"].layer_idx
        rate, inner_rate = (layer.dropout, layer.activation_dropout) if layer.training else (0, 0)
        own = self.attention(parts, "self_attn", **self.own_keys(batch, arguments, index))
        steps = [(own, rate, parts.norm("self_attn_layer_norm"))]
        if "encoder_attn" in parts and arguments.get("encoder_hidden_states") is not None:
            branch = self.attention(parts, "encoder_attn", seen=batch.cross)
            across = self.across(branch, batch, arguments, index)
            steps.append((across, rate, parts.norm("encoder_attn_layer_norm")))
        feed_forward = parts.feed_forward(("fc1", "fc2"), "activation_fn", inner_rate)
        return [*steps, (feed_forward, rate, parts.norm("final_layer_norm"))]

    def attention(self, parts: Parts, path: str, **options: Any) -> Any:
        own, linears = parts[path], tuple(f"{path}.{name}_proj" for name in ("q", "k", "v", "out"))
        options.update(dropout_p=own.dropout if own.training else 0.0, scale=own.scaling)
        return parts.attention(path, linears, own.num_heads, **options)

    def calls_every_layer(self, stack: Any, arguments: Arguments) -> bool:
        return not (stack.training and stack.layerdrop)


class BartEncoder(Bart):
    stacks: tuple[str, ...] = ("BartEncoder", "MarianEncoder")
    clamps_every = 2
    has_fixed_steps = True

    def clamp(self, rows: Tensor) -> Tensor:
        return _clamped_if(~rows.isfinite().all(), rows)


class WhisperDecoder(Bart):
    stacks = ("WhisperDecoder",)
    norm_first = True


class WhisperEncoder(BartEncoder):
    stacks = ("WhisperEncoder",)
    norm_first = True
    mask = None

    def clamp(self, rows: Tensor) -> Tensor:
        return rows.clamp(-_CLAMPED_HALF, _CLAMPED_HALF)

    def shrink(self, config: Any) -> None:
        super().shrink(config)
        config.num_mel_bins, config.max_source_positions = 4, 5

    def examples(self, twin: Any) -> list[Arguments]:
        return [{"input_features": torch.randn(2, 4, 10).double()}]
