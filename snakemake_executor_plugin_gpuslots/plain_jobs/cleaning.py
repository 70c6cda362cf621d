"""What `gpuslots clean` does, as the holder of the runner's lock."""

import os
import time
from contextlib import suppress

from ..model.errors import Refusal
from ..model.job import State
from ..model.steering import Answer, Order
from ..model.text import counted, plain
from . import waits
from .queue_history import QueueHistory
from .runner_lock import LOG
from .selection import as_ranges, select
from .store import Store
from .submission import Submitted


def clean(store: Store, history: QueueHistory, order: Order) -> Answer:
    # No job that needs one of these can be submitted during the transaction.
    with store.database.transaction():
        meant, _ = select(store, order.words, order.directory, order.failed)
        old = {job.id for job in meant if job.ended and job.ended <= time.time() - order.older_than}
        everything = store.all()
        numbers = _without_those_needed(old, everything)
        jobs = [job for job in everything if job.id in numbers]
        logs = _logs_to_remove(store, jobs, everything)
        if jobs and not order.is_dry_run:
            _remove_files(logs, history, [job for job in everything if job.id not in numbers])
            store.remove(numbers)
            waits.forget(store, (job.id for job in jobs if job.state is State.DONE))
    verb = "Would remove" if order.is_dry_run else "Removed"
    done = [f"{verb} {counted(len(jobs), 'job')} and {counted(len(logs), 'log')}: {as_ranges(numbers)}."]
    if not jobs:
        done = ["There is no ended job to remove."]
    if needed := old - numbers:
        done.append(f"Kept {counted(len(needed), 'job')} that others still need: {as_ranges(needed)}.")
    return Answer(done)


def _without_those_needed(numbers: set[int], everything: list[Submitted]) -> set[int]:
    """A job that is gone counts as done, so one that is not done stays while another may run after it.

    A script stays while its jobs wait or run, since `wait` and `cancel` find them through it.
    """
    numbers = set(numbers)
    done = {job.id for job in everything if job.state is State.DONE}
    awaited = {job.id for job in everything if not job.state.is_final}
    for job in reversed(everything):  # A job needs only earlier ones.
        if job.id not in numbers and job.id not in done:
            numbers -= set(job.submission.after) - done
        if job.id in awaited and job.submission.parent:
            numbers.discard(job.submission.parent)
            awaited.add(job.submission.parent)
    return numbers


def _logs_to_remove(store: Store, jobs: list[Submitted], everything: list[Submitted]) -> list[str]:
    named = {path for job in everything for path in (job.submission.log, job.submission.stdout)}
    return [path for job in jobs if (path := store.own_log(job.id)) not in named and os.path.exists(path)]


def _remove_files(logs: list[str], history: QueueHistory, kept: list[Submitted]) -> None:
    """These go before the rows, so that a clean which is cut short can be repeated."""
    try:
        for path in logs:
            os.unlink(path)
        with suppress(FileNotFoundError):
            os.truncate(history.folder / LOG, 0)
        history.keep_only_jobs(kept)
    except OSError as error:
        raise Refusal(
            f"cannot clean {plain(str(history.folder))}: {error.strerror}. Put that right, and try again."
        ) from None
