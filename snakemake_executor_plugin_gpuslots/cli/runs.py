"""The user's runs, and how an order reaches each of them, also the queue when it has no runner."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from ..ledger.ledger import Ledger, user_name
from ..ledger.mailbox import PATIENCE_SECONDS, Silence, send
from ..ledger.runs import directory_key, live_runs
from ..model.errors import Refusal
from ..model.lease import MAX_LABEL, Lease
from ..model.run import Kind, Run
from ..model.steering import Answer, Order
from ..model.text import plain
from ..plain_jobs.store import run_id
from ..plain_jobs.user_queue import UserQueue
from ..settings.table import Options

QUEUE = "queue"  # This is how --run names the queue.
_AT_ONCE = 200  # Each order that is under way takes a descriptor.
_MAX_CHOICES = 50


class Runs:
    """All live runs, as they were when this was made, and the user's queue."""

    def __init__(self, options: Options) -> None:
        self.submitted = UserQueue(options)
        self.ledger = Ledger(options, inside=None)
        self.queue = Run(0, QUEUE, Kind.QUEUE, id=run_id(self.submitted.folder), uid=os.geteuid())
        self.live: list[Run] = []
        with suppress(Refusal):  # A broken ledger must not hide the submitted jobs.
            self.live = live_runs(self.ledger.directory)

    @cached_property
    def leases(self) -> list[Lease]:
        """Return a lease for each job that runs, of any user."""
        with suppress(Refusal):
            return [lease for lease in self.ledger.read(()).everything if lease.pid and not lease.is_grown]
        return []

    def is_our_queue(self, run: Run) -> bool:
        return (run.id, run.uid) == (self.queue.id, self.queue.uid)

    def own(self, kind: Kind) -> list[Run]:
        return [run for run in self.live if run.kind is kind and run.uid == os.geteuid()]

    def here(self) -> list[Run]:
        """Return the workflows and batches of this directory: ours, or else other users'."""
        found = [
            run for run in self.live if run.kind is Kind.WORKFLOW and directory_key(".") in run.directories
        ]
        return [run for run in found if run.uid == os.geteuid()] or found

    def named(self, wanted: str) -> Run:
        """Find the run that --run names: by the start of its id, by its PID, or as `queue`."""
        if wanted == QUEUE:
            return self.queue
        found = [run for run in self.live if str(run.pid) == wanted]
        found = found or [run for run in self.live if wanted and run.id.startswith(wanted.lower())]
        found = [run for run in found if run.uid == os.geteuid()] or found
        if len(found) == 1:
            return found[0]
        if found:
            raise choice("several runs could be meant", found)
        problem = f"there is no live run '{plain(wanted)}'"
        if choices := [run for run in self.live if os.geteuid() in (0, run.uid)]:
            raise choice(problem, choices)
        raise Refusal(f"{problem}. `gpuslots status` shows what runs here.")

    def ask(self, runs: Sequence[Run], order: Order) -> Iterator[tuple[Run, Answer | Silence]]:
        """Yield each run's answer to an order. Raise LedgerError if the order cannot be written."""
        for run in runs:
            if os.geteuid() not in (0, run.uid):
                raise Refusal(
                    f"{described(run)} belongs to {user_name(run.uid)}. Only they or root can steer it. "
                    "To mean one of your own, add --run ID."
                )
        others = [run for run in runs if not self.is_our_queue(run)]
        if len(others) < len(runs):
            yield self._ask_queue(order)
        for start in range(0, len(others), _AT_ONCE):
            some = others[start : start + _AT_ONCE]
            yield from zip(some, send(self.ledger.directory, some, order), strict=True)

    def _ask_queue(self, order: Order) -> tuple[Run, Answer | Silence]:
        """Whoever has the lock may be a runner that is starting or leaving, or another command."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            if live := next(filter(self.is_our_queue, live_runs(self.ledger.directory)), None):
                (answer,) = send(self.ledger.directory, [live], order)
                if answer is not Silence.GONE:
                    return live, answer
            self.submitted.store.require_writable()
            with self.submitted.as_runner() as front_end:
                if front_end:
                    return self.queue, front_end.loop.steering.obey(order)
            time.sleep(0.02)
        return self.queue, Silence.NOT_TAKEN


def described(run: Run) -> str:
    return "your queue" if not run.pid else f"run {run.short_id} ({plain(run.name[:MAX_LABEL])})"


def choice(problem: str, runs: Sequence[Run]) -> Refusal:
    lines = (
        f"  --run {run.short_id}  {plain(run.name[:MAX_LABEL])} (PID {run.pid}, user {user_name(run.uid)})"
        for run in runs[:_MAX_CHOICES]
    )
    return Refusal("\n".join([f"{problem}. Choose one with --run ID:", *lines]))


def why_silent(run: Run, silence: Silence) -> str:
    if silence is Silence.TAKEN:
        return (
            f"{described(run)} has taken the order, but is slow to say what came of it. See `gpuslots queue`."
        )
    if silence is Silence.GONE:
        return f"{described(run)} has just ended, so nothing was done."
    return (
        f"{described(run)} did not answer in {PATIENCE_SECONDS} s, so nothing was done. It may be paused, "
        f"as by Ctrl-Z.{f' Its PID is {run.pid}.' if run.pid else ''}"
    )
