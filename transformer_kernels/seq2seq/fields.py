"""What tables and JSON share: records, and how to tell a field of text from the others."""

import itertools
import re
import reprlib
from collections.abc import Iterable
from typing import NamedTuple

DEFAULT_FIELDS = ("source", "target")

_COLUMN_NAMES = re.compile(
    r"""source|src|target|tgt|trg|input|output|text|sentences?|words|original|translation|reference
    |document|article|summary|question|answer|prompt|response|id
    |arabic|chinese|czech|dutch|english|french|german|greek|hindi|italian|japanese|korean|polish
    |portuguese|romanian|russian|spanish|swedish|thai|turkish|ukrainian|vietnamese
    |ar|cs|de|en|es|fr|hi|it|ja|ko|nl|pl|pt|ro|ru|sv|th|tr|uk|vi|zh
    |ara|deu|eng|fra|ita|jpn|kor|por|rus|spa|zho""",
    re.VERBOSE,
)


class Record(NamedTuple):
    values: list[list[str]]  # for each field that was asked for, its text or its list of texts
    origin: str


def is_column_name(name: str) -> bool:
    """Such as "english", "source_text" or "sentence 1", in lower case."""
    words = re.split(r"[ _/()\d-]+", name.rstrip(")0123456789 _")) if len(name) < 40 else [""]
    return all(map(_COLUMN_NAMES.fullmatch, words))


def is_identifier(text: str) -> bool:
    """Such as "17", "0.93" or "doc-4"."""
    return text.isascii() and " " not in text and any(map(str.isdigit, text))


def flags_for(count: int) -> str:
    """The options that choose this many fields."""
    return "--field" if count == 1 else "--source-field and --target-field"


def listed(names: Iterable[str]) -> str:
    """Short enough for a message, whatever the file holds."""
    return ", ".join(map(reprlib.repr, itertools.islice(names, 12))) or "none"
