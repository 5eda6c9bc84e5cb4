"""A trained model with its vocabulary: text in, text out."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from ..errors import ArgumentError
from .batches import padded, split_by_tokens
from .checkpoint import Checkpoint
from .model import Seq2SeqTransformer
from .text import Line, as_lines
from .vocabulary import Vocabulary

_BATCH_TOKENS = 2000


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
    def __init__(self, model: Seq2SeqTransformer, vocabulary: Vocabulary) -> None:
        self.model, self.vocabulary = model.eval(), vocabulary

    @classmethod
    def load(cls, folder: Path | str, device: str | None = None) -> "Translator":
        saved = Checkpoint(folder)
        return cls(saved.model().to(choose_device(device)), saved.vocabulary())

    @property
    def device(self) -> torch.device:
        return self.model.position_table.device

    def translate(self, texts: Iterable[str | Line], **options: Any) -> list[str]:
        """One line out for each in; a blank one stays blank.

        `options` are `truncate` and those of `generate`. The default is five beams, and at most
        twice the source's tokens plus sixteen.
        """
        return self._generate(texts, lambda tokens: 2 * tokens + 16, **options)

    def summarize(self, texts: Iterable[str | Line], **options: Any) -> list[str]:
        """As `translate`, but at most 64 tokens for each text by default."""
        return self._generate(texts, lambda tokens: 64, **options)

    def _generate(
        self,
        texts: Iterable[str | Line],
        default_limit: Callable[[int], int],
        truncate: bool = False,
        **options: Any,
    ) -> list[str]:
        if isinstance(texts, str):
            raise TypeError("texts must be a list of strings, not one string")
        sources = self.vocabulary.encode(as_lines(texts), self.model.max_length, truncate)
        lengths = [len(ids) for ids in sources]
        order = sorted(
            (i for i, length in enumerate(lengths) if length > 1), key=lengths.__getitem__
        )
        options.setdefault("num_beams", 1 if options.get("do_sample") else 5)
        results = [""] * len(sources)
        for batch in split_by_tokens(order, [max(16, length) for length in lengths], _BATCH_TOKENS):
            limits = torch.tensor(
                [min(default_limit(lengths[i]), self.model.max_length) for i in batch]
            )
            source = padded([sources[i] for i in batch], self.device)
            given: dict[str, Any] = {"max_new_tokens": limits} | options
            generated = self.model.generate(source, **given)
            for index, ids in zip(batch, generated.tolist(), strict=True):
                results[index] = self.vocabulary.decode(ids)
        return results
