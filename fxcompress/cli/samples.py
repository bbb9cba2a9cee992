"""Read samples of text, with or without labels, from a text, CSV or TSV file."""

import csv
import io
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from fxcompress.errors import FxcompressError, suggestion

LARGEST_FILE = 256 << 20

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""Those that editors and spreadsheets save in. Guessing among all would misread short files."""


class DataError(FxcompressError):
    """A file of samples cannot be read."""


class Sample(NamedTuple):
    text: str
    label: str | None
    line: int


def _text_of(path: Path) -> str:
    if path.stat().st_size > LARGEST_FILE:
        raise DataError(f"{path} is larger than {LARGEST_FILE >> 20} MiB. A few thousand samples are enough.")
    if (match := charset_normalizer.from_path(path, cp_isolation=_ENCODINGS).best()) is None:
        raise DataError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(match)


def _rows(path: Path, text: str) -> list[tuple[int, list[str]]]:
    """With their line numbers, and without empty ones. A TSV file may hold quotation marks that are only text."""
    header = next((line for line in text.splitlines() if line.strip(" \t,;")), "")
    delimiter = max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=header.count)
    quoting: Any = csv.QUOTE_MINIMAL if path.suffix.lower() == ".csv" else csv.QUOTE_NONE
    reader = csv.reader(
        io.StringIO(text, None), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    try:
        return [(reader.line_num, cells) for row in reader if any(cells := [each.strip() for each in row])]
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}") from None


def _position(path: Path, header: list[str], name: str) -> int:
    if (folded := [each.casefold() for each in header]).count(name.casefold()) != 1:
        known = ", ".join(map(repr, filter(None, header)))
        raise DataError(
            f"{path} needs one column {name!r}, and its first row has {known:.200}.{suggestion(name, header)}"
        )
    return folded.index(name.casefold())


def _from_table(path: Path, text: str, column: str | None, label: str | None) -> list[Sample]:
    if len(rows := _rows(path, text)) < 2:
        return []
    (_, header), *rows = rows
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise DataError(f"{path}, line {line}: {len(cells)} cells, but the first row, of names, has {len(header)}.")
        cells += [""] * (len(header) - len(cells))
    labels = None if label is None else _position(path, header, label)
    longest = max(range(len(header)), key=lambda at: -1 if at == labels else sum(len(cells[at]) for _, cells in rows))
    if (texts := longest if column is None else _position(path, header, column)) == labels:
        raise DataError(f"{path} needs a column of text beside that of the labels.")
    for line in (line for line, cells in rows if not cells[texts]):
        raise DataError(f"{path}, line {line}: the column {header[texts]!r} is empty.")
    return [Sample(cells[texts], None if labels is None else cells[labels], line) for line, cells in rows]


def read_samples(path: Path, column: str | None = None, label: str | None = None) -> list[Sample]:
    """A table's first row names its columns. By default the text is in the one that holds the most."""
    if path.suffix.lower() in (".csv", ".tsv"):
        samples = _from_table(path, _text_of(path), column, label)
    elif column or label:
        raise DataError(f"{path} has no columns, because its name does not end in .csv or .tsv.")
    else:
        lines = enumerate(map(str.strip, _text_of(path).splitlines()), 1)
        samples = [Sample(line, None, number) for number, line in lines if line]
    if not samples:
        raise DataError(f"{path} holds no text.")
    return samples
