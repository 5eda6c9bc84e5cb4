"""Reads sentences and sentence pairs from UTF-8 files, or makes up pairs to learn from."""

import logging
import random
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..errors import ArgumentError, InputError
from .fields import DEFAULT_FIELDS
from .json_records import is_json, read_json
from .lines import Line, read_file, read_lines
from .tables import read_table

__all__ = [
    "COPY_TASKS",
    "Line",
    "Pair",
    "as_lines",
    "clean",
    "noisy_copy_pairs",
    "read_lines",
    "read_pairs",
    "read_parallel",
    "read_prefixes",
    "read_sources",
]

logger = logging.getLogger("transformer_kernels")


class Pair(NamedTuple):
    source: Line
    target: Line
    references: tuple[str, ...] = ()  # for scoring, where there is more than the target


def clean(text: str) -> str:
    """One form for each character, and single spaces: so also no line break of any kind."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def as_lines(texts: Iterable[str | Line], label: str = "line") -> list[Line]:
    return [t if isinstance(t, Line) else Line(t, f"{label} {n}") for n, t in enumerate(texts, 1)]


def _usable(pairs: list[Pair], name: object) -> list[Pair]:
    halves = [pair for pair in pairs if pair.source.is_blank != pair.target.is_blank]
    if halves:
        where = halves[0].source.origin
        logger.warning("left out %d pairs with one side blank, the first at %s", len(halves), where)
    pairs = [pair for pair in pairs if not (pair.source.is_blank or pair.target.is_blank)]
    if not pairs:
        raise InputError(f"{name}: there are no pairs to read")
    return pairs


def _sentences(path: Path | str) -> list[Line]:
    """Its lines, less the blank ones at the end."""
    file = read_file(path)
    if file.suffix and is_json(file):
        raise InputError(f"{path}: is JSON, not one sentence a line; give it as --data")
    lines = file.lines()
    while lines and lines[-1].is_blank:
        lines.pop()
    return lines


def _single_spaced(lines: list[Line], count: int) -> list[Line]:
    """Undoes a blank after each line, if that leaves `count` lines."""
    is_double = len(lines) == 2 * count - 1 and all(line.is_blank for line in lines[1::2])
    return lines[::2] if is_double else lines


def read_parallel(source: Path | str, target: Path | str, keep_blanks: bool = False) -> list[Pair]:
    """Two files with one sentence a line. Lines with the same number are a pair."""
    sources, targets = _sentences(source), _sentences(target)
    sources, targets = _single_spaced(sources, len(targets)), _single_spaced(targets, len(sources))
    pairs = [Pair(*lines) for lines in zip(sources, targets, strict=False)]
    halves = [pair for pair in pairs if pair.source.is_blank != pair.target.is_blank]
    blanks = [pair.source if pair.source.is_blank else pair.target for pair in halves]
    lone_blank = f"{blanks[0].origin}: blank here, but not in the other file" if blanks else ""
    if len(sources) != len(targets):
        counts = f"{source} has {len(sources)} lines, but {target} has {len(targets)}"
        raise InputError(f"{lone_blank}; {counts}" if blanks else counts)
    # With equal counts, a stray blank in one file can only be hidden by one in the other.
    if len({pair.source.is_blank for pair in halves}) > 1:
        raise InputError(
            f"{lone_blank}, which has blanks elsewhere, so the pairs may be shifted; remove stray "
            "blank lines, or if they mark missing sentences, join the files with `paste` for --data"
        )
    return pairs if keep_blanks else _usable(pairs, source)


def read_pairs(
    path: Path | str | None, fields: tuple[str, str] = DEFAULT_FIELDS, keep_blanks: bool = False
) -> list[Pair]:
    """JSON, CSV, or else TSV. A list of sources is joined; one of targets holds references."""
    file, pairs = read_file(path), []
    for (sources, targets), origin in (read_json if is_json(file) else read_table)(file, fields):
        references = tuple(text for text in targets if text.strip())
        target = Line(references[0] if references else "", origin)
        pairs.append(Pair(Line(" ".join(sources), origin), target, references))
    return pairs if keep_blanks else _usable(pairs, file.name)


def read_sources(path: Path | str | None, field: str | None = None) -> list[Line]:
    """The lines of plain text, or one field of JSON, CSV or TSV. Blank ones keep their place."""
    file, fields = read_file(path), [field or DEFAULT_FIELDS[0]]
    if file.suffix in (".csv", ".tsv"):
        records = read_table(file, fields)
    elif field or is_json(file):
        records = read_json(file, fields)
    else:
        return file.lines()
    return [Line(" ".join(texts), origin) for (texts,), origin in records]


def read_prefixes(path: Path | str, sources: list[Line]) -> list[Line]:
    """One line for each source, where a blank one is no prefix. Last blanks need no match."""
    lines, count = read_lines(path), len(sources)
    if not all(line.is_blank for line in (*lines[count:], *sources[len(lines) :])):
        raise InputError(
            f"the input has {count} texts, but {path} has {len(lines)} lines; "
            "give a blank line for a text with no prefix"
        )
    return [*lines[:count], *sources[len(lines) :]]


# difficulty: (different words, the most in a sentence, the chance of noise before each)
COPY_TASKS = {"easy": (20, 8, 0.1), "medium": (100, 16, 0.2), "hard": (400, 32, 0.3)}


def noisy_copy_pairs(count: int, difficulty: str = "easy", seed: int = 0) -> list[Pair]:
    """The target is made-up words, and the source is the same with digits strewn among them."""
    if difficulty not in COPY_TASKS:
        raise ArgumentError(f"difficulty must be one of {tuple(COPY_TASKS)}, not {difficulty!r}")
    size, longest, noise = COPY_TASKS[difficulty]
    syllables = [consonant + vowel for vowel in "aeiou" for consonant in "klmn"]
    words = [*syllables, *(first + second for first in syllables for second in syllables)][:size]
    draw, pairs = random.Random(seed), []
    for number in range(1, count + 1):
        target = draw.choices(words, k=draw.randint(2, longest))
        source = [f"{draw.randrange(10)} {w}" if draw.random() < noise else w for w in target]
        origin = f"made-up pair {number}"
        pairs.append(Pair(Line(" ".join(source), origin), Line(" ".join(target), origin)))
    return pairs
