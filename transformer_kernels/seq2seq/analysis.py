"""What a model attends to, and what it costs to run."""

import statistics
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..errors import ArgumentError, InputError
from ..memory import peak_bytes
from ..nn import record_attention
from .text import Line
from .translator import Translator
from .vocabulary import EOS_ID, with_prefix

_NEGLIGIBLE_WEIGHT = 0.01
_MOST_LABELLED_TOKENS = 80


class AttentionMap(NamedTuple):
    weights: Tensor  # (layers, heads, queries, keys)
    query_tokens: list[str]
    key_tokens: list[str]

    def statistics(self) -> dict[str, Tensor]:
        """For each layer, as means over heads and queries.

        Entropy is in nats. Sparsity is the share of weights under 0.01, masked ones included.
        Disagreement is the Jensen-Shannon divergence among the heads, in nats.
        """
        entropy = torch.special.entr(self.weights).sum(3).mean((1, 2))
        of_mean = torch.special.entr(self.weights.mean(1)).sum(2).mean(1)
        sparsity = (self.weights < _NEGLIGIBLE_WEIGHT).float().mean((1, 2, 3))
        return {"entropy": entropy, "sparsity": sparsity, "disagreement": of_mean - entropy}

    def plot(self, path: Path | str, layer: int | None = None, head: int | None = None) -> Figure:
        """Saves a heat map for each layer and head, or for those given, counted from 1."""
        layers = chosen("layer", layer, self.weights.size(0))
        heads = chosen("head", head, self.weights.size(1))
        counts = (len(self.key_tokens), len(self.query_tokens))
        width, height = (0.17 * min(count, _MOST_LABELLED_TOKENS) + 0.6 for count in counts)
        figure = Figure(
            (width * len(heads) + 1.5, height * len(layers) + 0.8), layout="constrained"
        )
        grid = figure.subplots(len(layers), len(heads), sharex=True, sharey=True, squeeze=False)
        for row, layer_index in zip(grid, layers, strict=True):
            for axes, head_index in zip(row, heads, strict=True):
                weights = self.weights[layer_index, head_index].numpy()
                image = axes.imshow(weights, "Blues", vmin=0, vmax=1, aspect="auto")
                axes.set_title(f"layer {layer_index + 1}, head {head_index + 1}", fontsize=9)
                for axis, tokens, angle in (
                    (axes.xaxis, self.key_tokens, 90),
                    (axes.yaxis, self.query_tokens, 0),
                ):
                    step = -(-len(tokens) // _MOST_LABELLED_TOKENS)
                    style = {"fontsize": 8, "rotation": angle, "parse_math": False}
                    labels = [printable(token) for token in tokens[::step]]
                    axis.set_ticks(range(0, len(tokens), step), labels, **style)
        figure.colorbar(image, ax=grid, shrink=0.6, label="weight")
        figure.savefig(path, dpi=110)
        return figure


def printable(token: str) -> str:
    """XML forbids control characters, and no font draws them, so they are shown as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in token)


def chosen(name: str, number: int | None, count: int) -> Sequence[int]:
    if number is None:
        return range(count)
    if not 1 <= number <= count:
        raise ArgumentError(f"{name} must be from 1 to {count}, not {number}")
    return [number - 1]


def attention_maps(
    translator: Translator, source: str, target: str | None = None
) -> dict[str, AttentionMap]:
    """The "encoder", "decoder" and "cross" maps, for `target` or for the model's own translation.

    A decoder's query is labelled with the token that it predicts, and its key with the one it read.
    """
    model, vocabulary = translator.model, translator.vocabulary
    if target is None:
        (target,) = translator.translate([Line(source, "the source")])
    (line,) = with_prefix(translator.prefix_for("translate"), [Line(source, "the source")])
    limit = (model.max_length, False)
    (source_ids,) = vocabulary.encode([line], *limit)
    (target_ids,) = vocabulary.encode([Line(target, "the target")], *limit, as_targets=True)
    with torch.no_grad(), record_attention(model) as recorded:
        model(
            translator.padded([source_ids]), translator.padded([[model.bos_id, *target_ids[:-1]]])
        )
    in_encoder = set(model.encoder.modules())
    found = [(model.get_submodule(name), calls[0]) for name, calls in recorded.items() if calls]
    encoder = [weights for module, weights in found if module in in_encoder]
    # Each of the decoder's layers attends to its own tokens, and then to the source.
    decoder = [weights for module, weights in found if module not in in_encoder]
    if not encoder or not decoder:
        raise InputError("this model has attention of its own kind, which cannot be recorded")
    sources, predicted = vocabulary.pieces(line.text), vocabulary.pieces(target, as_target=True)
    read = [vocabulary.token(model.bos_id), *predicted[:-1]]
    return {
        kind: AttentionMap(torch.cat(layers).float().cpu(), queries, keys)
        for kind, layers, queries, keys in (
            ("encoder", encoder, sources, sources),
            ("decoder", decoder[::2], predicted, read),
            ("cross", decoder[1::2], predicted, sources),
        )
    }


class Timing(NamedTuple):
    input_length: int
    milliseconds: float
    tokens_per_second: float
    peak_megabytes: float


def profile(
    translator: Translator,
    lengths: Sequence[int],
    batch_size: int = 1,
    new_tokens: int = 32,
    num_beams: int = 1,
) -> list[Timing]:
    """The median of five runs that each generate `new_tokens` from random input of each length."""
    model, timings = translator.model, []
    if batch_size < 1 or not all(1 <= length <= model.max_length for length in lengths):
        raise ArgumentError(
            f"batch_size must be positive, and lengths from 1 to {model.max_length}"
        )
    for length in lengths:
        source = torch.randint(EOS_ID + 1, len(translator.vocabulary), (batch_size, length))
        run = partial(
            model.generate, source.to(translator.device), new_tokens, new_tokens, num_beams
        )
        seconds = []
        for _ in range(6):
            start = time.perf_counter()
            run().cpu()
            seconds.append(time.perf_counter() - start)
        median, peak = statistics.median(seconds[1:]), peak_bytes(run, translator.device)
        timings.append(Timing(length, 1000 * median, batch_size * new_tokens / median, peak / 1e6))
    return timings
