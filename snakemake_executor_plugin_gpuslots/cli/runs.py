"""The user's runs, and how an order reaches each of them, also the queue when it has no runner."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from ..ledger.ledger import Ledger, user_name
from ..ledger.mailbox import PATIENCE_SECONDS, Silence, send
from ..ledger.runs import directory_key, live_runs
from ..model.errors import Refusal
from ..model.lease import MAX_LABEL, Lease
from ..model.messages import SILENT
from ..model.run import Kind, Run
from ..model.steering import Answer, Order
from ..model.text import plain
from ..plain_jobs import runner_lock
from ..plain_jobs.store import Store, exists, folder_for, run_id
from ..settings.table import Options

if TYPE_CHECKING:
    from ..plain_jobs.runner import Runner

QUEUE = "queue"  # for --run
_AT_ONCE = 200  # Each order that is under way takes a descriptor.
_MAX_CHOICES = 50


class Runs:
    """It has the live runs as they were when it was made. The queue's store is made on first use."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.folder = folder_for(options.lock_dir)
        self.ledger = Ledger(options, inside=None)
        self.queue = Run(0, QUEUE, Kind.QUEUE, id=run_id(self.folder), uid=os.geteuid())
        self.live: list[Run] = []
        with suppress(Refusal):  # A broken ledger must not hide the submitted jobs.
            self.live = live_runs(self.ledger.directory)
        self.runner = next(filter(self.is_our_queue, self.live), None)

    @property
    def has_queue(self) -> bool:
        return exists(self.folder)

    @property
    def is_served(self) -> bool:
        return self.has_queue and runner_lock.is_held(self.folder)

    @cached_property
    def store(self) -> Store:
        return Store(self.folder)

    @cached_property
    def leases(self) -> list[Lease]:
        """Return one for each job that runs, of any user."""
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
        """Raises LedgerError if the order cannot be written."""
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

    def fold_in_ends(self) -> None:
        """Record what has become of the submitted jobs whose runner has gone."""
        if (
            self.has_queue
            and not self.runner
            and not self.store.why_read_only
            and self.store.select("state = 'running'")
        ):
            with self._as_runner() as runner:
                if runner:
                    runner.catch_up()

    def ensure_runner(self) -> bool:
        return runner_lock.ensure_runner(self.folder, self.options.lock_dir)

    def _ask_queue(self, order: Order) -> tuple[Run, Answer | Silence]:
        """Whoever has the lock may be a runner that is starting or leaving, or another command."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            if live := next(filter(self.is_our_queue, live_runs(self.ledger.directory)), None):
                (answer,) = send(self.ledger.directory, [live], order)
                if answer is not Silence.GONE:
                    return live, answer
            self.store.require_writable()
            with self._as_runner() as runner:
                if runner:
                    return self.queue, runner.loop.steering.obey(order)
            time.sleep(0.02)
        return self.queue, Silence.NOT_TAKEN

    @contextmanager
    def _as_runner(self) -> Iterator["Runner | None"]:
        """Take the runner's place, without starting any job. This gives None if somebody has the lock."""
        from ..broker.broker import Broker  # Few commands need the engine, which is slow to import.
        from ..plain_jobs.runner import Runner

        last_id = self.store.last_id
        lock = runner_lock.take(self.folder)
        if lock is None:
            yield None
            return
        try:
            runner = Runner(self.store, Broker(self.options, SILENT), starts_jobs=False)
            yield runner
        finally:
            os.close(lock)
        if self.store.last_id > last_id:  # A `submit` has taken us for a runner.
            self.ensure_runner()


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
