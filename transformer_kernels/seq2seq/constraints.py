"""What a caller requires of each output: a given start, and no repeated n-gram."""

import math
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError


def prefix_lengths(model: Any, prefix_ids: Tensor, batch: int) -> Tensor:
    """Checks the prefixes, and counts the tokens of each."""
    is_integer = prefix_ids.dtype in (torch.int32, torch.int64)
    if not is_integer or prefix_ids.dim() != 2 or prefix_ids.size(0) != batch:
        raise ArgumentError(f"prefix_ids must be integers of shape ({batch}, length)")
    real, size = prefix_ids != model.pad_id, model.target_embedding.num_embeddings
    ids = prefix_ids[real]
    if ((ids < 0) | (ids >= size) | (ids == model.bos_id) | (ids == model.eos_id)).any():
        raise ArgumentError(f"prefix_ids must be from 0 to {size - 1}, without bos_id or eos_id")
    if (real[:, 1:] & ~real[:, :-1]).any():
        raise ArgumentError("prefix_ids must be padded on the right")
    lengths = real.sum(1)
    if (lengths >= model.max_length).any():
        raise ArgumentError(f"prefix_ids must be shorter than max_length, {model.max_length}")
    return lengths


class Constraints:
    """A prefix is written whole, even if it repeats itself; its n-grams may not come again."""

    def __init__(
        self, model: Any, prefix_ids: Tensor, min_new_tokens: int, no_repeat_ngram_size: int
    ) -> None:
        self.pad_id, self.eos_id = model.pad_id, model.eos_id
        self.prefix_ids, self.ngram_size = prefix_ids.long(), no_repeat_ngram_size
        self.min_new_tokens = min_new_tokens
        self.earliest_ends = (prefix_ids != self.pad_id).sum(1) + min_new_tokens
        # Each token written blocks at most one other, so below this count one is always left.
        words = model.target_embedding.num_embeddings - 3
        if no_repeat_ngram_size and min_new_tokens > 0 and (self.earliest_ends > words).any():
            raise ArgumentError(
                f"with no_repeat_ngram_size, min_new_tokens and a prefix may add up to {words} at "
                "most, or every token might be blocked"
            )

    def apply(self, scores: Tensor, sentences: Tensor, written: Tensor) -> Tensor:
        """Sets the scores of forbidden tokens to -inf, in place.

        Row r continues `written[r]`, an output for the sentence `sentences[r]`.
        """
        position = written.size(1)
        if position < self.prefix_ids.size(1):
            forced = self.prefix_ids[sentences, position]
            rows = (forced != self.pad_id).nonzero()[:, 0]
            kept = scores[rows, forced[rows]]
        if 0 < self.ngram_size <= position:
            ngrams = written.unfold(1, self.ngram_size, 1)
            start = written[:, None, position - self.ngram_size + 1 :]
            repeats = (ngrams[..., :-1] == start).all(2)
            penalties = torch.where(repeats, -math.inf, 0.0).to(scores.dtype)
            scores.scatter_add_(1, ngrams[..., -1], penalties)
        if self.min_new_tokens:
            scores[:, self.eos_id].masked_fill_(position < self.earliest_ends[sentences], -math.inf)
        if position < self.prefix_ids.size(1):
            scores[rows] = -math.inf
            scores[rows, forced[rows]] = kept
        return scores
