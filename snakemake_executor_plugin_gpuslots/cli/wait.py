"""`gpuslots wait`: return when submitted jobs have ended."""

import math
import os
import time
from argparse import Namespace
from collections.abc import Iterable

from ..model.errors import Refusal
from ..model.state import State
from ..model.text import counted, duration, plain, shortened
from ..plain_jobs.runner_lock import LOG
from ..plain_jobs.selection import as_ranges, by_ids, ids_in, no_such_job
from ..plain_jobs.store import Store
from ..plain_jobs.submission import Submitted
from ..plain_jobs.user_queue import UserQueue
from ..plain_jobs.waits import Caller, unreported
from ..processes import callers
from ..settings.table import Options
from . import TIMED_OUT, messages
from .failures import by_error

_POLL_SECONDS = 0.05
_MOST_STARTS = 5  # We give up after starting so many runners that have changed nothing.
_MAX_NAMED = 5


class _Awaited:
    """The jobs that a `wait` means, as they are in the store."""

    def __init__(self, store: Store, numbers: Iterable[int], with_follow_ups: bool) -> None:
        self.jobs: dict[int, Submitted] = {}
        self.unfinished: set[int] = set()
        self.cleaned: set[int] = set()  # Nobody has told this caller how they ended.
        self._store = store
        self._with_follow_ups = with_follow_ups
        self._revision = store.revision
        for number in numbers:
            if job := store.find(number):
                self._add(job)
            else:
                self.cleaned.add(number)

    def look(self) -> bool:
        """Tell whether anything has changed in the store."""
        changed = self._store.changed_since(self._revision)
        for job in changed:
            self._revision = max(self._revision, job.revision)
            if job.id in self.jobs or (self._with_follow_ups and job.submission.parent in self.jobs):
                self._note(job)
        while self.unfinished and not self._store.find(number := next(iter(self.unfinished))):
            self.unfinished.remove(number)
            self.cleaned.add(self.jobs.pop(number).id)
        return bool(changed)

    def that_count(self) -> list[Submitted]:
        """Leave out the jobs of a script's earlier attempt, since it has submitted them anew."""
        outdated: set[int] = set()
        for number, job in sorted(self.jobs.items()):
            parent = self.jobs.get(job.submission.parent or 0)
            if not self._with_follow_ups or not parent or parent.submission.request:
                continue
            if parent.id in outdated or (job.submission.parent_attempt or math.inf) < parent.attempts:
                outdated.add(number)
        return [job for number, job in sorted(self.jobs.items()) if number not in outdated]

    def _add(self, job: Submitted) -> None:
        family = [job]
        for member in family:
            if member.id not in self.jobs:
                self._note(member)
                family += self._store.submitted_by(member.id) if self._with_follow_ups else []

    def _note(self, job: Submitted) -> None:
        self.jobs[job.id] = job
        self.unfinished.discard(job.id)
        if not job.state.is_final:
            self.unfinished.add(job.id)


def main(arguments: Namespace, options: Options) -> int:
    if "GPUSLOTS_LEASE" in os.environ:
        raise Refusal(
            "`gpuslots wait` would hold this job's GPUs while the jobs that it waits for may need them. "
            "Submit the script that waits with --gpus 0."
        )
    seconds = options.timeout if arguments.timeout else None  # The machine's is for a job's wait for GPUs.
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    while any(map(callers.is_still_submitting, callers.possible_callers())):
        if time.monotonic() >= deadline:
            return TIMED_OUT
        time.sleep(_POLL_SECONDS)
    queue = UserQueue(options)
    numbers = _named(queue, arguments.ids) if arguments.ids else []
    caller = Caller(queue.store) if queue.exists else None
    if caller and not numbers:
        numbers = _usual(queue, caller, arguments.all)
    if not caller or not numbers:
        messages.say("there is nothing to wait for: no job from this directory is left to report.")
        return 0
    queue.store.require_writable()
    awaited = _Awaited(queue.store, numbers, with_follow_ups=not arguments.ids)
    _await(queue, awaited, deadline)
    if awaited.unfinished:
        left = awaited.unfinished
        messages.error(
            f"after {duration(seconds or 0)}, {counted(len(left), 'job')} had not ended: {as_ranges(left)}."
        )
        return TIMED_OUT
    code = _report(awaited.that_count(), awaited.cleaned, queue.store)
    caller.note_answer(
        dict.fromkeys(awaited.cleaned) | {job.id: job.revision for job in awaited.jobs.values()}
    )
    return code


