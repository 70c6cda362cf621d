"""experiments_csv.smk: one job for each row of a table."""

import hashlib
import json
import re
from collections.abc import Mapping

from ..model.errors import Refusal
from ..model.text import plain
from . import table
from .config import Config, messages, refusing_plainly, require_passable
from .recipe import Recipe

_Job = tuple[list[str], dict[str, str]]

_FEW_COLUMNS = 4  # with more, labels leave out those that are the same in every row
_WORDS = {"true": True, "false": False}
_SWITCHES = _WORDS | {
    "1": True,
    "yes": True,
    "y": True,
    "on": True,
    "0": False,
    "no": False,
    "n": False,
    "off": False,
}


@refusing_plainly
def experiments(values: Mapping[str, object]) -> Recipe:
    config = Config(values, "experiments", "extra", "flags", "columns")
    recipe = Recipe(config)
    recipe.extra = config.words("extra")
    path, text = config.file("experiments", "experiments.csv")
    for name, (arguments, settings) in parse(
        path, text, config.names("columns"), config.names("flags")
    ).items():
        recipe.add(name, arguments)
        recipe.settings[name] = settings
    return recipe


def parse(path: str, text: str, columns: list[str], flags: list[str]) -> dict[str, _Job]:
    """Each row's arguments and settings, under a name that depends on that row alone."""
    columns, rows = table.read(path, text, columns)
    for line, cell in table.odd_rows(rows):
        messages.warn(
            f"{path}, line {line} runs as an experiment, but '{plain(cell[:40])}' looks like a unit "
            "or a total. If it is one, remove the row."
        )
    named = {flag.lstrip("-").lower() for flag in flags}
    if unknown := named - {column.lstrip("-").lower() for column in columns}:
        raise Refusal(
            f"flags= names '{plain(min(unknown))}', which {path} lacks. It has {', '.join(columns)}."
        )
    is_flag = [
        column.lstrip("-").lower() in named or all(row.cells[i].lower() in ("", *_WORDS) for row in rows)
        for i, column in enumerate(columns)
    ]
    telling = [
        i
        for i in range(len(columns))
        if len(columns) <= _FEW_COLUMNS or len({row.cells[i] for row in rows}) > 1
    ]
    jobs: dict[str, _Job] = {}
    lines: dict[str, int] = {}
    for line, cells in rows:
        where = f"{path}, line {line}"
        arguments = []
        for column, cell, flag in zip(columns, cells, is_flag, strict=True):
            option = column if column.startswith("-") else f"--{column}"
            if cell and flag and cell.lower() not in _SWITCHES:
                raise Refusal(
                    f"{where}: {column} is a flag, and '{plain(cell)}' is neither on nor off. Write 1 or 0."
                )
            if cell:
                arguments += [option] * _SWITCHES[cell.lower()] if flag else [option, cell]
        require_passable(arguments, where)
        name = _name(columns, cells)
        if name in jobs:
            raise Refusal(f"{where} repeats line {lines[name]}. Remove it, or add a column such as a seed.")
        settings = {columns[i].lstrip("-"): _short(cells[i]) for i in telling if cells[i]}
        jobs[name] = (arguments, settings)
        lines[name] = line
    return jobs


def _short(cell: str) -> str:
    return cell if len(cell) <= 40 else f"{cell[:24]}...{hashlib.sha256(cell.encode()).hexdigest()[:10]}"


def _name(columns: list[str], cells: list[str]) -> str:
    """From the cells, not the arguments: a new row can turn a column of flags into one of values."""
    filled = sorted(
        (column.lstrip("-"), cell.lower() if cell.lower() in _WORDS else cell)
        for column, cell in zip(columns, cells, strict=True)
        if cell
    )
    readable = ",".join(f"{column}={cell}" for column, cell in filled)
    digest = hashlib.sha256(json.dumps(filled).encode()).hexdigest()[:10]
    return f"{re.sub(r'[^A-Za-z0-9.,=_-]+', '_', readable)[:60]}-{digest}"
