"""Starts the processes of a run's jobs, and ends them all when the user stops the run."""

import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from ..model.lease import MOST_GRACE, Lease
from . import unsupervised
from .supervised import Supervised

PATIENCE_SECONDS = 3  # for a job to answer Ctrl-C in its own way
# Ctrl-C reaches the jobs too, so a job's shell may be gone a moment before we hear of it.
_JUST_ENDED_SECONDS = 2


class Stopped(Exception):
    """The job is being stopped, so it may start no further command."""


class Launcher:
    """Any thread may use it."""

    def __init__(self) -> None:
        self.interrupts = 0
        self.ignores_hangup = False  # for its jobs, which get INT from us when the terminal closes
        self.starting = threading.Lock()  # held while a process without a supervisor starts
        self._running: set[JobProcesses] = set()
        self._ended: deque[tuple[float, JobProcesses]] = deque(maxlen=256)

    def add(self, processes: "JobProcesses") -> None:
        self._running.add(processes)

    def remove(self, processes: "JobProcesses") -> None:
        if not self.interrupts:  # else `end_the_rest` has yet to look for what it left
            self._ended.append((time.monotonic(), processes))
            self._running.discard(processes)

    def interrupt(self) -> None:
        """For a signal handler: it neither waits nor locks. The second call kills at once."""
        self.interrupts += 1
        for processes in self._running.copy():
            processes.pass_on_orders()

    def is_in_a_hurry(self) -> bool:
        return self.interrupts > 1

    def await_interrupt(self) -> None:
        deadline = time.monotonic() + _JUST_ENDED_SECONDS
        while not self.interrupts and time.monotonic() < deadline:
            time.sleep(0.02)

    def end_the_rest(self) -> None:
        """After `interrupt`: the processes that no supervisor will end. One search serves them all."""
        now = time.monotonic()
        with self.starting:
            just_ended = [own for when, own in self._ended.copy() if now - when < _JUST_ENDED_SECONDS]
            jobs = [own for own in [*self._running.copy(), *just_ended] if own.markers]

        def roots() -> set[int]:
            return {pid for own in jobs for pid in own.live_pids()}

        grace = max((own.grace for own in jobs if own.grace is not None), default=None)
        self._await_answer(roots, deadline=now + (PATIENCE_SECONDS if grace is None else grace))
        markers = [marker for own in jobs for marker in own.markers]
        leases = [own.lease.id for own in just_ended if own.lease]
        if markers or leases:
            unsupervised.end(roots(), markers, leases, self.is_in_a_hurry, grace)

    def _await_answer(self, live_pids: Callable[[], set[int]], deadline: float) -> None:
        while live_pids() and not self.is_in_a_hurry() and time.monotonic() < deadline:
            time.sleep(0.02)


class JobProcesses:
    """A job may run several commands in turn. Its worker starts them, and any thread may stop them."""

    def __init__(self, launcher: Launcher, lease: Lease | None, grace: float | None) -> None:
        self.lease = lease
        self.grace = grace
        self.last: Any = None  # a Supervised or a Popen
        self.markers: list[unsupervised.Marker] = []
        self._launcher = launcher
        self._stopped = False
        self._gives_way = False
        self._killed = False
        self._ender: threading.Thread | None = None

    @property
    def was_stopped(self) -> bool:
        return self._stopped or (isinstance(self.last, Supervised) and self.last.ended_by_us)

    def start_supervised(self, command: Any, environment: Mapping[str, str], **options: Any) -> Supervised:
        """Takes the options of `Supervised`, and Popen's `shell` and `executable`."""
        self._refuse_if_stopping()
        program = options.pop("executable", None)
        if options.pop("shell", False):
            command = [program or "/bin/sh", "-c", command]
        options.setdefault("patience", PATIENCE_SECONDS)
        child = Supervised(
            command,
            environment,
            program=program,
            lease=self.lease,
            grace=self.grace,
            ignores_hangup=self._launcher.ignores_hangup,
            **options,
        )
        self.last = child
        self.pass_on_orders()
        return child

    def start_plain(self, command: Any, environment: Mapping[str, str], **options: Any) -> Any:
        """A CPU job starts just as under the local executor, but for a marker by which we can find it."""
        with self._launcher.starting, unsupervised.marker() as marker:
            self._refuse_if_stopping()
            if self._launcher.ignores_hangup and options.get("shell") and isinstance(command, str):
                command = f"trap '' HUP; {command}"
            self.last = subprocess.Popen(command, env=environment, pass_fds=[marker.fd], **options)
            self.markers.append(marker)
        return self.last

    def kill(self) -> None:
        self._killed = True
        self.stop()

    def stop(self, to_give_way: bool = False) -> None:
        """TERM, and KILL after the grace. Does not wait; `await_end` does."""
        was_stopped = self._stopped
        self._gives_way |= to_give_way
        self._stopped = True
        self.pass_on_orders()
        if not was_stopped and not self.lease:
            ender = threading.Thread(target=self._end_plain, daemon=True)
            ender.start()
            self._ender = ender

    def await_end(self) -> None:
        if self._ender:
            self._ender.join()
        if isinstance(self.last, Supervised) and self.last.returncode is None:  # its caller gave up half way
            self.last.terminate()
            self.last.wait()

    def live_pids(self) -> list[int]:
        return [self.last.pid] if self.last and self.last.returncode is None else []

    def pass_on_orders(self) -> None:
        if not isinstance(self.last, Supervised):
            return
        if self._killed or self._launcher.is_in_a_hurry():
            self.last.kill()
        elif self._gives_way:
            self.last.give_way()
        elif self._stopped:
            self.last.terminate()
        elif self._launcher.interrupts:
            self.last.interrupt()

    def _end_plain(self) -> None:
        with self._launcher.starting:
            roots = self.live_pids()
        if self.markers:
            grace = min(self.grace, MOST_GRACE) if self.grace and self._gives_way else self.grace
            unsupervised.end(roots, self.markers, hurry=self._launcher.is_in_a_hurry, grace=grace)

    def _refuse_if_stopping(self) -> None:
        if self._launcher.interrupts or self._stopped:
            raise Stopped
