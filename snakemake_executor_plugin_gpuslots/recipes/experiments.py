"""Reads a table or a plain list, for a batch or for experiments_csv.smk. Each row is a job."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping

from ..model.arguments import abbreviated, harmless, telling
from ..model.digests import digest
from ..model.errors import Refusal
from ..model.text import plain
from . import table
from .config import Config, messages, refusing_plainly, require_few, require_passable
from .filling import LIST_COLUMN, Template
from .recipe import Recipe, RecipeJob
from .table import Row

_WORDS = {"true": True, "false": False}
_SWITCHES = (
    _WORDS | dict.fromkeys(["1", "yes", "y", "on"], True) | dict.fromkeys(["0", "no", "n", "off"], False)
)


def read_table(values: Mapping[str, object]) -> Recipe:
    config = Config(values, "experiments", "extra", "flags", "columns", "fill")
    recipe = Recipe(config)
    recipe.extra = config.words("extra")
    path, text = config.file("experiments", "experiments.csv")
    template = Template(recipe.program, config)
    columns, rows = _plain_list(path, text) if template.takes_a_list else _table(path, text, config)
    filled = template.columns_among(columns, path)
    flags = _flags(path, columns, rows, filled, config)
    cells = [dict(zip(columns, row.cells, strict=True)) for row in rows]
    tell_apart = telling(cells)
    lines: dict[str, int] = {}
    for row, own in zip(rows, cells, strict=True):
        where = f"{path}, line {row.line}"
        options = {column: cell for column, cell in own.items() if cell and column not in filled}
        words = [*template.filled(own, where), *_arguments(options, flags, where), *recipe.extra]
        require_passable(words, where)
        name = _name(own)
        if name in lines:
            raise Refusal(f"{where} repeats line {lines[name]}. Remove it, or add a column such as a seed.")
        lines[name] = row.line
        settings = {column.lstrip("-"): abbreviated(own[column]) for column in tell_apart if own[column]}
        command = shlex.join(words)
        recipe.settings[name] = settings
        public = harmless(settings)
        log_name = name if recipe.has_private_logs else _readable(public.items()) + name[name.rindex("-") :]
        recipe.jobs[name] = RecipeJob(command, command, command, "", public, log_name)
    return recipe


experiments = refusing_plainly(read_table)


def _plain_list(path: str, text: str) -> tuple[list[str], list[Row]]:
    lines = enumerate(re.split(r"\r\n|\r|\n", text), 1)
    rows = [Row(number, [line.strip()]) for number, line in lines if line.strip()]
    if not rows:
        raise Refusal(f"{path} is empty. Write what stands for {{}} on each line.")
    require_few(len(rows), path)
    return [LIST_COLUMN], rows


def _table(path: str, text: str, config: Config) -> tuple[list[str], list[Row]]:
    named = config.names("columns")
    columns, rows = table.read(path, text, named, config)
    if len(columns) == 1 and not named and _is_like(columns[0], rows[0].cells[0]):
        raise Refusal(
            f"{path} looks like a plain list, and its first line '{plain(columns[0])}' would become an "
            f"option's name. Add {config.asking('fill')}, and write {{}} in the command where each line "
            f"goes. If it is a header, say so with {config.asking('columns', columns[0])}."
        )
    for line, cell in table.odd_rows(rows):
        messages.warn(
            f"{path}, line {line} runs as an experiment, but '{plain(cell[:40])}' looks like a unit "
            "or a total. If it is one, remove the row."
        )
    return columns, rows


def _is_like(header: str, cell: str) -> bool:
    """Tell whether the header is just another value, like the cell below it."""
    suffix = os.path.splitext(header)[1]
    are_paths = ("/" in header and "/" in cell) or (os.path.exists(header) and os.path.exists(cell))
    differ_in_numbers = re.sub("[0-9]+", "0", header) == re.sub("[0-9]+", "0", cell)
    return bool(suffix and cell.endswith(suffix)) or are_paths or differ_in_numbers


def _flags(path: str, columns: list[str], rows: list[Row], filled: set[str], config: Config) -> set[str]:
    """Return the columns that stand for an option with no value."""
    by_key = {column.lstrip("-").lower(): column for column in columns}
    named = {flag.lstrip("-").lower() for flag in config.names("flags")}
    if unknown := named - by_key.keys():
        raise Refusal(
            f"{config.spell('flags')} names '{plain(min(unknown))}', which {path} lacks. "
            f"It has {', '.join(columns)}."
        )
    flags = {column for column in columns if column.lstrip("-").lower() in named}
    for number, column in enumerate(columns):
        cells = {row.cells[number].lower() for row in rows}
        if column in flags | filled or not cells <= {"", *_WORDS}:
            continue
        flags.add(column)
        if "false" in cells:
            messages.say(
                f"the column {column} of {path} is a flag: true passes {_option(column)}, and false passes "
                f"nothing. To pass the word itself, add {config.asking('fill')} and write {{{column}}} in "
                f"the command."
            )
    return flags


def _arguments(options: Mapping[str, str], flags: set[str], where: str) -> list[str]:
    arguments = []
    for column, cell in options.items():
        if column not in flags:
            arguments += [_option(column), cell]
        elif cell.lower() not in _SWITCHES:
            raise Refusal(
                f"{where}: {column} is a flag, and '{plain(cell)}' is neither on nor off. Write 1 or 0."
            )
        elif _SWITCHES[cell.lower()]:
            arguments.append(_option(column))
    return arguments


def _option(column: str) -> str:
    return column if column.startswith("-") else f"--{column}"


def _name(cells: Mapping[str, str]) -> str:
    """Name a job by its cells. Its arguments would not do, as a new row can turn flags into values."""
    filled = sorted(
        (column.lstrip("-"), cell.lower() if cell.lower() in _WORDS else cell)
        for column, cell in cells.items()
        if cell
    )
    return f"{_readable(filled)}-{digest(json.dumps(filled))}"


def _readable(cells: Iterable[tuple[str, str]]) -> str:
    text = ",".join(f"{column}={cell}" for column, cell in cells)
    return re.sub(r"[^A-Za-z0-9.,=_-]+", "_", text)[:60] or "row"
