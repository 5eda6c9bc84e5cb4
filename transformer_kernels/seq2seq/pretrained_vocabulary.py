"""A Hugging Face tokenizer, with the methods of `Vocabulary`."""

import logging
from collections.abc import Sequence
from typing import Any

from .text import Line, clean
from .vocabulary import BLANK_PIECE, bounded_text, too_long

logger = logging.getLogger("transformer_kernels")


class PretrainedVocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def __len__(self) -> int:
        return len(self.tokenizer)

    def encode(
        self, lines: Sequence[Line], max_length: int, truncate: bool, *, as_targets: bool = False
    ) -> list[list[int]]:
        """With the tokenizer's special tokens. A line past `max_length` is refused, or cut."""
        texts = [bounded_text(line, max_length, truncate) for line in lines]
        encoded = self._ids(texts, max_length if truncate else max_length + 1, as_targets)
        for line, ids in zip(lines, encoded, strict=True):
            if len(ids) > max_length:
                raise too_long(line, max_length)
        unknown = self.tokenizer.unk_token_id
        if lossy := [line for line, ids in zip(lines, encoded, strict=True) if unknown in ids]:
            logger.warning(
                "the model has no token for some characters in %d texts, the first at %s",
                *(len(lossy), lossy[0].origin),
            )
        return encoded

    def _ids(self, texts: list[str], most: int | None, as_targets: bool) -> list[list[int]]:
        if not texts:
            return []
        found = self.tokenizer(
            **{"text_target" if as_targets else "text": texts},
            truncation=most is not None,
            max_length=most,
            split_special_tokens=True,
            return_special_tokens_mask=True,
            verbose=False,
        )
        # "</s>" in a user's text is only text, but SentencePiece still matches it as one piece.
        reserved, unknown = set(self.tokenizer.all_special_ids), self.tokenizer.unk_token_id
        return [
            [
                unknown if id in reserved and not is_added else id
                for id, is_added in zip(ids, added, strict=True)
            ]
            for ids, added in zip(found["input_ids"], found["special_tokens_mask"], strict=True)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        known = [id for id in ids if 0 <= id < len(self)]  # a model may have spare outputs
        return clean(self.tokenizer.decode(known, skip_special_tokens=True))

    def pieces(self, text: str, *, as_target: bool = False) -> list[str]:
        """A label for each token that `encode` gives."""
        (ids,) = self._ids([clean(text)], None, as_target)
        return list(map(self.token, ids))

    def token(self, id: int) -> str:
        return self.tokenizer.decode([id]).strip() or BLANK_PIECE

    def word_starts(self) -> list[int]:
        """The ids of tokens that begin with a space, in SentencePiece's or BPE's spelling."""
        return sorted(id for token, id in self.tokenizer.get_vocab().items() if token[:1] in "▁Ġ")
