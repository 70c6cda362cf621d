"""The status, laid out for a terminal."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from typing import Any

from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ..model.lease import LEAST_RAM_MIB
from ..model.run import SHORT_ID
from ..model.text import counted, duration, megabytes, roughly, some_of
from ..report.words import moment
from .terminal import plain_console, table_of

Json = dict[str, Any]
Row = tuple[str, ...]

_COLUMNS = ("GPU", "Job", "PID", "Time", "Left", "Memory", "Share")
_FIGURES = ("PID", "Time", "Left", "Memory")
_GAPS = 2 * (len(_COLUMNS) - 1)
_IDLE_SECONDS = 10  # Most programs need a few seconds before they touch their GPU.
_MAX_WAITING = 15


def show(state: Callable[[], Json], watch: bool) -> None:
    console = plain_console()
    if not watch:
        console.print(screen(state(), console.width))
        return
    with suppress(KeyboardInterrupt), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            footer = Text(f"\n{time.strftime('%H:%M:%S')}  Ctrl-C to leave", "dim")
            live.update(Group(screen(state(), console.width), footer), refresh=True)
            time.sleep(1)


def screen(state: Json, width: int) -> RenderableType:
    parts: list[RenderableType] = [_gpus(state["devices"]), "", *_ram(state), *_holders(state, width)]
    if state["waiting"]:
        parts += ["", _waiting(state)]
    if state["waiting"][_MAX_WAITING:]:
        parts.append(f"and {sum(waiter['jobs'] for waiter in state['waiting'][_MAX_WAITING:])} more")
    if state["pretend"]:
        parts += ["", Text("This machine has no GPU: these GPUs are pretend.", "dim")]
    return Group(*parts)


def _gpus(devices: list[Json]) -> Table:
    table = table_of(("GPU", "Name", "Memory", "Load", "State"), ("Name", "State"), ("Memory", "Load"))
    for device in devices:
        load = "?" if device["utilisation"] is None else f"{device['utilisation']}%"
        memory = f"{_gib(device['memory_used_mb'])} / {_gib(device['memory_total_mb'])} GiB"
        name = device["name"].removeprefix("NVIDIA ").removeprefix("GeForce ")
        table.add_row(_index(device), name, memory, load, Text("; ").join(_state(device)))
    return table


def _state(device: Json) -> Iterator[Text]:
    if device["leases"]:
        yield Text(f"runs {counted(len(device['leases']), 'job')}", "cyan")
    if device["out_of_service"]:
        yield Text(f"out of service: {device['out_of_service']}", "red")
    elif device["state"] == "lost":
        yield Text(f"lost: {device['note']}", "red")
    elif device["state"] == "busy":
        yield Text("outside process" if device["unmanaged"] else device["note"], "yellow")
    elif device["state"] == "idle" and not device["kept_for"]:
        yield Text("free", "green")
    if device["suspect"]:
        yield Text(f"suspect: {device['suspect']}", "red")
    if kept := device["kept_for"]:
        until = moment(kept["expected_start"] or kept["until"], "%a %H:%M")
        yield Text(f"kept for {kept['label']} ({kept['user']}) until {until}")


def _ram(state: Json) -> Iterator[Text]:
    ram = state["ram"]
    of_total = "" if ram["total_mb"] is None else f" of {_gib(ram['total_mb'])}"
    yield Text(
        f"RAM: {_gib(ram['booked_mb'])}{of_total} GiB booked, {_gib(ram['available_mb'])} GiB not in use"
    )
    on_gpus = {lease["id"]: lease for device in state["devices"] for lease in device["leases"]}
    by_user: dict[str, list[Json]] = {}
    for lease in sorted([*on_gpus.values(), *ram["leases"]], key=_counted_mb, reverse=True):
        if _counted_mb(lease):
            by_user.setdefault(lease["user"], []).append(lease)
    for user, leases in by_user.items():
        labels = some_of([lease["label"] for lease in leases], 2)
        used = _gib(sum(lease["ram_used_mb"] or 0 for lease in leases))
        yield Text(f"  {user} has {_gib(sum(map(_counted_mb, leases)))} GiB and uses {used}: {labels}")


def _counted_mb(lease: Json) -> int:
    mb: int = max(lease["ram_booked_mb"], lease["ram_used_mb"] or 0)
    return mb if lease["ram_booked_mb"] or mb >= megabytes(LEAST_RAM_MIB) else 0


def _holders(state: Json, width: int) -> Iterator[RenderableType]:
    """Each run gets a heading, which leaves the jobs' labels most of the width."""
    rows = _rows_by_heading(state)
    if not rows:
        return
    widths = _widths([_COLUMNS, *chain(*rows.values())], width)
    yield ""
    yield _aligned([_COLUMNS], widths)
    yield "─" * min(width, sum(widths) + _GAPS)
    for heading, own in rows.items():
        yield Text(heading, "bold")
        if own:
            yield _aligned(own, widths)


