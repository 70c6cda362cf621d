"""Turns version 1 of the store, which gpuslots 0.3 wrote, into version 2."""

import time
from contextlib import ExitStack

from ..model.failure import Failure
from ..model.job import Outcome, State
from ..model.messages import SILENT
from ..processes.causes import note_ending
from ..processes.end_file import EndFile
from ..report.words import what_happened
from . import runner_lock
from .rows import NO_END, run_hook
from .store import ADDED_IN_VERSION_2, VERSION, Store
from .submission import Submitted


def migrate(store: Store) -> None:
    """While 0.3's runner or one of its jobs is alive, we migrate only a copy, from which to list the jobs."""
    database = store.database
    with ExitStack() as transaction:
        # Under this lock neither 0.3 nor another command of ours can change the store.
        transaction.enter_context(database.transaction())
        if database.value("PRAGMA user_version") == VERSION:
            return
        running = database.execute("SELECT id, attempts, wish FROM jobs WHERE state = 'running'")
        end_files = {number: EndFile(store.end_file(number, attempts)) for number, attempts, _ in running}
        alive = {
            number: end_file.supervisor() for number, end_file in end_files.items() if end_file.is_alive()
        }
        if alive or runner_lock.read_notes(store.folder):
            transaction.close()
            database.work_on_a_copy()
            store.why_read_only = _how_to_finish(store, list(filter(None, alive.values())))
        for statement in ADDED_IN_VERSION_2:
            database.execute(statement)
        database.execute("INSERT INTO waits SELECT id, '', 0, 0, revision FROM jobs WHERE reported")
        for job in store.all():
            if (job.submission.parent or job.id) < job.id:
                database.execute("UPDATE jobs SET parent = ? WHERE id = ?", job.submission.parent, job.id)
        wishes = {number: wish for number, _, wish in running if number not in alive}
        ended = [job for job in store.select("state = 'running'") if job.id in wishes]
        store.change({job.id: _true_end(job, end_files[job.id], wishes[job.id]) for job in ended})
    if not store.why_read_only:
        for job in ended:
            end_files[job.id].remove()
            if (now := store.find(job.id)) and now.state is State.FAILED:
                run_hook(now, now.exit_code, store, SILENT)


def _true_end(job: Submitted, end_file: EndFile, wish: str | None) -> dict[str, object]:
    """In version 1, a command left its `wish` to cancel or requeue a running job in that job's row."""
    end: dict[str, object] = {"state": State.INTERRUPTED, "ended": time.time()}
    end["reason"] = "its start or its end was not recorded, as after a reboot"
    if ending := end_file.ending():
        outcome = Outcome("", {}, 0, time_limit=job.submission.time_limit)
        note_ending(outcome, ending, ())
        end = {
            "ended": ending.time,
            "seconds": max(0, ending.time - (job.started or 0)),
            "exit_code": outcome.exit_code,
        }
        end |= _verdict(job, outcome)
    if wish == "requeue":
        return {"state": State.WAITING}
    if wish and end["state"] is not State.DONE:
        return end | {"state": State.CANCELLED, "reason": None, "ended": time.time()}
    return end


def _verdict(job: Submitted, outcome: Outcome) -> dict[str, object]:
    if outcome.succeeded:
        return {"state": State.DONE}
    if outcome.cause is Failure.INTERRUPTED:
        return {"state": State.INTERRUPTED, "reason": "it was stopped, and its runner has gone"}
    if job.retries_spent < job.submission.retries:
        return {"state": State.WAITING, "retries_spent": job.retries_spent + 1, **NO_END}
    return {"state": State.FAILED, "reason": what_happened(outcome)}


def _how_to_finish(store: Store, supervisors: list[int]) -> str:
    stops = [f"`kill {pid}` for its runner" for pid in runner_lock.holders(store.folder)]
    if supervisors:
        stops.append(f"`kill -RTMIN {' '.join(map(str, supervisors))}` for its running jobs")
    return (
        "gpuslots 0.3 is still at work in your queue, so we change nothing there. Let its jobs finish: "
        f"`gpuslots jobs` lists them. "
        f"Or stop it with {' and '.join(stops) or '`kill`'}; no waiting job is lost."
    )
