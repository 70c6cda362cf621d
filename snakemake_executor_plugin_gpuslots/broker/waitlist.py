"""What we say of our waiting jobs, to the user and to other runs, and when we give up on them."""

import math
import time
from collections.abc import Collection, Mapping

from ..ledger.ledger import Snapshot
from ..model.lease import MAX_LABEL, Waiting
from ..model.messages import Messages
from ..model.text import duration
from ..model.waiting import Wait, WaitCause
from ..planning.queue import Lane, Queue, Task
from ..planning.reasons import NO_CORES
from ..settings.options import Options

MAX_LISTED = 20  # kinds of job on a ticket
MAX_REASON = 500
_QUIET_SECONDS = 60
LOST_SECONDS = 15  # a job that needs a GPU which does not answer fails after this long


class Waitlist:
    def __init__(self, queue: Queue, options: Options, messages: Messages) -> None:
        self._queue = queue
        self._options = options
        self._say = messages.say
        self._held_back: dict[Task, Wait] = {}
        self._said: dict[str, tuple[object, dict[object, float]]] = {}  # by rule: last gist, kinds' times
        self._short_of_cores: set[str] = set()

    def behind_earlier_starts(self, snapshot: Snapshot, run: str) -> Collection[Task]:
        """Our jobs whose files an earlier start, orphaned by a kill, may still be writing."""
        found = {}
        for lease in snapshot.leases:
            if lease.run != run and (task := self._queue.by_output.get(lease.output_key)):
                text = f"an earlier start of it still runs as PID {lease.job_pid or lease.pid}"
                found[task] = Wait(WaitCause.EARLIER_START, f"{text}, and writes the same files")
                if self._held_back.get(task) != found[task]:
                    self._say(f"{task.label} waits: {found[task].text}.")
        self._held_back = found
        return found

    def note(self, waits: Mapping[Lane, Wait], now: float) -> tuple[Waiting, ...]:
        """Say what is new, and return the lines for our ticket."""
        current: set[str] = set()
        listed = [(task, wait, 1) for task, wait in self._held_back.items()]
        for lane in self._queue.lanes.values():
            rule = lane.rule
            wait = waits.get(lane)
            lane.note(wait or self._held_back.get(lane.first), now)
            if wait is None:
                continue
            listed.append((lane.first, wait, len(lane.tasks)))
            if wait.cause is WaitCause.CORES:
                # Cores come and go with every job; once is enough.
                if rule not in self._short_of_cores:
                    self._short_of_cores.add(rule)
                    self._say(_sentence(lane, wait))
            elif rule not in current:
                current.add(rule)
                gist, times = self._said.get(rule, (None, {}))
                if wait.gist != gist and now - times.get(_kind(wait), -math.inf) >= _QUIET_SECONDS:
                    recent = {kind: when for kind, when in times.items() if now - when < _QUIET_SECONDS}
                    self._said[rule] = wait.gist, recent | {_kind(wait): now}
                    self._say(_sentence(lane, wait))
        waiting = {lane.rule for lane in self._queue.lanes.values()}
        self._said = {rule: said for rule, said in self._said.items() if rule in waiting}
        return tuple(
            Waiting(task.label[:MAX_LABEL], wait.public_text[:MAX_REASON], jobs, task.since, wait.cause)
            for task, wait, jobs in listed[:MAX_LISTED]
        )

    def reason(self, task: Task) -> str:
        wait = self._held_back.get(task) or (task.lane.wait if task.requests else NO_CORES)
        return wait.text if wait else "it is next"

    def timed_out(self) -> dict[Task, str]:
        """The jobs to give up on, each with its message."""
        now = time.monotonic()
        timeout = self._options.timeout
        late: dict[Task, str] = {}
        waits = {task: wait for task, wait in self._held_back.items() if task in task.lane.tasks}
        for lane in self._queue.lanes.values():
            wait = lane.wait
            if wait and wait.cause is WaitCause.LOST and now - lane.changed >= LOST_SECONDS:
                late |= dict.fromkeys(
                    lane.tasks, f"{wait.text}. See what `gpuslots doctor` says, then try again."
                )
            elif timeout is not None and wait and lane.blocked_since and now - lane.blocked_since >= timeout:
                waits |= dict.fromkeys(lane.tasks, wait)
        for task, wait in waits.items():
            if timeout is not None and now - task.since >= timeout:
                fix = f"Try later, or raise {self._options.origin('timeout')}."
                late[task] = f"timed out after waiting {duration(timeout)}: {wait.text}. {fix}"
        return {task: f"{task.label}: {why}" for task, why in late.items()}


def _kind(wait: Wait) -> object:
    """Its gist without who holds or keeps what, which among several users changes with every job."""
    rest = [who for _, who, _ in wait.blame if not who.startswith(("held by", "promised to"))]
    return (
        frozenset("kept" if who.startswith("kept for") else who for who in rest) if wait.blame else wait.text
    )


def _sentence(lane: Lane, wait: Wait) -> str:
    more = len(lane.tasks) - 1
    return f"{lane.first.label} {f'and {more} more wait' if more else 'waits'}: {wait.text}."