def _rows_by_heading(state: Json) -> dict[str, list[Row]]:
    headings = {(run["id"], run["user"]): _heading(run) for run in state["runs"]}
    rows: dict[str, list[Row]] = {text: [] for text in headings.values()}
    for device in state["devices"]:
        for lease in device["leases"]:
            heading = headings.get((lease["run"], lease["user"]), lease["user"])
            rows.setdefault(heading, []).append(_row_of_lease(lease, device))
        for process in device["unmanaged"]:
            name = process["name"] + (f", left by {process['left_by']}" if process["left_by"] else "")
            row = _index(device), name, str(process["pid"]), "", "", _used(process), "-"
            rows.setdefault(f"{process['user']}, with no lease", []).append(row)
    return rows


def _row_of_lease(lease: Json, device: Json) -> Row:
    label = lease["label"]
    if lease["stopping"] or lease["preemptible"]:
        label += "\n(stopping)" if lease["stopping"] else "\n(preemptible)"
    if (lease["idle_seconds"] or 0) >= _IDLE_SECONDS:
        label += f"\n(idle for {roughly(lease['idle_seconds'])})"
    if lease["may_hang"]:
        label += "\n(may hang)"
    age = "?" if lease["seconds"] is None else duration(lease["seconds"])
    left = "?" if lease["seconds_left"] is None else roughly(lease["seconds_left"])
    return _index(device), label, str(lease["pid"] or "?"), age, left, _used(lease), _share(lease)


def _widths(rows: list[Row], width: int) -> list[int]:
    """The labels get what the other columns leave."""
    columns = zip(*rows, strict=True)
    gpu, label, *rest = (max(map(cell_len, "\n".join(column).split("\n"))) for column in columns)
    return [gpu, min(label, max(10, width - gpu - sum(rest) - _GAPS)), *rest]


def _aligned(rows: list[Row], widths: list[int]) -> Table:
    table = Table.grid(padding=(0, 2, 0, 0))
    for name, width in zip(_COLUMNS, widths, strict=True):
        table.add_column(width=width, overflow="fold", justify="right" if name in _FIGURES else "left")
    for row in rows:
        table.add_row(*row)
    return table


def _heading(run: Json) -> str:
    left = "time left unknown"
    if run["seconds_left"] is not None:
        left = f"{'over' if run['untimed_rules'] else 'about'} {roughly(run['seconds_left'])} left"
    limit = {None: "", 0: ", paused"}.get(run["limit"], f", limit {run['limit']}")
    done = f"{run['jobs_done']} of {run['jobs_total']} done"
    return f"{run['user']}, run {run['id'][:SHORT_ID]} ({run['name']}): {done}, {left}{limit}"


def _waiting(state: Json) -> Table:
    table = table_of(("Waiting", "User", "For", "Why"), ("Waiting", "Why"), ("For",))
    workflows = {run["id"] for run in state["runs"]}
    for waiter in state["waiting"][:_MAX_WAITING]:
        more = f" and {waiter['jobs'] - 1} more" if waiter["jobs"] > 1 else ""
        user = waiter["user"] + (f"\n{waiter['run'][:SHORT_ID]}" if waiter["run"] in workflows else "")
        table.add_row(waiter["label"] + more, user, duration(waiter["seconds"]), waiter["reason"])
    return table


def _index(device: Json) -> str:
    return str(device["index"]) if device["mig"] is None else f"{device['index']}:{device['mig']}"


def _share(lease: Json) -> str:
    if lease["share"] == 1:
        return "whole"
    if booked := lease["memory_booked_mb"]:
        return str(lease["memory_declared"] or f"{_gib(booked)} GiB")[:12]
    return str(Fraction(lease["share"]).limit_denominator(1000))


def _used(holder: Json) -> str:
    return "-" if holder["memory_used_mb"] is None else f"{_gib(holder['memory_used_mb'])} GiB"


def _gib(mb: int | None) -> str:
    return "?" if mb is None else f"{mb * 1e6 / 2**30:.1f}"
