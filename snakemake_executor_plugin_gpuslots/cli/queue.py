"""`gpuslots queue`: what a live run has running, and what it will start next."""

import json
from argparse import Namespace

from ..model.steering import Listed, Order
from ..model.stored import fields_of
from ..model.text import counted, duration, plain, roughly
from ..report.words import progress
from ..settings.table import Options
from .steer import Runs, described
from .terminal import plain_console, table_of

_SHOWN = 20  # waiting jobs


def main(arguments: Namespace, options: Options) -> int:
    runs = Runs(options)
    run = runs.choose(arguments.run)
    answer = runs.ask(run, Order("queue"))
    if arguments.json:
        fields = fields_of(answer)
        keys = ("running", "waiting", "more_running", "more_waiting")
        print(json.dumps({"version": 1, "run": run.id} | {key: fields[key] for key in keys}, indent=2))
        return 0
    console = plain_console()
    run = next((now for now in Runs(options).workflows if now.id == run.id), run)
    limit = "" if run.limit is None else f" It may hold {counted(run.limit, 'GPU')}."
    console.print(f"In {described(run)}: {progress(run)}{limit}")
    running = table_of(("Running", "GPUs", "Time", "Left"), wrapping=["Running"], figures=["Time", "Left"])
    for job in answer.running:
        running.add_row(
            plain(job.label), plain(",".join(job.gpus)) or "-", duration(job.seconds or 0), _estimate(job)
        )
    waiting = table_of(("Waiting", "Takes", "Why"), wrapping=["Waiting", "Why"], figures=["Takes"])
    for job, before in zip(answer.waiting[:_SHOWN], [None, *answer.waiting], strict=False):
        reason = "the same" if before and before.reason == job.reason else plain(job.reason or "")
        waiting.add_row(plain(job.label), _estimate(job), reason)
    for table, more in (
        (running, answer.more_running),
        (waiting, answer.more_waiting + len(answer.waiting[_SHOWN:])),
    ):
        if table.rows:
            console.print("", table, *[f"and {more} more"] * bool(more))
    return 0


def _estimate(job: Listed) -> str:
    return "unknown" if job.seconds_left is None else roughly(job.seconds_left)
