"""A trained model with its vocabulary: text in, text out."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from ..errors import ArgumentError
from .batches import padded, split_by_tokens
from .checkpoint import Checkpoint
from .lengths import MARGIN, TargetLengths
from .model import Seq2SeqTransformer
from .text import Line, as_lines
from .vocabulary import EOS_ID, Vocabulary

logger = logging.getLogger("transformer_kernels")

_BEAMS = 5
_BATCH_TOKENS = 2000  # at up to _BEAMS beams; each further beam needs its own cache


def choose_device(name: str | None) -> torch.device:
    """The GPU if there is one, unless a device is named."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ArgumentError(
            f"device {name!r} cannot be used: {str(error).splitlines()[0]}"
        ) from None


class Translator:
    def __init__(
        self,
        model: Seq2SeqTransformer,
        vocabulary: Vocabulary,
        target_lengths: TargetLengths | None = None,
    ) -> None:
        self.model, self.vocabulary = model.eval(), vocabulary
        self.target_lengths = target_lengths or TargetLengths()

    @classmethod
    def load(cls, folder: Path | str, device: str | None = None) -> "Translator":
        saved = Checkpoint(folder)
        return cls(
            saved.model().to(choose_device(device)), saved.vocabulary(), saved.target_lengths
        )

    @property
    def device(self) -> torch.device:
        return self.model.position_table.device

    def translate(self, texts: Iterable[str | Line], **options: Any) -> list[str]:
        """One line out for each in; a blank one stays blank.

        `options` are `truncate` and those of `generate`. The default is five beams, and room for
        twice the source's tokens plus sixteen, or for more if the training data needed it. An
        output that reaches its limit is named in a logged warning.
        """
        return self._generate(texts, lambda tokens: 2 * tokens + MARGIN, **options)

    def summarize(self, texts: Iterable[str | Line], **options: Any) -> list[str]:
        """As `translate`, but with room for 64 tokens, or more if the training data needed it."""
        return self._generate(texts, lambda tokens: 64, **options)

    def _generate(
        self,
        texts: Iterable[str | Line],
        least_limit: Callable[[int], int],
        truncate: bool = False,
        **options: Any,
    ) -> list[str]:
        if isinstance(texts, str):
            raise TypeError("texts must be a list of strings, not one string")
        lines, most = as_lines(texts), self.model.max_length
        sources = self.vocabulary.encode(lines, most, truncate)
        lengths = [len(ids) for ids in sources]
        given = options.pop("max_new_tokens", None)
        limits = [
            min(max(least_limit(n), self.target_lengths.limit(n)), most) if given is None else given
            for n in lengths
        ]
        beams = options.setdefault("num_beams", 1 if options.get("do_sample") else _BEAMS)
        order = sorted((i for i, n in enumerate(lengths) if n > 1), key=lengths.__getitem__)
        costs = [
            max(16, n, (limit - MARGIN) // 2) for n, limit in zip(lengths, limits, strict=True)
        ]
        results, cut = [""] * len(sources), []
        for batch in split_by_tokens(order, costs, _BATCH_TOKENS * _BEAMS // max(beams, _BEAMS)):
            source = padded([sources[i] for i in batch], self.device)
            limit = torch.tensor([limits[i] for i in batch]) if given is None else given
            generated = self.model.generate(source, limit, **options)
            for index, ids in zip(batch, generated.tolist(), strict=True):
                results[index] = self.vocabulary.decode(ids)
                if EOS_ID not in ids:
                    cut.append(index)
        for index in sorted(cut):
            remedy = "; --max-new-tokens raises it" if limits[index] < most else ""
            logger.warning(
                "%s: the output was cut at the limit of %d tokens%s",
                *(lines[index].origin, limits[index], remedy),
            )
        return results
