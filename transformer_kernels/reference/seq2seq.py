"""The whole encoder-decoder model, from a `Seq2SeqTransformer`'s state dict and options."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .arrays import Array
from .attention import attention, band
from .cross_entropy import cross_entropy
from .layer_norm import layer_norm
from .linear import linear


def sinusoids(length: int, width: int, layout: str) -> Array:
    angles = np.arange(length)[:, None] * 10000.0 ** (-np.arange(0, width, 2) / width)
    axis = 2 if layout == "interleaved" else 1
    return np.stack([np.sin(angles), np.cos(angles)], axis).reshape(length, width)


def seq2seq_logits(
    weights: Mapping[str, Array], options: Mapping[str, Any], source: Array, target: Array
) -> Array:
    """(batch, target length, vocabulary); the rows of padded targets mean nothing."""
    width, heads = options["d_model"], options["nhead"]

    def pair(name: str) -> tuple[Array, Array]:
        return weights[f"{name}weight"], weights[f"{name}bias"]

    def embed(name: str, ids: Array) -> Array:
        table = weights[f"{name}.weight"]
        positions = sinusoids(ids.shape[1], width, options["positions"])
        return table[ids] * width**0.5 + positions.astype(table.dtype)

    def attend(name: str, x: Array, memory: Array, visible: Array) -> Array:
        matrices, biases = (np.split(part, 3) for part in pair(f"{name}.in_proj_"))
        query, key, value = (
            linear(rows, matrix, bias).reshape(*rows.shape[:2], heads, -1).swapaxes(1, 2)
            for rows, matrix, bias in zip((x, memory, memory), matrices, biases, strict=True)
        )
        out = attention(query, key, value, (width // heads) ** -0.5, visible)[0]
        return linear(out.swapaxes(1, 2).reshape(x.shape), *pair(f"{name}.out_proj."))

    def feed_forward(layer: str, x: Array) -> Array:
        hidden = linear(x, *pair(f"{layer}.linear1."), options["activation"])
        return linear(hidden, *pair(f"{layer}.linear2."))

    def stack(name: str, x: Array, *branches: Callable[[str, Array], Array]) -> Array:
        for layer in (f"{name}.layers.{index}" for index in range(options["num_layers"])):
            for number, branch in enumerate(branches, 1):
                norm = pair(f"{layer}.norm{number}.")
                if options["norm_first"]:
                    x = x + branch(layer, layer_norm(x, *norm))
                else:
                    x = layer_norm(x + branch(layer, x), *norm)
        return layer_norm(x, *pair(f"{name}.norm.")) if options["norm_first"] else x

    in_source, in_target = ((ids != options["pad_id"])[:, None, None] for ids in (source, target))
    in_past = in_target & band(target.shape[1], target.shape[1], None, 0)
    memory = stack(
        "encoder",
        embed("source_embedding", source),
        lambda layer, x: attend(f"{layer}.self_attn", x, x, in_source),
        feed_forward,
    )
    out = stack(
        "decoder",
        embed("target_embedding", target),
        lambda layer, x: attend(f"{layer}.self_attn", x, x, in_past),
        lambda layer, x: attend(f"{layer}.multihead_attn", x, memory, in_source),
        feed_forward,
    )
    return linear(out, weights["output.weight"])


def seq2seq_loss(logits: Array, labels: Array, pad_id: int, label_smoothing: float) -> float:
    rows = logits.reshape(-1, logits.shape[-1])
    losses = cross_entropy(rows, labels.ravel(), 1.0, label_smoothing, pad_id)
    return losses.sum() / (labels != pad_id).sum()
