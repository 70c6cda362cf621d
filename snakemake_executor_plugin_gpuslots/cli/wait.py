"""`gpuslots wait`: return when submitted jobs have ended."""

import os
import time
from argparse import Namespace
from pathlib import Path

from ..model.errors import Refusal
from ..model.job import State
from ..model.text import counted, plain, shortened
from ..plain_jobs.presence import LOG
from ..plain_jobs.submission import Submitted
from ..processes.nesting import SUBMITTED_JOB
from ..settings.table import Options
from . import messages
from .submitted import OwnQueue

_POLL_SECONDS = 0.05
_MOST_STARTS = 5  # of a runner that then changes nothing
_MAX_NAMED = 20


def main(arguments: Namespace, options: Options) -> int:
    if "GPUSLOTS_LEASE" in os.environ:
        raise Refusal(
            "`gpuslots wait` would hold this job's GPUs while the jobs that it waits for may need them. "
            "Submit the script that waits with --gpus 0."
        )
    queue = OwnQueue(options)
    ourselves = os.environ.get(SUBMITTED_JOB)
    if ourselves in arguments.ids:
        raise Refusal(f"job {ourselves} would wait for itself. Leave that id out.")
    jobs = queue.by_ids(arguments.ids) if arguments.ids else _unreported_here(queue, ourselves)
    if not jobs:
        messages.say("there is nothing to wait for: no job from this directory is left to report.")
        return 0
    jobs = _await(queue, [job.id for job in jobs])
    code = _report(jobs, queue)
    queue.store.mark_as_reported(jobs)
    return code


def _unreported_here(queue: OwnQueue, ourselves: str | None) -> list[Submitted]:
    here = Path.cwd()

    def is_meant(job: Submitted) -> bool:
        asked = job.submission
        # Two scripts that were submitted side by side would wait for each other.
        may_be_waiting_too = ourselves and not asked.request and str(asked.parent) != ourselves
        return Path(asked.directory).is_relative_to(here) and not may_be_waiting_too

    return list(filter(is_meant, queue.store.unreported())) if queue.exists else []


def _await(queue: OwnQueue, numbers: list[int]) -> list[Submitted]:
    store = queue.store
    revision = store.revision
    jobs = {job.id: job for job in filter(None, map(store.find, numbers))}
    left = {number for number, job in jobs.items() if not job.state.is_final}
    futile_starts = 0
    while left:
        futile_starts += 1 if queue.ensure_runner() else 0
        if futile_starts > _MOST_STARTS:
            raise Refusal(f"the queue's runner keeps ending. See {plain(str(queue.folder / LOG))}.")
        time.sleep(_POLL_SECONDS)
        for job in store.changed_since(revision):
            futile_starts = 0
            revision = max(revision, job.revision)
            if job.id in jobs:
                jobs[job.id] = job
                left = left - {job.id} if job.state.is_final else left | {job.id}
    return list(jobs.values())


def _report(jobs: list[Submitted], queue: OwnQueue) -> int:
    others = [job for job in jobs if job.state is not State.DONE]
    for job in others[:_MAX_NAMED]:
        how = (job.reason or "failed") if job.state is State.FAILED else f"was {job.state}"
        log = f" Its log is {plain(queue.store.log(job.id, job.submission))}" if job.attempts else ""
        messages.error(f"job {job.id}, `{shortened(job.submission.as_typed, 200)}`, {how.rstrip('.')}.{log}")
    if others[_MAX_NAMED:]:
        messages.error(f"nor are these done: {' '.join(str(job.id) for job in others[_MAX_NAMED:])}")
    messages.say(f"{len(jobs) - len(others)} of {counted(len(jobs), 'job')} done.")
    return 1 if others else 0
