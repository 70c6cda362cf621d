"""The look that `status` and `report` share."""

from collections.abc import Collection, Iterable

from rich import box
from rich.console import Console
from rich.table import Column, Table


def plain_console() -> Console:
    """Return a console that reads no markup, since labels and rule names are users' text."""
    return Console(markup=False, emoji=False, highlight=False)


def table_of(headers: Iterable[str], wrapping: Collection[str], figures: Collection[str]) -> Table:
    columns = (
        Column(
            name,
            overflow="fold",
            no_wrap=name not in wrapping,
            justify="right" if name in figures else "left",
        )
        for name in headers
    )
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
