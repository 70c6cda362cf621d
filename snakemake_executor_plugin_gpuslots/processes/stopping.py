"""Which of a job's processes get TERM, and when.

TERM to all of them would kill a training's loader workers, its logger and its `tee` before it could save. So
it goes to the job's shells and to the topmost programs below them. What a program has started is that
program's to stop.
"""

import os
import signal
import stat
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from ..model.failure import Failure
from . import procfs
from .protocol import STOP_SIGNALS

STEP_SECONDS = 0.05  # `step` is called this often.
DYING_SECONDS = 10.0  # After KILL, a process in the driver may take this long to die, or never die.
_LAST_LINES_SECONDS = 0.5  # A reader such as `tee` has this long to end by itself once its writer has.


class Stopper:
    """Stops one job. No process gets TERM from it twice, since a second one may break off the saving."""

    def __init__(self, grace: float, pids_on_gpus: Callable[[], Collection[int] | None]) -> None:
        self.began = time.monotonic()
        self.grace = grace
        self.has_killed = False
        self._pids_on_gpus = pids_on_gpus
        self._told: set[int] = set()
        self._readers: dict[int, float] = {}  # We spare these for now. Each last had a writer then.

    @property
    def has_given_up(self) -> bool:
        return time.monotonic() > self.began + self.grace + DYING_SECONDS

    def step(self, roots: list[int]) -> None:
        """The `roots` are the job's processes that have no parent in it, or have lost theirs."""
        tree = procfs.with_descendants(roots)
        elapsed = time.monotonic() - self.began
        if elapsed >= self.grace:
            self.has_killed |= any(procfs.state_of(pid) != "Z" for pid in tree)
            procfs.send(tree, signal.SIGKILL)
            return
        if not self._told:
            procfs.send(tree, signal.SIGCONT)  # A paused process could not answer.
        self._readers = {pid: when for pid, when in self._readers.items() if pid in tree}
        chosen = self._topmost([*roots, *self._readers], tree)
        if elapsed >= self.grace / 2:  # A launcher may have swallowed its TERM.
            chosen += set(tree).intersection(self._pids_on_gpus() or ())
        for pid in [*chosen, *filter(procfs.is_supervisor, tree)]:
            self._tell(pid)

    def _topmost(self, pids: list[int], tree: list[int]) -> list[int]:
        """We look below a shell only once, so that the programs which its trap starts are left alone."""
        chosen = []
        for pid in pids:
            if pid in self._told or self._is_still_reading(pid, tree):
                continue
            chosen.append(pid)
            if _is_shell(pid):
                pids += procfs.children(pid)
        return chosen

    def _is_still_reading(self, pid: int, tree: list[int]) -> bool:
        now = time.monotonic()
        if _reads_from_one_of(pid, tree):
            self._readers[pid] = now
        return pid in self._readers and now - self._readers[pid] < _LAST_LINES_SECONDS

    def _tell(self, pid: int) -> None:
        if pid not in self._told:
            self._told.add(pid)
            # The supervisor of a nested job stops that job itself.
            number = STOP_SIGNALS[Failure.INTERRUPTED] if procfs.is_supervisor(pid) else signal.SIGTERM
            procfs.send([pid], number)


def _is_shell(pid: int) -> bool:
    """The Snakemake that runs a `run:` block counts as one, since it passes no signal on."""
    words = procfs.words_of(pid)
    return procfs.is_shell(pid) or (words[1:3] == ["-m", "snakemake"] and "--target-jobs" in words)


def _reads_from_one_of(pid: int, tree: list[int]) -> bool:
    with suppress(OSError):
        if stat.S_ISFIFO(os.stat(f"/proc/{pid}/fd/0").st_mode):
            pipe = procfs.link(f"{pid}/fd/0")
            others = set(tree).difference(procfs.with_descendants([pid]))
            return any(pipe in procfs.open_files(other, for_writing=True) for other in others)
    return False
