"""`gpuslots report`: the last run in this directory."""

import json
import time
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from ..history import words
from ..history.file import History, PastRun
from ..history.summary import Summary, summarise
from ..model.errors import Refusal
from ..model.options import Options
from . import messages
from .terminal import plain_console, table_of


def main(arguments: Namespace, options: Options) -> int:
    history = History(Path.cwd(), messages)
    run = history.last_run(time.time())
    if run is None:
        raise Refusal(
            f"no run is recorded in {history.folder}. Run `snakemake --executor gpuslots -j 8` first, "
            "and ask for the report in the workflow's working directory."
        )
    summary = summarise(run.begin, run.jobs, run.until)
    if arguments.json:
        print(json.dumps(_as_json(run, summary), indent=2))
    elif arguments.html is not None:
        from ..history.page import page

        try:
            Path(arguments.html).write_text(page(run, summary), encoding="utf-8")
        except OSError as error:
            raise Refusal(
                f"cannot write '{arguments.html}': {error.strerror}. Give --html another file."
            ) from None
        messages.say(f"wrote {arguments.html}")
    else:
        _print(run, summary)
    return 0


def _as_json(run: PastRun, summary: Summary) -> dict[str, object]:
    return {
        "version": 1,
        "state": run.state,
        "started": run.begin.started,
        "seconds": summary.seconds,
        "cards": [gpu.label for gpu in run.begin.gpus],
        "card_hours_used": summary.gpu_seconds_used / 3600,
        "card_hours_idle": summary.gpu_seconds_idle / 3600,
        "wait_seconds": summary.waits,
        "rules": [asdict(rule) for rule in summary.rules],
    }


def _print(run: PastRun, summary: Summary) -> None:
    console, columns = plain_console(), words.COLUMNS
    table = table_of(columns, wrapping=columns[:1], figures=columns[1:])
    for row in words.rows(summary):
        table.add_row(*row)
    console.print(*words.overview(run, summary), "", sep="\n")
    console.print(table)
    if waits := words.waits(summary):
        console.print("\nWhy GPU jobs waited, summed over jobs", style="bold")
        for reason, seconds in waits:
            console.print(f"  {seconds:>8}  {reason}")
    if advice := words.advice(summary):
        console.print("\nTo declare next time", style="bold")
        console.print(advice, soft_wrap=True)
