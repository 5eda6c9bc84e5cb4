"""Greedy search, sampling and beam search. A finished sentence leaves the batch."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .. import ops
from ..errors import ArgumentError
from ..ops.replay import capture_lock
from .constraints import Constraints

MOST_BEAMS = 1000  # a step ranks the square of this many candidates
MOST_LENGTH_PENALTY = 10  # beyond it, powers of the length overflow float32


def check_length_penalty(value: float) -> None:
    if not abs(value) <= (most := MOST_LENGTH_PENALTY):
        raise ArgumentError(f"length_penalty must be from -{most} to {most}")


def check_options(
    num_beams: int,
    do_sample: bool = False,
    num_return_sequences: int = 1,
    no_repeat_ngram_size: int = 0,
    length_penalty: float = 1.0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
) -> None:
    if not 1 <= num_beams <= (1 if do_sample else MOST_BEAMS):
        raise ArgumentError(f"num_beams must be from 1 to {MOST_BEAMS}, and 1 with do_sample")
    if not 1 <= num_return_sequences <= (MOST_BEAMS if do_sample else num_beams):
        raise ArgumentError(
            f"num_return_sequences must be from 1 to num_beams, or to {MOST_BEAMS} with do_sample"
        )
    if no_repeat_ngram_size < 0:
        raise ArgumentError("no_repeat_ngram_size must be at least 0, which blocks nothing")
    check_length_penalty(length_penalty)
    if do_sample and not (0 < temperature < math.inf and top_k >= 0 and 0 < top_p <= 1):
        raise ArgumentError(
            "sampling needs a finite temperature > 0, top_k >= 0 and 0 < top_p <= 1"
        )


def checked_limits(max_new_tokens: int | Tensor, src_ids: Tensor, max_length: int) -> Tensor:
    """The most new tokens for each source."""
    if isinstance(max_new_tokens, int):
        max_new_tokens = max(0, min(max_new_tokens, max_length + 1))  # to fit in int64
    limits = torch.as_tensor(max_new_tokens, device=src_ids.device).expand(src_ids.shape[:1])
    if limits.numel() and not 1 <= int(limits.min()) <= int(limits.max()) <= max_length:
        raise ArgumentError(f"max_new_tokens must be from 1 to max_length, {max_length}")
    return limits


class Decoding(Protocol):
    def step(self, tokens: Tensor) -> Tensor:
        """Append one token to each hypothesis, and return the next one's logits."""

    def select(self, parents: Tensor) -> None:
        """Continue with these hypotheses, which may repeat."""


class Rules(NamedTuple):
    pad_id: int
    bos_id: int
    eos_id: int
    min_new_tokens: int
    limits: Tensor  # the most tokens for each sentence
    longest: int
    constraints: Constraints | None

    def start(self) -> tuple[Tensor, Tensor, Tensor]:
        """The sentences' numbers, their first tokens, and room for the results."""
        sentences = torch.arange(self.limits.size(0), device=self.limits.device)
        results = sentences.new_full((sentences.size(0), self.longest), self.pad_id)
        return sentences, torch.full_like(sentences, self.bos_id), results

    def allowed(self, logits: Tensor, position: int) -> Tensor:
        too_early = [self.eos_id] if position < self.min_new_tokens else []
        for token in ({self.pad_id, self.bos_id} - {self.eos_id}).union(too_early):
            logits[:, token] = -math.inf
        return logits

    def trimmed(self, results: Tensor) -> Tensor:
        return results[:, : int((results != self.pad_id).any(0).sum())]


def most_likely(logits: Tensor) -> Tensor:
    if logits.is_cpu and logits.dtype == torch.float32:  # NumPy's argmax is vectorised, torch's not
        return torch.from_numpy(logits.numpy().argmax(1))
    return logits.argmax(1)


def sampler(temperature: float, top_k: int, top_p: float) -> Callable[[Tensor], Tensor]:
    scale = 1 / min(max(temperature, 1e-20), 1e20)  # beyond these, float32 gives NaN

    def sample(logits: Tensor) -> Tensor:
        if not top_k and top_p == 1:
            return _draw(ops.softmax(logits.float(), scale=scale))[:, 0]
        best, tokens = logits.float().topk(min(top_k or logits.size(1), logits.size(1)))
        chances = ops.softmax(best, scale=scale)
        chances[:, 1:] *= chances.cumsum(1)[:, :-1] < top_p
        return tokens.gather(1, _draw(chances))[:, 0]

    return sample


