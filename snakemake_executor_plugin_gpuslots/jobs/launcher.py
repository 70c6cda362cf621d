"""Starts the jobs' processes, and ends them all when the user stops the run."""

import os
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..model.job import Job
from . import processes
from .output import Output

# Ctrl-C reaches the jobs too, so a job's shell may be gone a moment before we hear of it.
_JUST_ENDED_SECONDS = 2


class Launcher:
    def __init__(self) -> None:
        self.stopping = False
        self.lock = threading.Lock()
        self._stopped = threading.Event()
        self._running: set[processes.Tree] = set()
        self._ended: deque[tuple[float, processes.Tree]] = deque(maxlen=256)

    @contextmanager
    def job(
        self,
        job: Job,
        variables: dict[str, str],
        fds: Sequence[int],
        output: Output | None,
        started: Callable[[int], None],
    ) -> Iterator["JobProcesses"]:
        """On leaving, nothing of a job that failed or was stopped is left on its GPUs."""
        tree = processes.Tree(job.lease.id if job.lease else None)
        with self.lock:
            self._running.add(tree)
        try:
            yield JobProcesses(self, tree, variables, fds, output, started)
        except BaseException:
            if job.lease and not self.stopping:
                processes.end([tree])
            raise
        finally:
            if self.stopping:
                self._stopped.wait()
            with self.lock:
                self._running.remove(tree)
                self._ended.append((time.monotonic(), tree))
            tree.close()

    def stop(self) -> None:
        """End every job's processes, and start no more."""
        try:
            with self.lock:
                self.stopping = True
                recent = (
                    tree for ended, tree in self._ended if time.monotonic() - ended < _JUST_ENDED_SECONDS
                )
                trees = [*self._running, *recent]
            processes.end(trees)
        finally:
            self._stopped.set()


@dataclass
class JobProcesses:
    launcher: Launcher
    tree: processes.Tree
    variables: dict[str, str]
    fds: Sequence[int]
    output: Output | None
    started: Callable[[int], None]
    last: "subprocess.Popen[Any] | None" = None

    def popen(self, *arguments: Any, **options: Any) -> "subprocess.Popen[Any]":
        """Stands in for subprocess.Popen. The job stays in our process group, as under the local executor."""
        options["env"] = {**(options.get("env") or os.environ), **self.variables}
        options["pass_fds"] = [self.tree.marker, *self.fds]
        if self.output:
            self.output.redirect(options)
        with self.launcher.lock:
            if self.launcher.stopping:
                raise KeyboardInterrupt
            self.last = subprocess.Popen(*arguments, **options)
            self.tree.adopt(self.last.pid)
        self.started(self.last.pid)
        return self.last

    @property
    def failure_code(self) -> int:
        """As a shell would give it."""
        code = (self.last.returncode if self.last else None) or 1
        return 128 - code if code < 0 else code
