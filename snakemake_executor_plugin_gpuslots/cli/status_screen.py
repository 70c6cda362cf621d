"""The status, laid out for a terminal."""

import time
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ..model.text import duration, roughly
from .terminal import plain_console, table_of

Json = dict[str, Any]

_COLOURS = {"idle": "green", "leased": "cyan", "busy": "yellow", "lost": "red"}


def show(state: Callable[[], Json], watch: bool) -> None:
    console = plain_console()
    if not watch:
        console.print(screen(state()))
        return
    with suppress(KeyboardInterrupt), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            footer = Text(f"\n{time.strftime('%H:%M:%S')}  Ctrl-C to leave", "dim")
            live.update(Group(screen(state()), footer), refresh=True)
            time.sleep(1)


def screen(state: Json) -> RenderableType:
    parts: list[RenderableType] = [_gpus(state["devices"]), *_holders(state["devices"])]
    if state["runs"]:
        runs = _table("Run", "User", "Done", "Running", "Left")
        for run in state["runs"]:
            done = f"{run['jobs_done']} of {run['jobs_total']}"
            runs.add_row(Text(run["name"]), run["user"], done, str(run["jobs_running"]), _left(run))
        parts += ["", runs]
    if state["waiting"]:
        waiting = _table("Waiting", "User", "For", "Why")
        for waiter in state["waiting"]:
            more = f" and {waiter['jobs'] - 1} more" if waiter["jobs"] > 1 else ""
            waiting.add_row(
                Text(waiter["label"] + more),
                waiter["user"],
                duration(waiter["seconds"]),
                Text(waiter["reason"]),
            )
        parts += ["", waiting]
    if state["pretend"]:
        parts += ["", Text("This machine has no GPU: these GPUs are pretend.", "dim")]
    return Group(*parts)


def _gpus(devices: list[Json]) -> Table:
    table = _table("GPU", "Name", "Memory", "Load", "State")
    for device in devices:
        load = "?" if device["utilisation"] is None else f"{device['utilisation']}%"
        memory = f"{_gib(device['memory_used_mb'])} / {_gib(device['memory_total_mb'])} GiB"
        state = Text(device["state"], _COLOURS[device["state"]])
        if device["state"] == "lost" or (device["state"] == "busy" and not device["unmanaged"]):
            state.append(f": {device['note']}", "default")
        if device["suspect"]:
            state.append(f", suspect: {device['suspect']}", "red")
        if kept := device["kept_for"]:
            until = time.strftime(
                "%a %H:%M", time.localtime(min(kept["expected_start"] or kept["until"], 2**35))
            )
            state.append(f", kept for {kept['label']} ({kept['user']}) until {until}", "default")
        table.add_row(_index(device), device["name"], memory, load, state)
    return table


def _holders(devices: list[Json]) -> list[RenderableType]:
    table = _table("GPU", "User", "Job", "PID", "Time", "Left", "Memory", "Share")
    for device in devices:
        for lease in device["leases"]:
            age = "?" if lease["seconds"] is None else duration(lease["seconds"])
            row = [
                lease["user"],
                Text(lease["label"]),
                str(lease["pid"] or "?"),
                age,
                _left(lease),
                _used(lease),
                _share(lease),
            ]
            table.add_row(_index(device), *row)
        for process in device["unmanaged"]:
            row = [
                process["user"],
                Text(process["name"] + (f", left by {process['left_by']}" if process["left_by"] else "")),
                str(process["pid"]),
                "",
                "",
                _used(process),
                "no lease",
            ]
            table.add_row(_index(device), *row, style="yellow")
    return ["", table] if table.rows else []


def _table(*headers: str) -> Table:
    wrapping = ("Name", "State", "Job", "Waiting", "Why")
    return table_of(headers, wrapping, figures=("Memory", "Load", "PID", "Time", "Left", "For"))


def _index(device: Json) -> str:
    return str(device["index"]) if device["mig"] is None else f"{device['index']}:{device['mig']}"


def _left(of: Json) -> str:
    return (
        "unknown"
        if of["seconds_left"] is None
        else roughly(of["seconds_left"]) + "+" * bool(of.get("untimed_rules"))
    )


def _share(lease: Json) -> str:
    if lease["share"] == 1:
        return "whole"
    booked = lease["memory_booked_mb"]
    return (
        lease["memory_declared"] or f"{_gib(booked)} GiB"
        if booked
        else str(Fraction(lease["share"]).limit_denominator(1000))
    )


def _used(holder: Json) -> str:
    return "-" if holder["memory_used_mb"] is None else f"{_gib(holder['memory_used_mb'])} GiB"


def _gib(mb: int | None) -> str:
    return "?" if mb is None else f"{mb * 1e6 / 2**30:.1f}"
