"""Read a list of shapes from a CSV file, as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from bwkernels.bench.shapes import Shape

_SEPARATORS = ",;\t| "
_SIZES = ("m", "n", "k")
_LABELS = ("layout", "group", "source")
_ALIASES = {"name": "source"}

_Rows = list[tuple[int, list[str]]]  # Each with its line number.


def builtin_suite() -> list[Shape]:
    """Shapes from the layers of public models, in groups."""
    return read_shapes(Path(__file__).with_name("suite.csv"))


def read_shapes(file: Path, layout: str = "nt") -> list[Shape]:
    """The shapes in `file`; `layout` serves for the rows that give none.

    The header names the columns m, n and k, and optionally layout, group and source (or name).
    Other columns, blank rows, `#` comments, totals and what stands above the header are ignored.
    A file of nothing but rows of three sizes needs no header.
    """
    try:
        text = unicodedata.normalize("NFKC", file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text: save it as 'CSV UTF-8'") from None
    try:
        header, rows = _find_table(text)
        shapes = [_shape(line, header, cells, layout) for line, cells in rows]
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{file}: {error}") from None
    if not shapes:
        raise ValueError(f"{file} has a header but no shapes")
    return shapes


def _find_table(text: str) -> tuple[list[str], _Rows]:
    """The column names and the rows below them, split by the separator that yields a header."""
    for separator in _SEPARATORS:
        rows = list(_rows(text, separator))
        for index, (line, cells) in enumerate(rows):
            header = _column_names(cells)
            if set(_SIZES) <= set(header):
                if twice := [name for name in _SIZES + _LABELS if header.count(name) > 1]:
                    raise ValueError(f"line {line} names the column {twice[0]} twice")
                body = rows[index + 1 :]
                return header, [row for row in body if _column_names(row[1]) != header]
    for separator in _SEPARATORS:
        rows = list(_rows(text, separator))
        if rows and len(rows[0][1]) == 3 and all(cell.isdecimal() for cell in rows[0][1]):
            return list(_SIZES), rows
    raise ValueError("no line names the columns m, n and k; start the table with `m,n,k`")


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    # A title such as "Sizes of m n k" must not pass for the header of a table with commas.
    if separator == " " and any(mark in text for mark in _SEPARATORS.strip(" ")):
        return
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and (set(_SIZES) <= set(_column_names(cells)) or not _is_remark(cells)):
            yield reader.line_num, cells


def _is_remark(cells: list[str]) -> bool:
    total = r"(grand |sub)?totals?:?|sum:?"
    # A spreadsheet's #REF! or #N/A is a missing size, not a comment.
    comment = cells[0].startswith("#") and not re.fullmatch(r"#[A-Z/0]+[!?]?", cells[0])
    return comment or any(re.fullmatch(total, cell.lower()) for cell in cells)


def _column_names(cells: list[str]) -> list[str]:
    names = [cell.lower().lstrip("# ") for cell in cells]
    return [name if _ALIASES.get(name) in names else _ALIASES.get(name, name) for name in names]


def _shape(line: int, header: list[str], cells: list[str], layout: str) -> Shape:
    values = dict(zip(header, cells, strict=False))
    try:
        if any(cells[len(header) :]):
            raise ValueError(f"{len(cells)} values stand under {len(header)} columns")
        m, n, k = (_size(name, values.get(name, "")) for name in _SIZES)
        layout = values.get("layout", "").lower() or layout
        return Shape(m, n, k, layout, values.get("group", ""), values.get("source", ""))
    except ValueError as error:
        raise ValueError(f"line {line}: {error}") from None


def _size(name: str, text: str) -> int:
    """A whole number, perhaps with zero decimals or with its digits in groups of three."""
    if re.fullmatch(r"\d{1,3}[.,]000", text):
        raise ValueError(f"{name} is {text!r}, which could mean two sizes: write digits only")
    whole = re.fullmatch(r"\+?(\d+|\d{1,3}([,.'’_\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?", text)
    if whole is None:
        raise ValueError(f"{name} must be a whole number such as 4096, got {text!r}")
    return int(re.sub(r"\D", "", whole[1]))
