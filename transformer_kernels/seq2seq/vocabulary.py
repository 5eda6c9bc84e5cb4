"""Byte-level BPE: any script round-trips, and no token is unknown."""

from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ..errors import InputError
from .text import Line, clean

SPECIAL_TOKENS = ("<pad>", "<s>", "</s>")
PAD_ID, BOS_ID, EOS_ID = range(3)
BLANK_PIECE = "\u2423"
_MOST_BYTES_IN_A_TOKEN = 32


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        tokenizer.encode_special_tokens = True  # "</s>" in a user's text is only text

    @classmethod
    def learn(cls, texts: Iterable[str], size: int) -> "Vocabulary":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            min_frequency=2,
            max_token_length=_MOST_BYTES_IN_A_TOKEN,
            special_tokens=list(SPECIAL_TOKENS),
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(map(clean, texts), trainer)
        return cls(tokenizer)

    def __len__(self) -> int:
        return self.tokenizer.get_vocab_size()

    def encode(
        self, lines: Sequence[Line], max_length: int, truncate: bool, *, as_targets: bool = False
    ) -> list[list[int]]:
        """Each line's ids and then EOS_ID. A line past `max_length` is refused, or cut if asked."""
        texts = [bounded_text(line, max_length, truncate) for line in lines]
        encoded = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]
        for line, ids in zip(lines, encoded, strict=True):
            if len(ids) >= max_length and not truncate:
                raise too_long(line, max_length)
        return [[*ids[: max_length - 1], EOS_ID] for ids in encoded]

    def decode(self, ids: Sequence[int]) -> str:
        return clean(self.tokenizer.decode(list(ids)))

    def pieces(self, text: str, *, as_target: bool = False) -> list[str]:
        """The stretch of `text` that each token stands for. Bytes of one character each show it."""
        text = clean(text)
        spans = self.tokenizer.encode(text).offsets
        return [text[a:b].strip() or BLANK_PIECE for a, b in spans] + [SPECIAL_TOKENS[EOS_ID]]

    def token(self, id: int) -> str:
        return self.tokenizer.id_to_token(id) or BLANK_PIECE

    def word_starts(self) -> list[int]:
        """The ids of tokens that begin with a space."""
        return sorted(id for token, id in self.tokenizer.get_vocab().items() if token[0] == "Ġ")


def with_prefix(prefix: str | None, lines: Sequence[Line]) -> Sequence[Line]:
    """A space follows the prefix, whether or not it ends with one."""
    return [Line(f"{prefix} {text}", origin) for text, origin in lines] if prefix else lines


def too_long(line: Line, max_length: int) -> InputError:
    return InputError(
        f"{line.origin}: longer than the model's limit of {max_length} tokens; "
        "shorten it, or ask for it to be cut with --truncate"
    )


def bounded_text(line: Line, max_length: int, truncate: bool) -> str:
    """The clean text, refused or cut by its size alone: tokenizing a huge one takes minutes."""
    most = max_length * _MOST_BYTES_IN_A_TOKEN
    text = " ".join(line.text.split())
    if len(text) > most and not truncate:
        raise too_long(line, max_length)
    text = clean(text[:most])
    try:
        text.encode()
    except UnicodeEncodeError:  # JSON's escapes and a shell's arguments can hold half of a pair
        raise InputError(f"{line.origin}: holds an incomplete Unicode character") from None
    return text
