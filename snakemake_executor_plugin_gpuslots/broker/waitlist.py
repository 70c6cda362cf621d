"""What we say of our waiting jobs, to the user and to other runs, and when we give up on them."""

import math
import os
import time
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field

from ..ledger.ledger import Snapshot
from ..model.lease import MAX_LABEL, Waiting
from ..model.messages import Messages
from ..model.text import duration
from ..model.waiting import Wait, WaitCause
from ..planning.queue import Lane, Queue, Task
from ..planning.reasons import NO_CORES
from ..settings.table import Options

MAX_LISTED = 20  # A ticket lists at most so many kinds of job.
MAX_REASON = 500
_QUIET_SECONDS = 60  # We wait this long before we give a reason of the same kind again.


@dataclass
class _Said:
    """What we have told the user of one rule's wait."""

    gist: Hashable = None
    times: dict[Hashable, float] = field(default_factory=dict)  # We last told of each kind of wait then.

    def note_if_new(self, wait: Wait, now: float) -> bool:
        self.times = {kind: when for kind, when in self.times.items() if now - when < _QUIET_SECONDS}
        if wait.gist == self.gist or wait.kind in self.times:
            return False
        self.gist = wait.gist
        self.times[wait.kind] = now
        return True


class Waitlist:
    """It belongs to the thread that works on the queue."""

    def __init__(self, queue: Queue, options: Options, messages: Messages) -> None:
        self._queue = queue
        self._options = options
        self._say = messages.say
        self.held_back: dict[Task, Wait] = {}
        self._said: dict[str, _Said] = {}  # The keys are rules.
        self._short_of_cores: set[str] = set()  # We have said so of these rules.

    def behind_earlier_starts(self, snapshot: Snapshot, run: str) -> Collection[Task]:
        """Return the tasks whose files an earlier start, orphaned by a kill, may still be writing."""
        found = {}
        for lease in snapshot.everything:
            is_ours = lease.run == run and lease.pid == os.getpid()
            if not (is_ours or lease.left_pid) and (task := self._queue.by_output.get(lease.output_key)):
                text = f"an earlier start of it still runs as PID {lease.shown_pid}"
                found[task] = Wait(WaitCause.EARLIER_START, f"{text}, and writes the same files")
                if self.held_back.get(task) != found[task]:
                    self._say(f"{task.label} waits: {found[task].text}.")
        self.held_back = found
        return found

    def note(self, waits: Mapping[Lane, Wait], now: float) -> tuple[Waiting, ...]:
        """Say what is new, and return the lines for our ticket."""
        lanes = self._queue.lanes.values()
        for lane in lanes:
            lane.note(waits.get(lane) or self.held_back.get(lane.first), now)
        waiting = {lane: waits[lane] for lane in lanes if lane in waits}
        self._say_what_is_new(waiting, now)
        listed = [_for_others(task, wait, 1) for task, wait in self.held_back.items()]
        listed += [_for_others(lane.first, wait, len(lane.tasks)) for lane, wait in waiting.items()]
        return tuple(listed[:MAX_LISTED])

    def reason(self, task: Task) -> str:
        wait = self.held_back.get(task) or task.lane.wait or (None if task.requests else NO_CORES)
        return wait.text if wait else "it is next"

    def timed_out(self) -> dict[Task, str]:
        """Return the tasks to give up on, each with its message."""
        now = time.monotonic()
        late = self._past_timeout(now)
        for lane in self._queue.lanes.values():
            wait = lane.wait
            if wait and wait.give_up_after and now - lane.changed >= wait.give_up_after:
                why = f"{wait.text}. See what `gpuslots doctor` says, then try again."
                late |= dict.fromkeys(lane.tasks, why)
        return {task: f"{task.label}: {why}" for task, why in late.items()}

    def _past_timeout(self, now: float) -> dict[Task, str]:
        waits = {task: wait for task, wait in self.held_back.items() if task in task.lane.tasks}
        for lane in self._queue.lanes.values():
            if lane.wait and lane.blocked_since and now - lane.blocked_since >= self._timeout(lane.first):
                waits |= dict.fromkeys(lane.tasks, lane.wait)
        fix = f"Try later, or raise {self._options.origin('timeout')}."
        return {
            task: f"timed out after waiting {duration(self._timeout(task))}: {wait.text}. {fix}"
            for task, wait in waits.items()
            if now - task.since >= self._timeout(task)
        }

    def _timeout(self, task: Task) -> float:
        given = (task.jobs[0].spec.timeout, self._options.timeout)
        return next((seconds for seconds in given if seconds is not None), math.inf)

    def _say_what_is_new(self, waits: Mapping[Lane, Wait], now: float) -> None:
        rules_seen = set()
        for lane, wait in waits.items():
            if wait.cause is WaitCause.CORES:
                is_new = lane.rule not in self._short_of_cores  # Cores come and go with every job.
                self._short_of_cores.add(lane.rule)
            else:
                said = self._said.setdefault(lane.rule, _Said())
                is_new = lane.rule not in rules_seen and said.note_if_new(wait, now)
                rules_seen.add(lane.rule)
            if is_new:
                self._say(_sentence(lane, wait))
        still_waiting = {lane.rule for lane in self._queue.lanes.values()}
        self._said = {rule: said for rule, said in self._said.items() if rule in still_waiting}


def _for_others(task: Task, wait: Wait, jobs: int) -> Waiting:
    reason = wait.text_for_others or wait.text
    return Waiting(task.public_label[:MAX_LABEL], reason[:MAX_REASON], jobs, task.since, wait.cause)


def _sentence(lane: Lane, wait: Wait) -> str:
    more = len(lane.tasks) - 1
    verb = f"and {more} more wait" if more else "waits"
    return f"{lane.first.label} {verb}: {wait.text}."
