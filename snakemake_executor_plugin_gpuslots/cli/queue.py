"""`gpuslots queue`: what the user has running, and what will start next."""

import json
import os
import time
from argparse import Namespace

from rich.table import Table
from rich.text import Text

from ..model.errors import Refusal
from ..model.lease import Lease
from ..model.run import Kind, Run
from ..model.steering import MAX_LISTED, Answer, Listed, Order
from ..model.stored import fields_of
from ..model.text import counted, duration, plain, roughly, shortened
from ..report.words import progress
from ..settings.table import Options
from .runs import Runs, described, why_silent
from .terminal import plain_console, table_of

_SHOWN = 20  # We list this many of the waiting jobs.
_MAX_COMMAND = 200  # We show this many characters of a command.


def main(arguments: Namespace, options: Options) -> int:
    runs = Runs(options)
    sections = _sections(runs, arguments.run, options)
    if not sections:
        raise Refusal(
            "you have no live run, and no submitted job runs or waits. `gpuslots status` shows what runs "
            "here, and `gpuslots jobs` how your submitted jobs ended."
        )
    if arguments.json:
        fields = fields_of(_joined([answer for _, answer in sections]))
        keys = ("running", "waiting", "more_running", "more_waiting")
        run_id = next((run.id for run, _ in sections if run), None)
        print(json.dumps({"version": 1, "run": run_id} | {key: fields[key] for key in keys}, indent=2))
        return 0
    for number, (run, answer) in enumerate(sections):
        plain_console().print(("\n" if number else "") + _heading(run))
        _print(answer)
    return 0


def _sections(runs: Runs, wanted: str | None, options: Options) -> list[tuple[Run | None, Answer]]:
    """Return a section for each run, and one with no run for the jobs that are known by their PIDs."""
    targets = _usual(runs) if wanted is None else [runs.named(wanted)]
    sections: list[tuple[Run | None, Answer]] = []
    singles = []
    answered = {runs.queue.id, *(run.id for run in runs.live)}
    answers = list(runs.ask(targets, Order("queue")))
    fresh = {run.id: run for run in Runs(options).live}  # A run brings its figures up to date as it answers.
    for run, answer in answers:
        if not isinstance(answer, Answer):
            if len(targets) == 1 and run.kind is not Kind.COMMAND:
                raise Refusal(why_silent(run, answer))
            answered.discard(run.id)
        elif run.kind is Kind.COMMAND:
            for job in [*answer.running, *answer.waiting]:
                job.label += f" (PID {run.pid})"
            singles.append(answer)
        else:
            sections.append((fresh.get(run.id, run), answer))
    own = (lease for lease in runs.leases if lease.uid == os.geteuid() and wanted is None)
    if orphans := [_of_lease(lease) for lease in own if lease.left_pid or lease.run not in answered]:
        singles.append(Answer(running=orphans))
    return [*sections, (None, _joined(singles))] if singles else sections


def _usual(runs: Runs) -> list[Run]:
    """Return the runs of this directory, or else all of the user's, and then their queue and commands."""
    own = runs.own(Kind.WORKFLOW)
    has_queue = runs.submitted.exists and runs.submitted.store.unfinished()
    here = runs.here() if own or not has_queue else []
    commands = sorted(runs.own(Kind.COMMAND), key=lambda run: run.pid)
    return [*(here or own), *([runs.queue] if has_queue else []), *commands]


def _of_lease(lease: Lease) -> Listed:
    name = f"what {lease.label} left running" if lease.left_pid else lease.label
    gpus = [part.uuid if part.index is None else str(part.index) for part in lease.parts]
    seconds = round(max(0, time.monotonic() - lease.since), 1)
    return Listed(f"{name} (PID {lease.shown_pid})", lease.label, {}, gpus, seconds, None, None)


def _joined(answers: list[Answer]) -> Answer:
    running = [job for answer in answers for job in answer.running]
    waiting = [job for answer in answers for job in answer.waiting]
    return Answer(
        running=running[:MAX_LISTED],
        waiting=waiting[:MAX_LISTED],
        more_running=len(running[MAX_LISTED:]) + sum(answer.more_running for answer in answers),
        more_waiting=len(waiting[MAX_LISTED:]) + sum(answer.more_waiting for answer in answers),
    )


def _heading(run: Run | None) -> str:
    if not run:
        return "Your `gpuslots run` commands and other single jobs, which `gpuslots cancel PID` ends:"
    limit = "" if run.limit is None else f" It may hold {counted(run.limit, 'GPU')}."
    return f"In {described(run)}: {progress(run)}{limit}" if run.pid else "In your queue:"


def _print(answer: Answer) -> None:
    running = table_of(("Running", "GPUs", "Time", "Left"), wrapping=["Running"], figures=["Time", "Left"])
    for job in answer.running:
        running.add_row(
            _name(job), plain(",".join(job.gpus)) or "-", duration(job.seconds or 0), _estimate(job)
        )
    _print_table(running, answer.more_running)
    waiting = table_of(("Waiting", "Takes", "Why"), wrapping=["Waiting", "Why"], figures=["Takes"])
    last_reason = None
    for job in answer.waiting[:_SHOWN]:
        waiting.add_row(
            _name(job), _estimate(job), "the same" if job.reason == last_reason else plain(job.reason or "")
        )
        last_reason = job.reason
    _print_table(waiting, answer.more_waiting + len(answer.waiting[_SHOWN:]))


def _print_table(table: Table, left_out: int) -> None:
    if table.rows:
        plain_console().print("", table)
    if left_out:
        plain_console().print(f"and {left_out} more")


def _name(job: Listed) -> Text:
    name = Text(plain(job.label))
    if job.gpus and job.reason:
        name.append(f"\n  {plain(job.reason)}")
    if job.command:
        name.append(f"\n  {shortened(job.command, _MAX_COMMAND)}", "dim")
    return name


def _estimate(job: Listed) -> str:
    return "unknown" if job.seconds_left is None else roughly(job.seconds_left)
