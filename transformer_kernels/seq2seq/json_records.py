"""Fields of text from JSON Lines, or from a JSON array of objects."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import InputError
from .fields import DEFAULT_FIELDS, Record, flags_for, is_identifier, listed
from .lines import TextFile

logger = logging.getLogger("transformer_kernels")

_SPACE = re.compile(r"[^\S\n]*")
_BLANK = object()


def is_json(file: TextFile) -> bool:
    """By the name, or for a pipe, which has none to go by, by how the text opens."""
    if file.suffix:
        return file.suffix in (".json", ".jsonl", ".ndjson")
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', file.text))


def _values(file: TextFile) -> Iterator[tuple[Any, str]]:
    """Each top-level value, however many lines it takes, and `_BLANK` for each blank line."""
    decoder, text, start, number = json.JSONDecoder(), file.text, 0, 1

    def after_space(position: int) -> int:
        return match.end() if (match := _SPACE.match(text, position)) else position

    while (start := after_space(start)) < len(text):
        try:
            value, end = (_BLANK, start) if text[start] == "\n" else decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # An object that is cut short fails only on the next line.
            where = file.origin(error.lineno if text[start] == "[" else number)
            raise InputError(f"{where}: not JSON ({error.msg})") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file.origin(number)}: not JSON ({error})") from None
        yield value, file.origin(number)
        end = after_space(end)
        end += text.startswith("\n", end)
        start, number = end, number + text.count("\n", start, end)


def _items(file: TextFile) -> list[tuple[Any, str]]:
    values = list(_values(file))
    filled = [value for value, _ in values if value is not _BLANK]
    if len(filled) == 1 and isinstance(filled[0], list):
        return [(item, f"{file.name}, item {n}") for n, item in enumerate(filled[0], 1)]
    if len(filled) == 1 and file.suffix == ".json" and isinstance(filled[0], dict):
        lists = [value for value in filled[0].values() if isinstance(value, list)]
        if len(lists) == len(filled[0]):  # columns, which would be read as one long pair
            raise InputError(f"{file.name}: is one object of lists; save an array of objects")
    return values


def _flattened(item: Any, origin: str) -> dict[str, Any]:
    """The fields of an inner object go by names such as "translation.en"."""
    if not isinstance(item, dict):
        raise InputError(f"{origin}: expected a JSON object, with a name for each text")
    flat: dict[str, Any] = {}
    for name, value in item.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{inner}": text for inner, text in value.items()}
        else:
            flat[name] = value
    return flat


def _matches(flat: dict[str, Any], field: str) -> list[str]:
    return [field] if field in flat else [name for name in flat if name.endswith(f".{field}")]


def _texts(flat: dict[str, Any], field: str, origin: str) -> list[str]:
    names = _matches(flat, field)
    if len(names) != 1:
        raise InputError(f"{origin}: no field {field!r}; it has {listed(names or flat)}")
    value = flat[names[0]]
    texts = value if isinstance(value, list) else [value]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise InputError(f"{origin}: field {field!r} is not text")
    return texts


def _default_fields(flat: dict[str, Any], count: int, origin: str) -> Sequence[str]:
    """The usual names, or else the only fields of text, in their order."""
    if any(name in flat for name in DEFAULT_FIELDS) or all(
        _matches(flat, name) for name in DEFAULT_FIELDS
    ):
        return DEFAULT_FIELDS[:count]
    names = [name for name in flat if name.startswith("translation.")] or [
        name for name, value in flat.items() if isinstance(value, str) and not is_identifier(value)
    ]
    if len(names) != count:
        raise InputError(f"{origin}: choose among {listed(flat)} with {flags_for(count)}")
    logger.warning("%s: reading %s (see %s)", origin, listed(names), flags_for(count))
    return names


def read_json(file: TextFile, fields: Sequence[str]) -> list[Record]:
    """A blank line is a blank record."""
    records, chosen = [], tuple(fields) != DEFAULT_FIELDS[: len(fields)]
    for item, origin in _items(file):
        if item is _BLANK:
            records.append(Record([[""] for _ in fields], origin))
            continue
        flat = _flattened(item, origin)
        if not chosen:
            fields, chosen = _default_fields(flat, len(fields), origin), True
        records.append(Record([_texts(flat, field, origin) for field in fields], origin))
    return records
