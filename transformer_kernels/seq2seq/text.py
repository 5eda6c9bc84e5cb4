"""Reads sentences and sentence pairs from UTF-8 files, or makes up pairs to learn from."""

import io
import json
import logging
import random
import re
import sys
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ArgumentError, InputError

logger = logging.getLogger("transformer_kernels")

_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


class Line(NamedTuple):
    text: str
    origin: str  # such as "train.en, line 7", for messages


class Pair(NamedTuple):
    source: Line
    target: Line
    references: tuple[str, ...] = ()  # for scoring, where there is more than the target


def clean(text: str) -> str:
    """One form for each character, and single spaces: so also no line break of any kind."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def as_lines(texts: Iterable[str | Line]) -> list[Line]:
    return [t if isinstance(t, Line) else Line(t, f"line {n}") for n, t in enumerate(texts, 1)]


def read_lines(path: Path | str | None) -> list[Line]:
    """Of standard input if `path` is None. Only LF, CR LF and CR end a line."""
    name = "standard input" if path is None else str(path)
    data = sys.stdin.buffer.read() if path is None else Path(path).read_bytes()
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {number}: not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{name}: not UTF-8 text (it holds NUL bytes); save the file as UTF-8")
    lines = enumerate(io.StringIO(text, newline=None), 1)
    return [Line(line.removesuffix("\n"), f"{name}, line {number}") for number, line in lines]


def _filled(lines: list[Line]) -> list[Line]:
    return [line for line in lines if line.text.strip()]


def _usable(pairs: list[Pair], name: object) -> list[Pair]:
    halves = [p for p in pairs if bool(p.source.text.strip()) != bool(p.target.text.strip())]
    if halves:
        where = halves[0].source.origin
        logger.warning("left out %d pairs with one side blank, the first at %s", len(halves), where)
    pairs = [pair for pair in pairs if pair.source.text.strip() and pair.target.text.strip()]
    if not pairs:
        raise InputError(f"{name}: there are no pairs to read")
    return pairs


def read_parallel(source: Path | str, target: Path | str) -> list[Pair]:
    """Two files with one sentence a line."""
    sources, targets = read_lines(source), read_lines(target)
    same_count = len(_filled(sources)) == len(_filled(targets))
    if len(sources) != len(targets):
        if not same_count:
            raise InputError(f"{source} has {len(sources)} lines, but {target} has {len(targets)}")
        sources, targets = _filled(sources), _filled(targets)
    pairs = [Pair(*lines) for lines in zip(sources, targets, strict=True)]
    for pair in pairs if same_count else ():
        # Either two translations are missing, or stray blank lines have shifted the pairs.
        if len(blank := [line for line in pair[:2] if not line.text.strip()]) == 1:
            raise InputError(f"{blank[0].origin}: blank here, but not in the other file")
    return _usable(pairs, source)


def _is_quoted_by_a_program(cells: list[str]) -> bool:
    """Spreadsheets quote every cell, or those with a comma or a quote. Other quotes are text."""
    quoted = [cell for cell in cells if '"' in cell]
    if not all(map(_QUOTED_CELL.fullmatch, quoted)):
        return False
    return len(quoted) == len(cells) or all("," in cell or '""' in cell for cell in quoted)


def read_tsv(path: Path | str, fields: tuple[str, str] = ("source", "target")) -> list[Pair]:
    """A source, a tab and a target a line. A first line with `fields` is a header."""
    rows = [(line.text.split("\t"), line.origin) for line in _filled(read_lines(path))]
    if _is_quoted_by_a_program([cell for cells, _ in rows for cell in cells if cell]):
        rows = [
            ([cell[1:-1].replace('""', '"') if '"' in cell else cell for cell in cells], at)
            for cells, at in rows
        ]
    columns, width = (0, 1), 2
    header = [cell.strip().lower() for cell in rows[0][0]] if rows else []
    if all(field.lower() in header for field in fields):
        columns, width = (
            (header.index(fields[0].lower()), header.index(fields[1].lower())),
            len(header),
        )
        del rows[0]
    elif fields != ("source", "target"):
        raise InputError(f"{path}, line 1: no columns are named {fields[0]!r} and {fields[1]!r}")
    for cells, origin in rows:
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise InputError(f"{origin}: expected {width} tab-separated fields, found {len(cells)}")
    pairs = [Pair(Line(cells[columns[0]], at), Line(cells[columns[1]], at)) for cells, at in rows]
    return _usable(pairs, path)


def field_of(line: Line, field: str) -> list[str]:
    """The text, or the list of texts, under `field` in a line of JSON."""
    try:
        record: Any = json.loads(line.text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{line.origin}: not JSON ({getattr(error, 'msg', error)})") from None
    if not isinstance(record, dict) or field not in record:
        found = f"; it has {', '.join(map(repr, record))}" if isinstance(record, dict) else ""
        raise InputError(f"{line.origin}: no field {field!r}{found}")
    texts = record[field] if isinstance(record[field], list) else [record[field]]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise InputError(f"{line.origin}: field {field!r} is not text")
    return texts


def read_json_lines(path: Path | str, fields: tuple[str, str] = ("source", "target")) -> list[Pair]:
    """A source that is a list is joined. A target that is a list holds several references."""
    pairs = []
    for line in _filled(read_lines(path)):
        source, targets = " ".join(field_of(line, fields[0])), field_of(line, fields[1])
        pairs.append(Pair(Line(source, line.origin), Line(targets[0], line.origin), tuple(targets)))
    return _usable(pairs, path)


def read_pairs(path: Path | str, fields: tuple[str, str] = ("source", "target")) -> list[Pair]:
    """JSON Lines if the name ends in .jsonl, .ndjson or .json, and TSV otherwise."""
    is_json = Path(path).suffix.lower() in (".jsonl", ".ndjson", ".json")
    return (read_json_lines if is_json else read_tsv)(path, fields)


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
