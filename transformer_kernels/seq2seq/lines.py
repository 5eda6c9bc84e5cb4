"""A UTF-8 file as text, and as lines that know where they came from."""

import gzip
import re
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError

_OTHER_FORMATS = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "save the sheet as CSV UTF-8"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z"), "unpack it first"),
    **dict.fromkeys((".parquet", ".arrow"), "export it as JSON Lines"),
}


class Line(NamedTuple):
    text: str
    origin: str  # such as "train.en, line 7", for messages

    @property
    def is_blank(self) -> bool:
        return not self.text.strip()


class TextFile(NamedTuple):
    name: str
    suffix: str  # in lower case, and the one before ".gz"
    text: str  # only LF ends a line

    def origin(self, number: int) -> str:
        return f"{self.name}, line {number}"

    def lines(self) -> list[Line]:
        texts = self.text.removesuffix("\n").split("\n") if self.text else []
        return [Line(text, self.origin(number)) for number, text in enumerate(texts, 1)]


def _with_lf_ends(text: str) -> str:
    """Where LF ends the lines, other tools count no line at a lone CR, so neither may we."""
    text = re.sub(r"\r?\r\n", "\n", text)
    # An editor may have added a last LF to a file of several CR lines.
    cr_ends_lines = "\n" not in text or ("\n" not in text[:-1] and text.count("\r") > 1)
    return text.replace("\r", "\n" if cr_ends_lines else " ")


def read_file(path: Path | str | None) -> TextFile:
    """Standard input if `path` is None. A name that ends in .gz is decompressed."""
    name = "standard input" if path is None else str(path)
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if suffix in _OTHER_FORMATS:
        raise InputError(f"{name}: {suffix} files are not read; {_OTHER_FORMATS[suffix]}")
    data = sys.stdin.buffer.read() if path is None else Path(path).read_bytes()
    try:
        text = (gzip.decompress(data) if name.lower().endswith(".gz") else data).decode("utf-8-sig")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name}: not a whole gzip file ({error})") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {number}: not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{name}: not UTF-8 text (it holds NUL bytes); save the file as UTF-8")
    return TextFile(name, suffix, _with_lf_ends(text))


def read_lines(path: Path | str | None) -> list[Line]:
    """LF or CR LF ends a line. A lone CR is a space, unless it ends all of the file's lines."""
    return read_file(path).lines()
