"""`gpuslots wait`: return when submitted jobs have ended."""

import os
import time
from argparse import Namespace

from ..model.errors import Refusal
from ..model.job import State
from ..model.steering import ids_in
from ..model.text import counted, plain, shortened
from ..plain_jobs.runner_lock import LOG
from ..plain_jobs.selection import by_ids, is_below, no_such_job
from ..plain_jobs.submission import Submitted
from ..processes.nesting import submitted_job
from ..settings.table import Options
from . import messages
from .failures import as_ranges, by_error
from .runs import Runs

_POLL_SECONDS = 0.05
_MOST_STARTS = 5  # of a runner that then changes nothing
_MAX_NAMED = 5


def main(arguments: Namespace, options: Options) -> int:
    if "GPUSLOTS_LEASE" in os.environ:
        raise Refusal(
            "`gpuslots wait` would hold this job's GPUs while the jobs that it waits for may need them. "
            "Submit the script that waits with --gpus 0."
        )
    runs = Runs(options)
    jobs = _named(runs, arguments.ids) if arguments.ids else _unreported_here(runs)
    if not jobs:
        messages.say("there is nothing to wait for: no job from this directory is left to report.")
        return 0
    runs.store.require_writable()
    jobs = _await(runs, [job.id for job in jobs])
    code = _report(jobs, runs)
    runs.store.mark_as_reported(jobs)
    return code


def _named(runs: Runs, words: list[str]) -> list[Submitted]:
    ranges = ids_in(words)
    if not ranges:
        raise Refusal(
            f"'{plain(' '.join(words))}' are not all ids. Give them as `submit` printed them, or like 3-9."
        )
    if not runs.has_queue:
        raise no_such_job(ranges[0])
    jobs = by_ids(runs.store, ranges)
    if submitted_job() in {job.id for job in jobs}:
        raise Refusal(f"job {submitted_job()} would wait for itself. Leave that id out.")
    return jobs


def _unreported_here(runs: Runs) -> list[Submitted]:
    ourselves = submitted_job()

    def is_meant(job: Submitted) -> bool:
        asked = job.submission
        # Two scripts that were submitted side by side would wait for each other.
        may_be_waiting_too = ourselves and not asked.request and asked.parent != ourselves
        return is_below(job, os.getcwd()) and not may_be_waiting_too

    return list(filter(is_meant, runs.store.unreported())) if runs.has_queue else []


def _await(runs: Runs, numbers: list[int]) -> list[Submitted]:
    store = runs.store
    revision = store.revision
    jobs = {job.id: job for job in filter(None, map(store.find, numbers))}
    left = {number for number, job in jobs.items() if not job.state.is_final}
    futile_starts = 0
    while left:
        futile_starts += 1 if runs.ensure_runner() else 0
        if futile_starts > _MOST_STARTS:
            raise Refusal(f"the queue's runner keeps ending. See {plain(str(runs.folder / LOG))}.")
        time.sleep(_POLL_SECONDS)
        for job in store.changed_since(revision):
            futile_starts = 0
            revision = max(revision, job.revision)
            if job.id in jobs:
                jobs[job.id] = job
                left = left - {job.id} if job.state.is_final else left | {job.id}
    return list(jobs.values())


def _report(jobs: list[Submitted], runs: Runs) -> int:
    others = [job for job in jobs if job.state is not State.DONE]
    remarkable = [*others, *(job for job in jobs if job.state is State.DONE and job.reason)]
    for job in remarkable[:_MAX_NAMED]:
        how = (
            job.reason
            if job.state is State.FAILED
            else ": ".join(filter(None, [f"was {job.state}", job.reason]))
        )
        log = f" Its log is {plain(runs.store.log(job.id, job.submission))}" if job.attempts else ""
        command = shortened(job.submission.as_typed, 200)
        messages.error(f"job {job.id}, `{command}`, {(how or 'failed').rstrip('.')}.{log}")
    if others[_MAX_NAMED:]:
        messages.error(f"nor are these done: {as_ranges(others[_MAX_NAMED:])}.")
    for line in by_error(jobs):
        messages.error(line)
    messages.say(f"{len(jobs) - len(others)} of {counted(len(jobs), 'job')} done.")
    return 1 if others else 0
