"""What we say of our waiting jobs, to the user and to other runs, and when we give up on them."""

import os
import time
from collections.abc import Callable, Mapping, Sequence

from ..policy.card import Party
from ..policy.queue import Lane, Queue, Task
from ..policy.request import Request
from ..policy.text import duration
from ..policy.waiting import Cause, Wait
from .ledger import Snapshot
from .options import Options
from .records import MAX_LABEL, TicketRecord, Waiter

MAX_LISTED = 20  # kinds of job on a ticket
MAX_REASON = 500
LOST_SECONDS = 15  # a job that needs a card which does not answer fails after this long


class Waitlist:
    def __init__(self, queue: Queue, options: Options, say: Callable[[str], None]) -> None:
        self._queue, self._options, self._say = queue, options, say
        self._twins: dict[Task, Wait] = {}
        self._said: dict[str, Wait] = {}  # by rule
        self._short_of_cores: set[str] = set()

    def twins(self, snapshot: Snapshot, me: Party) -> dict[Task, Wait]:
        """Our jobs whose files an earlier start, orphaned by a kill, may still be writing."""
        found = {}
        for record in (lease.record for lease in snapshot.leases if lease.record.run != me.run):
            if task := self._queue.by_twin.get(record.twin or ""):
                text = f"an earlier start of it still runs as PID {record.job_pid or record.pid}"
                found[task] = Wait(Cause.TWIN, f"{text}, and writes the same files")
        return found

    def note(self, waits: Mapping[Lane, Wait], twins: dict[Task, Wait], now: float) -> None:
        for task, wait in twins.items():
            if self._twins.get(task) != wait:
                self._say(f"{task.labels[0]} waits: {wait.text}.")
        self._twins = twins
        current: dict[str, Wait] = {}
        for lane in self._queue.lanes.values():
            rule, reason = lane.kind.rule, waits.get(lane)
            lane.note(reason or twins.get(lane.tasks[-1]), now)
            if reason is None:
                continue
            if reason.cause is Cause.CORES:
                # Cores come and go with every job; once is enough.
                if rule not in self._short_of_cores:
                    self._short_of_cores.add(rule)
                    self._say(_sentence(lane, reason))
            elif rule not in current:
                current[rule] = reason
                if reason != self._said.get(rule):
                    self._say(_sentence(lane, reason))
        waiting = {kind.rule for kind in self._queue.lanes}
        self._said = {rule: wait for rule, wait in (self._said | current).items() if rule in waiting}

    def ticket(
        self, me: Party, since: float, wants: Sequence[tuple[Request, ...]], parents: tuple[str, ...]
    ) -> TicketRecord | None:
        listed = [(task, wait, 1) for task, wait in self._twins.items()]
        for lane in self._queue.lanes.values():
            if lane.wait and lane.wait.cause is not Cause.TWIN:
                listed.append((lane.tasks[-1], lane.wait, len(lane.tasks)))
        waiting = tuple(
            Waiter(task.labels[0][:MAX_LABEL], wait.text[:MAX_REASON], jobs, task.arrived)
            for task, wait, jobs in listed[:MAX_LISTED]
        )
        possible = tuple(
            want for want in wants if all(request.count <= len(request.cards) for request in want)
        )
        return (
            TicketRecord(me.run, os.getpid(), since, possible, waiting, me.max_cards, parents)
            if waiting
            else None
        )

    def overdue(self) -> list[tuple[Task, str]]:
        """The jobs to give up on, each with its message."""
        now, timeout = time.time(), self._options.timeout
        flag = f"{self._options.prefix}timeout"
        late: dict[Task, str] = {}
        for lane in self._queue.lanes.values():
            wait = lane.wait
            if wait and wait.cause is Cause.LOST and now - lane.changed >= LOST_SECONDS:
                late |= dict.fromkeys(
                    lane.tasks, f"{wait.text}. See what nvidia-smi says, then run it again."
                )
            elif timeout is not None and wait and lane.blocked_since and now - lane.blocked_since >= timeout:
                for task in (task for task in lane.tasks if now - task.arrived >= timeout):
                    late[task] = _timed_out(timeout, wait, flag)
        for task, wait in self._twins.items():
            if timeout is not None and now - task.arrived >= timeout and task in task.lane.tasks:
                late[task] = _timed_out(timeout, wait, flag)
        return list(late.items())


def _timed_out(timeout: float, wait: Wait, flag: str) -> str:
    return f"timed out after waiting {duration(timeout)}: {wait.text}. Try later, or raise {flag}."


def _sentence(lane: Lane, wait: Wait) -> str:
    more = len(lane.tasks) - 1
    subject = " + ".join(lane.tasks[-1].labels)
    return f"{subject} {f'and {more} more wait' if more else 'waits'}: {wait.text}."
