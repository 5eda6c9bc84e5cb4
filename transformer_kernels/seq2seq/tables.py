"""Columns of text from TSV and CSV files."""

import csv
import io
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import InputError
from .fields import DEFAULT_FIELDS, Record, flags_for, is_column_name, is_identifier, listed
from .lines import TextFile

logger = logging.getLogger("transformer_kernels")

_SAMPLED_ROWS = 200
_FEW_WORDS = re.compile(r"\w[\w()/-]*( [\w()/-]+){0,2}")


class Row(NamedTuple):
    cells: list[str]
    origin: str

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def names(self) -> list[str]:
        return [cell.strip().lower() for cell in self.cells]


def _rows(file: TextFile, **dialect: Any) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(file.text)))  # a cell may be a document
    reader, number = csv.reader(io.StringIO(file.text), **dialect), 1
    try:
        for cells in reader:
            yield Row(cells, file.origin(number))
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file.origin(number)}: a quoted cell is not closed properly ({error})"
        ) from None


def _quotes_written(cells: Iterable[str], **dialect: Any) -> int:
    csv.writer(written := io.StringIO(), **dialect).writerow(cells)
    return written.getvalue().count('"')


def _tsv_rows(file: TextFile) -> list[Row]:
    """In TSV a quote is text, unless `csv` can read the file and would quote its cells the same."""
    plain = list(_rows(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    if '"' not in file.text:
        return plain
    try:
        unquoted = list(_rows(file, delimiter="\t", strict=True))
    except InputError:
        return plain
    cells = [cell for row in unquoted for cell in row.cells]
    if any("\t" in cell and "\n" in cell for cell in cells):
        return plain  # a quotation that runs over several pairs
    not_numbers = (cell for cell in cells if cell.strip("0123456789.-"))
    written = (
        _quotes_written(cells, delimiter="\t"),
        _quotes_written(cells, delimiter=","),  # Excel quotes commas in TSV too
        _quotes_written(cells, quoting=csv.QUOTE_ALL),
        _quotes_written(filter(None, cells), quoting=csv.QUOTE_ALL),
        _quotes_written(not_numbers, quoting=csv.QUOTE_ALL),  # LibreOffice and R
    )
    return unquoted if file.text.count('"') in written else plain


def _csv_rows(file: TextFile, fields: Sequence[str]) -> list[Row]:
    """Spreadsheets separate by the locale's character: the one that gives the evenest rows."""

    def fit(delimiter: str) -> tuple[bool, int]:
        rows = _rows(file, delimiter=delimiter, skipinitialspace=True)
        sample = [row for row in itertools.islice(rows, _SAMPLED_ROWS) if row.filled]
        widths = Counter(len(row.cells) for row in sample if len(row.cells) > 1)
        named = any(len(row.cells) > 1 and _holds(row, fields) for row in sample)
        even = max(widths.values(), default=0)
        # A file of one column has separators in some of its sentences.
        return named, even if len(fields) > 1 or 2 * even > len(sample) else 0

    fits = {delimiter: fit(delimiter) for delimiter in ",;\t"}
    best, second, _ = sorted(fits, key=fits.__getitem__, reverse=True)
    if fits[best] == fits[second] and fits[best][1]:
        raise InputError(
            f"{file.name}: either {best!r} or {second!r} could separate its columns; "
            f"add a header such as {best.join(fields)!r}"
        )
    return list(_rows(file, delimiter=best, skipinitialspace=best != "\t", strict=True))


def _holds(row: Row, fields: Sequence[str]) -> bool:
    return all(field.lower() in row.names for field in fields)


def _split_header(rows: list[Row], fields: Sequence[str]) -> tuple[Row | None, list[Row]]:
    """Titles above a header are dropped, and so are its repeats in files that were joined."""
    first = next((row for row in rows if row.filled), None)
    for index, row in enumerate(rows):
        if row.filled <= 1 and row is not first:  # a lone word further down is text
            continue
        known = {name for name in row.names if is_column_name(name)}
        if (_holds(row, fields) and not fields[0].isdecimal()) or len(known) > 1:
            return row, [other for other in rows[index + 1 :] if other.cells != row.cells]
        if row.filled > 1:
            break
    return None, rows


def _width(header: Row | None, rows: list[Row], least: int) -> int:
    """The header's or the usual number of columns, less the empty ones at the right."""
    usual = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    width = len(header.cells) if header else usual
    while width > least and not any("".join(row.cells[width - 1 : width]).strip() for row in rows):
        width -= 1
    return max(width, least)


def _text_columns(rows: list[Row], width: int) -> list[int]:
    """Those that hold neither identifiers and scores, nor one value throughout."""
    columns = [[row.cells[i].strip() for row in rows] for i in range(width)]
    return [
        index
        for index, cells in enumerate(columns)
        if not all(map(is_identifier, filter(None, cells)))
        and (len(cells) < 3 or len(set(cells)) > 1)
    ]


def _named_columns(
    header: Row | None, first: Row, width: int, fields: Sequence[str]
) -> list[int] | None:
    """None if the choice is left to us."""
    if header and _holds(header, fields):
        for field in fields:
            if header.names.count(field.lower()) > 1:
                raise InputError(f"{header.origin}: several columns are named {field!r}")
        return [header.names.index(field.lower()) for field in fields]
    if all(field.isdecimal() and 1 <= int(field) <= width for field in fields):
        return [int(field) - 1 for field in fields]
    if tuple(fields) != DEFAULT_FIELDS[: len(fields)]:
        cells, origin = header or first
        wanted = " and ".join(map(repr, fields))
        raise InputError(f"{origin}: no columns are named {wanted}; it has {listed(cells)}")
    return None


def _default_columns(header: Row | None, rows: list[Row], width: int, count: int) -> list[int]:
    """The first `count` columns of text. Any doubt about them is said aloud."""
    columns = _text_columns(rows, width)
    flags = flags_for(count)
    if header:
        if len(columns) != count:
            raise InputError(f"{header.origin}: choose among {listed(header.cells)} with {flags}")
        names = listed(header.cells[column] for column in columns)
        logger.warning("%s: is a header; reading %s (see %s)", header.origin, names, flags)
        return columns
    columns = columns[:count] if len(columns) >= count else list(range(count))
    cells, origin = rows[0]
    if width > 2:
        numbers = " and ".join(str(column + 1) for column in columns)
        logger.warning("%s: of %d columns, reading %s (see %s)", origin, width, numbers, flags)
    if all(_FEW_WORDS.fullmatch(cells[column].strip()) for column in columns):
        logger.warning(
            "%s: read %s as text; if it is a header, give the names with %s",
            *(origin, listed(cells[column] for column in columns), flags),
        )
    return columns


def read_table(file: TextFile, fields: Sequence[str]) -> list[Record]:
    """`fields` are names in the header, or column numbers from 1. A blank row is a blank record."""
    is_csv = file.suffix == ".csv"
    header, rows = _split_header(_csv_rows(file, fields) if is_csv else _tsv_rows(file), fields)
    filled = [row for row in rows if row.filled]
    columns = list(range(len(fields)))
    if filled:
        width = _width(header, filled, len(fields))
        for cells, origin in filled:  # a stray separator would put text in the wrong column
            if len(cells) < width or "".join(cells[width:]).strip():
                kind = "fields" if is_csv else "tab-separated fields"
                raise InputError(f"{origin}: expected {width} {kind}, found {len(cells)}")
        named = _named_columns(header, filled[0], width, fields)
        columns = named or _default_columns(header, filled, width, len(fields))
    return [Record([row.cells[i : i + 1] or [""] for i in columns], row.origin) for row in rows]
