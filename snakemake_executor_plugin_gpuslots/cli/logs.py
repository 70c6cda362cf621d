"""`gpuslots logs`: print a job's output."""

import os
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from ..history.file import FOLDER, History, PastRun
from ..model.errors import Refusal
from ..model.job import Outcome, State
from ..model.run import Kind
from ..model.steering import Order, Selection, ids_in
from ..model.terms import Terms
from ..model.text import plain, some_of
from ..plain_jobs.selection import no_such_job, select
from ..plain_jobs.submission import Submitted
from ..processes.orphan import runs_with_their_ends
from ..settings.table import Options
from . import messages
from .jobs import reasons_of
from .runs import QUEUE, Runs

_POLL_SECONDS = 0.1


def main(arguments: Namespace, options: Options) -> int:
    runs = Runs(options)
    words = arguments.job
    ids = ids_in(words)
    if not ids and arguments.run != QUEUE:
        directory = _directory_of_run(runs, arguments.run)
        if found := _in_history(directory, Selection.of(words), arguments.run):
            return _of_run(*found, directory, arguments.follow)
    if ids and not runs.has_queue:
        raise no_such_job(ids[0])
    runs.fold_in_ends()
    order = Order("logs", words, directory=None if arguments.run else os.getcwd())
    jobs, elsewhere = select(runs.store, order, ended_too=True) if runs.has_queue else ([], [])
    if not jobs:
        others = f" Elsewhere there is {some_of([job.title for job in elsewhere])}." if elsewhere else ""
        raise Refusal(
            f"no job that has started here matches '{plain(' '.join(words))}'. Write RULE NAME=VALUE in the "
            f"directory of a workflow or batch, or give a submitted job's id. "
            f"A `gpuslots run` has no log.{others}"
        )
    if jobs[1:]:
        raise Refusal(
            f"{len(jobs)} submitted jobs match. Give one id of {some_of([str(job.id) for job in jobs])}."
        )
    return _of_submitted(jobs[0], runs, arguments.follow)


def _of_submitted(job: Submitted, runs: Runs, follows: bool) -> int:
    path = Path(runs.store.log(job.id, job.submission))

    def has_ended() -> bool:
        if not runs.is_served:
            Runs(runs.options).fold_in_ends()
        now = runs.store.find(job.id)
        return not now or now.state.is_final

    if job.state is State.WAITING:
        messages.say(f"job {job.id} waits: {reasons_of([job], runs)[job.id]}.")
    elif not job.attempts:
        messages.say(f"job {job.id} never started: {job.reason or f'it was {job.state}'}")
    elif job.state.is_final and not path.exists():
        raise Refusal(f"the log of job {job.id}, {plain(str(path))}, has gone.")
    _print(path, has_ended if follows else lambda: True)
    return 0


def _directory_of_run(runs: Runs, wanted: str | None) -> Path:
    """This one, unless the run that is meant works in another."""
    own = runs.own(Kind.WORKFLOW)
    if wanted is not None or (len(own) == 1 and not os.path.exists(FOLDER)):
        with suppress(Refusal, psutil.Error):
            return Path(psutil.Process((own[0] if wanted is None else runs.named(wanted)).pid).cwd())
    return Path.cwd()


def _in_history(directory: Path, selection: Selection, run_id: str | None) -> tuple[PastRun, Outcome] | None:
    """In the last run that has started such a job."""
    runs = runs_with_their_ends(directory, messages)
    if run_id:
        runs = [run for run in runs if run.id.startswith(run_id) or str(run.begin.pid) == run_id]
    for run in reversed(runs):
        jobs = list({job.label: job for job in selection.among(run.jobs)}.values())
        if jobs[1:]:
            raise Refusal(f"{len(jobs)} jobs match. Name one of {some_of([job.label for job in jobs])}.")
        if jobs:
            return run, jobs[0]
    return None


def _of_run(run: PastRun, job: Outcome, directory: Path, follows: bool) -> int:
    if not job.log:
        fix = (
            "Give its rule a `log:`, or run with --gpuslots-log-dir DIR. "
            if run.begin.terms is Terms.RULE
            else ""
        )
        raise Refusal(
            f"{job.label} has no log file: its output goes where the run's own does. {fix}"
            "`gpuslots report --failed` has a failed job's last lines."
        )
    path = directory / job.log
    if job.seconds is not None and not path.exists():
        raise Refusal(f"the log of {job.label}, {plain(job.log)}, has gone or was never written.")
    _print(path, _watching_for_end(run, job) if follows else lambda: True)
    return 0


def _watching_for_end(run: PastRun, job: Outcome) -> Callable[[], bool]:
    assert run.folder
    history = History(run.folder, messages)
    size_when_read = -1

    def has_ended() -> bool:
        nonlocal size_when_read
        if history.size() == size_when_read and psutil.pid_exists(run.begin.pid):
            return False
        size_when_read = history.size()
        now = next((own for own in history.runs(time.time()) if own.id == run.id), None)
        if not now or now.state != "running":
            return True
        last = next(own for own in reversed(now.jobs) if own.label == job.label)
        return last.seconds is not None

    return has_ended


def _print(path: Path, has_ended: Callable[[], bool]) -> None:
    position = 0
    while True:
        is_last = has_ended()
        with suppress(FileNotFoundError), open(path, "rb") as file:
            file.seek(position)
            shutil.copyfileobj(file, sys.stdout.buffer)
            position = file.tell()
        sys.stdout.buffer.flush()
        if is_last:
            return
        time.sleep(_POLL_SECONDS)
