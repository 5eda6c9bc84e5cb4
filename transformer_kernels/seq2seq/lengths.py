"""How long an output may grow, going by the pairs that the model learnt from."""

import math
from collections.abc import Sequence, Sized
from typing import NamedTuple

MARGIN = 16  # tokens; a ratio says little about a short sentence
_HEADROOM = 1.25  # for pairs that are less even than any seen


class TargetLengths(NamedTuple):
    """No target had more tokens than `longest`, or than `ratio` times its source's plus MARGIN."""

    ratio: float = 0.0
    longest: int = 0

    @classmethod
    def of(cls, examples: Sequence[tuple[Sized, Sized]]) -> "TargetLengths":
        ratio = max((len(target) - MARGIN) / len(source) for source, target in examples)
        return cls(max(0.0, ratio), max(len(target) for _, target in examples))

    def limit(self, source_tokens: int) -> int:
        return min(math.ceil(_HEADROOM * self.ratio * source_tokens) + MARGIN, 2 * self.longest)
