"""`gpuslots queue`: what a live run has running, and what it will start next."""

import json
import time
from argparse import Namespace

from rich.table import Table
from rich.text import Text

from ..model.errors import Refusal
from ..model.job import State
from ..model.steering import MAX_LISTED, Answer, Listed, Order
from ..model.stored import fields_of
from ..model.text import counted, duration, plain, roughly, shortened
from ..plain_jobs.submission import Submitted
from ..report.words import progress
from ..settings.table import Options
from .steer import Runs, described, own
from .submitted import OwnQueue, in_state
from .terminal import plain_console, table_of

_SHOWN = 20  # waiting jobs
_MAX_COMMAND = 200  # characters


def main(arguments: Namespace, options: Options) -> int:
    runs = Runs(options)
    run_id, heading, answer = _ask(runs, arguments.run, options)
    if arguments.json:
        fields = fields_of(answer)
        keys = ("running", "waiting", "more_running", "more_waiting")
        print(json.dumps({"version": 1, "run": run_id} | {key: fields[key] for key in keys}, indent=2))
        return 0
    plain_console().print(heading)
    _print(answer)
    if run_id and arguments.run is None and own(runs.commands()):
        plain_console().print(f"\n{_OF_COMMANDS}")
        _print(runs.listing_of_commands())
    return 0


_OF_COMMANDS = "Your `gpuslots run` commands, which `gpuslots cancel PID` ends:"


def _ask(runs: Runs, wanted: str | None, options: Options) -> tuple[str | None, str, Answer]:
    """The run's id, a heading, and its jobs."""
    queue = runs.queue
    if not runs.mean_the_queue(wanted):
        run = runs.choose(wanted)
    elif runs.runner:
        run = runs.runner
    elif wanted or queue.jobs(unfinished_only=True):
        return queue.store.run, "In your queue:", _from_store(queue)
    elif own(runs.commands()):
        return None, _OF_COMMANDS, runs.listing_of_commands()
    else:
        raise Refusal(
            "you have no live run, and no submitted job runs or waits. `gpuslots status` shows what runs "
            "here, and `gpuslots jobs` how your submitted jobs ended."
        )
    answer = runs.ask(run, Order("queue"))
    run = Runs(options).by_id(run.id) or run
    limit = "" if run.limit is None else f" It may hold {counted(run.limit, 'GPU')}."
    return run.id, f"In {described(run)}: {progress(run)}{limit}", answer


def _from_store(queue: OwnQueue) -> Answer:
    """Where no runner can be asked."""
    jobs = queue.jobs(unfinished_only=True)
    reasons = queue.reasons(jobs)

    def listed(job: Submitted) -> Listed:
        asked = job.submission
        is_running = job.state is State.RUNNING
        seconds = round(max(0, time.time() - (job.started or 0)), 1) if is_running else None
        gpus = job.gpus if is_running else []
        return Listed(
            job.title, asked.name, asked.options, gpus, seconds, None, reasons.get(job.id), asked.as_typed
        )

    running = in_state(jobs, State.RUNNING)
    waiting = sorted(in_state(jobs, State.WAITING), key=lambda job: -job.priority)
    return Answer(
        running=list(map(listed, running[:MAX_LISTED])),
        waiting=list(map(listed, waiting[:MAX_LISTED])),
        more_running=len(running[MAX_LISTED:]),
        more_waiting=len(waiting[MAX_LISTED:]),
    )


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
    if job.command:
        name.append(f"\n  {shortened(job.command, _MAX_COMMAND)}", "dim")
    return name


def _estimate(job: Listed) -> str:
    return "unknown" if job.seconds_left is None else roughly(job.seconds_left)
