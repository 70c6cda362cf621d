"""`gpuslots logs`: print a job's output."""

import mmap
import os
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from ..history.file import FOLDER, History, PastRun
from ..model.errors import Refusal
from ..model.job import Outcome, State
from ..model.run import Kind
from ..model.steering import Selection
from ..model.terms import Terms
from ..model.text import plain, some_of
from ..plain_jobs.selection import ids_in, no_such_job, select
from ..plain_jobs.submission import Submitted
from ..plain_jobs.user_queue import UserQueue
from ..processes.orphan import runs_with_their_ends
from ..settings.table import Options
from . import messages
from .asking import count_of
from .jobs import reasons_of
from .runs import QUEUE, Runs

_POLL_SECONDS = 0.1


class _Wanted(NamedTuple):
    """How much of a log is to be printed."""

    last_lines: int | None
    follows: bool


def main(arguments: Namespace, options: Options) -> int:
    runs = Runs(options)
    words = arguments.job
    if not words and not arguments.failed:
        raise Refusal("no job is named. Give an id from `gpuslots jobs`, or words such as `train seed=3`.")
    lines = None if arguments.lines is None else count_of("-n", arguments.lines, 0, least=0, most=999_999)
    wanted = _Wanted(lines, arguments.follow)
    if not ids_in(words) and not arguments.failed and arguments.run != QUEUE:
        directory = _directory_of_run(runs, arguments.run)
        if found := _in_history(directory, Selection.of(words), arguments.run):
            return _of_run(*found, directory, wanted)
    jobs = _submitted_jobs(runs.submitted, arguments)
    for job in jobs:
        if jobs[1:]:
            print(f"==> {job.title} <==", flush=True)
        _of_submitted(job, runs.submitted, wanted)
    return 0


def _submitted_jobs(queue: UserQueue, arguments: Namespace) -> list[Submitted]:
    words = arguments.job
    ids = ids_in(words)
    if ids and not queue.exists:
        raise no_such_job(ids[0])
    queue.fold_in_ends()
    directory = None if arguments.run else os.getcwd()
    jobs, elsewhere = select(queue.store, words, directory, arguments.failed) if queue.exists else ([], [])
    others = f" Elsewhere there is {some_of([job.title for job in elsewhere])}." if elsewhere else ""
    if not jobs and arguments.failed:
        raise Refusal(f"no such submitted job has failed here.{others}")
    if not jobs:
        raise Refusal(
            f"no job that has started here matches '{plain(' '.join(words))}'. Write RULE NAME=VALUE in the "
            f"directory of a workflow or batch, or give a submitted job's id. "
            f"A `gpuslots run` has no log.{others}"
        )
    if jobs[1:] and not (ids or arguments.failed):
        raise Refusal(
            f"{len(jobs)} submitted jobs match. Give one id of {some_of([str(job.id) for job in jobs])}."
        )
    return jobs


def _of_submitted(job: Submitted, queue: UserQueue, wanted: _Wanted) -> None:
    path = Path(queue.store.log(job.id, job.submission))

    def has_ended() -> bool:
        queue.fold_in_ends()
        now = queue.store.find(job.id)
        return not now or now.state.is_final

    if job.state is State.WAITING:
        messages.say(f"job {job.id} waits: {reasons_of([job], queue)[job.id]}.")
    elif not job.attempts:
        messages.say(f"job {job.id} never started: {job.reason or f'it was {job.state}'}")
    elif job.state.is_final and not path.exists():
        raise Refusal(f"the log of job {job.id}, {plain(str(path))}, has gone.")
    _print(path, wanted, has_ended)


def _directory_of_run(runs: Runs, wanted: str | None) -> Path:
    """Return this directory, unless the run that is meant works in another."""
    own = runs.own(Kind.WORKFLOW)
    if wanted is not None or (len(own) == 1 and not os.path.exists(FOLDER)):
        with suppress(Refusal, psutil.Error):
            return Path(psutil.Process((own[0] if wanted is None else runs.named(wanted)).pid).cwd())
    return Path.cwd()


def _in_history(directory: Path, selection: Selection, run_id: str | None) -> tuple[PastRun, Outcome] | None:
    """Find the job in the last run that has started such a job."""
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


def _of_run(run: PastRun, job: Outcome, directory: Path, wanted: _Wanted) -> int:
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
    _print(path, wanted, _watching_for_end(run, job))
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


def _print(path: Path, wanted: _Wanted, has_ended: Callable[[], bool]) -> None:
    position = None if wanted.last_lines is not None else 0
    while True:
        is_last = not wanted.follows or has_ended()
        with suppress(FileNotFoundError), open(path, "rb") as file:
            file.seek(_start_of_last(wanted.last_lines or 0, file) if position is None else position)
            shutil.copyfileobj(file, sys.stdout.buffer)
            position = file.tell()
        sys.stdout.buffer.flush()
        if is_last:
            return
        position = position or 0
        time.sleep(_POLL_SECONDS)


def _start_of_last(lines: int, file: IO[bytes]) -> int:
    """Return where a file's last lines begin. We search from its end, since a log may be huge."""
    size = os.fstat(file.fileno()).st_size
    if not size or not lines:
        return size
    with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as text:
        end = size - 1
        for _ in range(lines):
            if (end := text.rfind(b"\n", 0, end)) < 0:
                break
        return end + 1
