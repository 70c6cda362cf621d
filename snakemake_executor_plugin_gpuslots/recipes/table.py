"""Reads a table as people and spreadsheets save one."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ..model.errors import Refusal
from ..model.text import counted, plain
from .config import MAX_JOBS, Config, require_few

_SEPARATORS = ",;\t|"
_PREVIEW_ROWS = 30
_MAX_ODD = 10
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
_OPTION = re.compile(r"-{0,2}[^\W\d][\w.:/+@-]*")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read(path: str, text: str, columns: list[str], config: Config) -> tuple[list[str], list[Row]]:
    """Return the column names and the rows. `columns` gives the names for a file with no header."""
    separator = _separator(text, len(columns))
    try:
        rows = _body(list(islice(_rows(text, separator), MAX_JOBS + _PREVIEW_ROWS)), len(columns))
    except _Broken as broken:
        raise Refusal(
            f"{path}, line {broken.line}: {broken.error}. Check the quotes from there on."
        ) from None
    where = config.spell("columns")
    if rows and (not columns or _lower(_trimmed(rows[0].cells)) == _lower(columns)):
        where = f"{path}, line {rows[0].line}"
        columns = _trimmed(rows.pop(0).cells)
    else:
        _refuse_possible_title(path, rows, len(columns))
    without_header = (
        f"name its columns with {config.asking('columns', 'a,b')}, or for a plain list add "
        f"{config.asking('fill')} and write {{}} in the command"
    )
    _check_names(columns, where, without_header)
    if not rows:
        raise Refusal(f"{path} has no rows of experiments. If it has no header either, {without_header}.")
    require_few(len(rows), path)
    for row in rows:
        _check_row(row, len(columns), separator, f"{path}, line {row.line}")
        del row.cells[len(columns) :]
    return columns, rows


def _separator(text: str, width: int) -> str:
    best = max(_SEPARATORS, key=lambda candidate: _fitness(text, candidate, width))
    splits, _ = _fitness(text, best, width)
    return best if splits and width != 1 else ","


def _refuse_possible_title(path: str, rows: list[Row], width: int) -> None:
    of_one_cell = [row for row in rows if sum(map(bool, row.cells)) == 1]
    if width > 1 and len(rows) > 1 and of_one_cell == rows[:1]:
        raise Refusal(
            f"{path}, line {rows[0].line}: its one filled cell may be a title. If so, remove the line. "
            "If it is an experiment, put a header above it."
        )


def _check_row(row: Row, width: int, separator: str, where: str) -> None:
    if len(row.cells) < width or any(row.cells[width:]):
        raise Refusal(
            f"{where}: {counted(len(row.cells), 'cell')} for {counted(width, 'column')}. Give every row one "
            f"cell for each, and put quotes around a cell that holds {separator!r}."
        )
    if separator == ";" and (cell := next(filter(_DECIMAL_COMMA.fullmatch, row.cells), None)):
        raise Refusal(
            f"{where}: '{cell}' may be a number with a decimal comma. If so, write it with a point. "
            "If it is meant as it stands, save the file with commas between cells."
        )


def odd_rows(rows: list[Row]) -> list[tuple[int, str]]:
    """Return the lines that look like units or a total, each with the cell that gives it away."""
    firsts = ((row.line, next(filter(None, row.cells), "")) for row in rows)
    odd = {line: cell for line, cell in firsts if _TOTAL.fullmatch(cell)}
    for column in range(len(rows[0].cells)):
        filled = [(line, cells[column]) for line, cells in rows if cells[column] and line not in odd]
        texts = [(line, cell) for line, cell in filled if not _NUMBER.fullmatch(cell)]
        at_both_ends = len(filled) > 3 and texts == [filled[0], filled[-1]]
        if len(texts) == 1 < len(filled) or at_both_ends:
            odd |= texts
    return sorted(odd.items())[:_MAX_ODD]


class _Broken(Exception):
    def __init__(self, line: int, error: csv.Error) -> None:
        self.line = line
        self.error = error


def _rows(text: str, separator: str) -> Iterator[Row]:
    """Yield the rows that are not empty, without the spaces around cells that have no quotes."""
    escaped = re.escape(separator)
    quoted_or_padding = rf'((?:^|(?<=[{escaped}\r\n])) *"[^"]*(?:""[^"]*)*")|(?<! ) +(?=[{escaped}\r\n]|$)'
    text = re.sub(quoted_or_padding, lambda match: match[1] or "", text)
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise _Broken(line, error) from None


def _fitness(text: str, separator: str, width: int) -> tuple[bool, int]:
    """Tell whether a separator splits the first row, and how well it explains the file's start."""
    rows: list[Row] = []
    with suppress(_Broken):
        rows.extend(islice(_rows(text[:200_000], separator), _PREVIEW_ROWS))
    has_row_numbers = _without_row_numbers(rows) is not rows
    rows = _body(rows, width)
    if not rows or (len(rows[0].cells) < 2 and not has_row_numbers):
        return False, 0
    first = rows[0].cells
    fits = (
        len(_trimmed(first)) <= width <= len(first) if width else all(map(_OPTION.fullmatch, _trimmed(first)))
    )
    return True, 100 * fits + sum(len(row.cells) == len(first) for row in rows)


def _body(rows: list[Row], width: int) -> list[Row]:
    """Return the header, if there is one, and the rows below it."""
    return _without_titles(rows if width else _without_row_numbers(rows), width)


def _without_row_numbers(rows: list[Row]) -> list[Row]:
    """Drop a first column that has no name, in which pandas and R save the numbers of the rows."""
    last_text = next((row for row in reversed(rows) if not row.cells[0].isdecimal()), None)
    if not last_text or last_text is rows[-1] or last_text.cells[0] not in ("", "Unnamed: 0"):
        return rows
    return [Row(row.line, row.cells[1:] or [""]) for row in rows[rows.index(last_text) :]]


def _without_titles(rows: list[Row], width: int) -> list[Row]:
    """Drop the titles. A title is a comment, or a row with one filled cell above a wider table."""

    def may_be_title(row: Row) -> bool:
        return row.cells[0].startswith("#") or sum(map(bool, row.cells)) == 1

    if width:
        # With no header, a row that has every cell is data, however many are empty.
        start = next((i for i, row in enumerate(rows) if len(row.cells) > 1 or width == 1), 0)
        return rows[start:]
    start = next((i for i, row in enumerate(rows) if not may_be_title(row)), 0)
    below = rows[start:]
    # Under a single column's name, a cell such as `a;b` is data, not a header.
    is_table = len(below) > 1 and len(below[0].cells) == len(below[1].cells)
    return (
        below
        if is_table
        else [row for i, row in enumerate(rows) if i >= start or not row.cells[0].startswith("#")]
    )


def _trimmed(cells: list[str]) -> list[str]:
    """Drop the empty cells with which spreadsheets pad a row."""
    return cells[: max((number for number, cell in enumerate(cells, 1) if cell), default=0)]


def _lower(names: list[str]) -> list[str]:
    return [name.lower() for name in names]


def _check_names(columns: list[str], where: str, without_header: str) -> None:
    seen = set()
    for name in columns:
        if not _OPTION.fullmatch(name):
            raise Refusal(
                f"{where}: '{plain(name[:60])}' cannot name an option. Name each column by one word, like "
                f"batch_size, or remove a title. If the file has no header, {without_header}."
            )
        if name.lstrip("-") in seen:
            raise Refusal(f"{where}: the column '{name}' is there twice. Rename one.")
        seen.add(name.lstrip("-"))