def _draw(chances: Tensor) -> Tensor:
    with capture_lock if chances.is_cuda else contextlib.nullcontext():
        return chances.multinomial(1)


def single_path(decoding: Decoding, rules: Rules, choose: Callable[[Tensor], Tensor]) -> Tensor:
    sentences, tokens, results = rules.start()
    limits = rules.limits
    for position in range(rules.longest):
        logits = rules.allowed(decoding.step(tokens), position)
        if rules.constraints:
            logits = rules.constraints.apply(logits, sentences, results[sentences, :position])
        tokens = choose(logits)
        results[sentences, position] = tokens
        going = ((tokens != rules.eos_id) & (limits > position + 1)).nonzero()[:, 0]
        if going.size(0) == 0:
            break
        if going.size(0) < tokens.size(0):
            sentences, tokens, limits = sentences[going], tokens[going], limits[going]
            decoding.select(going)
    return rules.trimmed(results)


def _best_tokens(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's likeliest tokens and their log-probabilities, without forming all of those."""
    logits = logits.float()
    best, tokens = logits.topk(count)
    surprise = ops.cross_entropy(logits, tokens[:, 0], reduction="none")
    return best - (best[:, 0] + surprise)[:, None], tokens


def beam_search(
    decoding: Decoding, rules: Rules, beams: int, length_penalty: float, n_best: int
) -> Tensor:
    """Each sentence's `n_best` outputs in turn, the best first.

    A sentence is done at its limit, or when `beams` hypotheses ended and none alive leads.
    """
    sentences, tokens, results = rules.start()
    limits, written = rules.limits, results[:, :0]
    results = results[:, None].repeat(1, n_best, 1)
    scores = torch.zeros(tokens.size(0), device=tokens.device)
    best_ended, ended = scores.new_full(results.shape[:2], -math.inf), torch.zeros_like(sentences)
    for position in range(rules.longest):
        logits, count = rules.allowed(decoding.step(tokens), position), sentences.size(0)
        # One more than the beam, since one of a hypothesis's continuations ends it.
        width = min(beams + 1, logits.size(1))
        if rules.constraints:  # after the softmax, so that they change no token's probability
            owners = sentences.repeat_interleave(tokens.size(0) // count)
            gains = rules.constraints.apply(logits.float().log_softmax(1), owners, written)
            gains, choices = gains.topk(width)
        else:
            gains, choices = _best_tokens(logits, width)
        totals = (scores[:, None] + gains).view(count, -1)
        totals, order = totals.topk(min(2 * beams, totals.size(1)))
        choices = choices.view(count, -1).gather(1, order)
        first_rows = torch.arange(0, tokens.size(0), tokens.size(0) // count, device=tokens.device)
        parents = first_rows[:, None] + order // gains.size(1)

        at_limit = limits == position + 1
        ends = (choices == rules.eos_id) | at_limit[:, None]
        ranked = totals[:, :beams] / (position + 1) ** length_penalty
        ranked = ranked.masked_fill(~ends[:, :beams], -math.inf)
        ended = ended + (ranked > -math.inf).sum(1)
        better = (ranked.amax(1) > best_ended[:, -1]).nonzero()[:, 0]
        if better.size(0):
            new = torch.cat([written[parents[better, :beams]], choices[better, :beams, None]], 2)
            outputs = torch.cat([results[sentences[better], :, : position + 1], new], 1)
            merged = torch.cat([best_ended[better], ranked[better]], 1)
            merged, ranks = merged.sort(dim=1, descending=True, stable=True)
            best_ended[better] = merged[:, :n_best]
            kept = outputs.take_along_dim(ranks[:, :n_best, None], 1)
            results[sentences[better], :, : position + 1] = kept

        scores, live = totals.masked_fill(ends, -math.inf).topk(min(beams, totals.size(1)))
        leads = scores[:, 0] / (position + 1) ** length_penalty > best_ended[:, 0]
        going = (~at_limit & ((ended < beams) | leads)).nonzero()
        if going.size(0) == 0:
            break
        at, going = (going, live[going[:, 0]]), going[:, 0]
        parents, tokens, scores = (
            parents[at].flatten(),
            choices[at].flatten(),
            scores[going].flatten(),
        )
        sentences, limits, best_ended, ended = (
            t[going] for t in (sentences, limits, best_ended, ended)
        )
        written = torch.cat([written[parents], tokens[:, None]], 1)
        decoding.select(parents)
    return rules.trimmed(results.flatten(0, 1))
