"""Batches by token count. Padding costs the model nothing, so they need no sorting by length."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .vocabulary import PAD_ID

Ids = Sequence[int]


def padded(sequences: Sequence[Ids], device: torch.device, pad_id: int = PAD_ID) -> Tensor:
    batch = np.full((len(sequences), max(map(len, sequences))), pad_id)
    for row, ids in zip(batch, sequences, strict=True):
        row[: len(ids)] = ids
    return torch.from_numpy(batch).to(device)


def split_by_tokens(order: Ids, lengths: Ids, most_tokens: int) -> list[list[int]]:
    """Runs of `order` that each hold at most `most_tokens`, or else one sequence."""
    batches: list[list[int]] = []
    tokens = most_tokens
    for index in order:
        if tokens + lengths[index] > most_tokens:
            batches.append([])
            tokens = 0
        batches[-1].append(index)
        tokens += lengths[index]
    return batches


def epoch_order(lengths: Ids, random: np.random.Generator, sortedness: float) -> list[int]:
    """A shuffle at `sortedness` 0, and short to long at 1: a curriculum lowers it by epoch."""
    ranks = np.argsort(np.argsort(lengths, kind="stable")) / len(lengths)
    return np.argsort(sortedness * ranks + (1 - sortedness) * random.random(len(lengths))).tolist()


class WordNoise:
    """Drops whole words, and replaces others with a random word's first token."""

    def __init__(self, word_starts: Ids, dropout: float, replacement: float) -> None:
        self.choices, self.starts = word_starts, frozenset(word_starts)
        self.dropout, self.replacement = dropout, replacement

    def __call__(self, ids: Ids, random: np.random.Generator) -> Ids:
        if not (self.dropout or self.replacement):
            return ids
        noisy, keeps = [], True
        for token, chance in zip(ids[:-1], random.random(len(ids)).tolist(), strict=False):
            if token in self.starts:
                keeps = chance >= self.dropout + self.replacement
                if chance < self.replacement:
                    noisy.append(self.choices[int(random.integers(len(self.choices)))])
            if keeps:
                noisy.append(token)
        return [*noisy, ids[-1]]