def _named(queue: UserQueue, words: list[str]) -> list[int]:
    ranges = ids_in(words)
    if not ranges:
        raise Refusal(
            f"'{plain(' '.join(words))}' are not all ids. Give them as `submit` printed them, or like 3-9."
        )
    if not queue.exists:
        raise no_such_job(ranges[0])
    numbers = [job.id for job in by_ids(queue.store, ranges)]
    ourselves, _ = queue.enclosing_job()
    if ourselves in numbers:
        raise Refusal(f"job {ourselves} would wait for itself. Leave that id out.")
    return numbers


def _usual(queue: UserQueue, caller: Caller, means_all: bool) -> list[int]:
    """Return the jobs that a `wait` without ids means."""
    numbers = caller.new_jobs()
    if means_all or not (numbers or (caller.has_submitted and not caller.is_at_a_prompt)):
        numbers += _unreported_here(queue)
    if not numbers and (numbers := caller.last_answer()):
        messages.say("there is nothing new to wait for, so here is the last answer again.")
    return numbers


def _unreported_here(queue: UserQueue) -> list[int]:
    ourselves, _ = queue.enclosing_job()
    here = os.getcwd()

    def is_meant(job: Submitted) -> bool:
        asked = job.submission
        # Two scripts that were submitted side by side would wait for each other.
        may_be_waiting_too = not asked.request and asked.parent != ourselves
        is_later = job.id == ourselves or (ourselves in asked.after)
        return asked.is_below(here) and not (ourselves and (may_be_waiting_too or is_later))

    return [job.id for job in unreported(queue.store) if is_meant(job)]


def _await(queue: UserQueue, awaited: _Awaited, deadline: float) -> None:
    futile_starts = 0
    while awaited.unfinished:
        futile_starts += 1 if queue.ensure_runner() else 0
        if futile_starts > _MOST_STARTS:
            raise Refusal(f"the queue's runner keeps ending. See {plain(queue.folder)}/{LOG}.")
        if time.monotonic() >= deadline:
            return
        time.sleep(_POLL_SECONDS)
        if awaited.look():
            futile_starts = 0


def _report(jobs: list[Submitted], cleaned: set[int], store: Store) -> int:
    others = [job for job in jobs if job.state is not State.DONE]
    remarkable = [*others, *(job for job in jobs if job.state is State.DONE and job.reason)]
    for job in remarkable[:_MAX_NAMED]:
        log = f" Its log is {plain(store.log(job.id, job.submission))}" if job.attempts else ""
        command = shortened(job.submission.shown, 200)
        messages.error(f"job {job.id}, `{command}`, {_how_it_ended(job).rstrip('.')}.{log}")
    if others[_MAX_NAMED:]:
        messages.error(f"nor are these done: {as_ranges(job.id for job in others[_MAX_NAMED:])}.")
    if cleaned:
        messages.error(f"`gpuslots clean` has removed these before we saw them done: {as_ranges(cleaned)}.")
    for line in by_error(jobs):
        messages.error(line)
    messages.say(f"{len(jobs) - len(others)} of {counted(len(jobs) + len(cleaned), 'job')} done.")
    return 1 if others or cleaned else 0


def _how_it_ended(job: Submitted) -> str:
    if job.reason and job.reason.startswith("failed"):
        return job.reason
    verb = "failed" if job.state is State.FAILED else f"was {job.state}"
    return f"{verb}: {job.reason}" if job.reason else verb
