"""Starts the processes of Snakemake's jobs, and ends them all when the user stops the run."""

import os
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..gpus.backend import Variables
from ..model.job import Job
from . import unsupervised
from .environment import merged
from .output import Log
from .supervised import Supervised

PATIENCE_SECONDS = 3  # for a job to answer Ctrl-C in its own way
# Ctrl-C reaches the jobs too, so a CPU job's shell may be gone a moment before we hear of it.
_JUST_ENDED_SECONDS = 2


class Launcher:
    def __init__(self) -> None:
        self.interrupts = 0
        self.lock = threading.Lock()
        self._running: set[JobProcesses] = set()
        self._ended: deque[tuple[float, JobProcesses]] = deque(maxlen=256)

    @contextmanager
    def running(self, processes: "JobProcesses") -> Iterator[None]:
        self._running.add(processes)
        try:
            yield
        finally:
            if not self.interrupts:
                self._ended.append((time.monotonic(), processes))
                self._running.remove(processes)

    def interrupt(self) -> None:
        """For a signal handler: it neither waits nor locks. The second call kills at once."""
        self.interrupts += 1
        for processes in self._running.copy():
            processes.pass_on_interrupts()

    def await_interrupt(self) -> None:
        deadline = time.monotonic() + _JUST_ENDED_SECONDS
        while not self.interrupts and time.monotonic() < deadline:
            time.sleep(0.02)

    def end_cpu_jobs(self) -> None:
        """After `interrupt`. One search of the process table serves them all."""
        with self.lock:
            recent = [
                own for ended, own in self._ended.copy() if time.monotonic() - ended < _JUST_ENDED_SECONDS
            ]
            jobs = [own for own in [*self._running.copy(), *recent] if own.markers]

        def roots() -> set[int]:
            return {own.last.pid for own in jobs if own.last and own.last.returncode is None}

        deadline = time.monotonic() + PATIENCE_SECONDS
        while roots() and self.interrupts < 2 and time.monotonic() < deadline:
            time.sleep(0.02)
        if markers := [marker for own in jobs for marker in own.markers]:
            unsupervised.end_marked(roots(), markers, hurry=lambda: self.interrupts > 1)


@dataclass(eq=False)
class JobProcesses:
    """One job may run several commands, one after the other."""

    launcher: Launcher
    job: Job
    started: Callable[[int], None]
    variables: Variables = field(default_factory=dict)
    locks: Sequence[int] = ()
    log: Log | None = None
    orphan: tuple[str, object] | None = None
    last: Any = None
    markers: list[unsupervised.Marker] = field(default_factory=list)
    _deadline: float | None = None
    _dismissed: bool = False
    _ender: threading.Thread | None = None

    def popen(self, command: Any, **options: Any) -> Any:
        """Stands in for subprocess.Popen. The job stays in our process group, as under the local executor."""
        environment = merged(options.pop("env", None) or os.environ, self.variables)
        if self.job.lease:
            self._refuse_if_stopping()
            self.last = self._supervised(command, environment, options)
            self.pass_on_interrupts()
        else:
            with self.launcher.lock, unsupervised.marker() as marker:
                self._refuse_if_stopping()
                self.last = subprocess.Popen(command, env=environment, pass_fds=marker[:1], **options)
                self.markers.append(marker)
        self.started(self.last.pid)
        return self.last

    def dismiss(self) -> None:
        """The job's group has been reported done without it."""
        self._dismissed = True
        self.pass_on_interrupts()

    def cancel(self) -> None:
        """Does not wait; `await_end` does."""
        self.dismiss()
        if not self.job.lease and not self._ender:
            ender = threading.Thread(target=self._end_unsupervised, daemon=True)
            ender.start()
            self._ender = ender

    def await_end(self) -> None:
        if self._ender:
            self._ender.join()

    def _end_unsupervised(self) -> None:
        with self.launcher.lock:  # it may be starting a command just now
            roots = {self.last.pid} if self.last and self.last.returncode is None else set()
        unsupervised.end_marked(roots, self.markers, hurry=lambda: self.launcher.interrupts > 1)

    def pass_on_interrupts(self) -> None:
        if isinstance(self.last, Supervised):
            if self.launcher.interrupts > 1:
                self.last.kill()
            elif self._dismissed:
                self.last.terminate()
            elif self.launcher.interrupts:
                self.last.interrupt()

    def _refuse_if_stopping(self) -> None:
        if self.launcher.interrupts or self._dismissed or self.job.cancelled:
            raise KeyboardInterrupt

    def _supervised(self, command: Any, environment: dict[str, str], options: dict[str, Any]) -> Supervised:
        program = options.pop("executable", None)
        if options.pop("shell", False):
            command = [program or "/bin/sh", "-c", command]
        if self.job.time_limit:
            self._deadline = self._deadline or time.monotonic() + self.job.time_limit
        if self.log:
            # Into a file Python prints late, and after errors that came later.
            environment.setdefault("PYTHONUNBUFFERED", "1")
        return Supervised(
            command,
            environment,
            program=program,
            lease=self.job.lease,
            locks=self.locks,
            copied=[2] if options.get("stdout") == subprocess.PIPE else [1, 2],  # else Snakemake reads it
            log=self.log.fd if self.log else None,
            deadline=self._deadline,
            patience=PATIENCE_SECONDS,
            orphan=self.orphan,
            **options,
        )
