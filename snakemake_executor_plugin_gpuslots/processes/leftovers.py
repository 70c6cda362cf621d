"""What a command has left running: whether it is working, and whether it has failed."""

import signal
import threading
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from . import procfs

LOOK_SECONDS = 0.25  # `look` is called this often.
_IDLE_SECONDS = 5  # Processes that have not worked for this long are left alone.
_WINDOW_SECONDS = 1  # We measure the use of the processor over this time.
_BUSY_CORES = 0.1
_LEAST_WORK_SECONDS = 0.005  # A small helper, such as `grep`, takes less than this to start.
_JUST_AFTER_SECONDS = 1  # A KILL this soon after the command's end was the command's own tidying up.
_DRIVER_SECONDS = 60  # A driver may take this long to start.
# This is how helpers are meant to end, as in `server & client; kill $!`.
_HARMLESS_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE)


class GpuPids:
    """Tells which processes compute on a GPU. It asks in a thread, since a driver may be slow or may hang."""

    def __init__(self) -> None:
        self._pids: Collection[int] | None = None
        self._is_wanted = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __call__(self) -> Collection[int] | None:
        """Return the driver's last answer, which is None before its first, and have it asked again."""
        if not self._thread.ident:
            self._thread.start()
        self._is_wanted.set()
        return self._pids

    def _run(self) -> None:
        try:
            # Few supervisors ever get here, and these imports would make every fork slower.
            from ..gpus.machine import computing_pids

            for self._pids in computing_pids():
                self._is_wanted.clear()
                time.sleep(LOOK_SECONDS)
                self._is_wanted.wait()
        finally:
            self._pids = ()


class _Window(NamedTuple):
    """The start of the time over which we measure a process and all below it."""

    since: float
    spent: procfs.CoreTime
    least_seconds: float  # A burst counts as spread over at least this time.


class Leftovers:
    """They are working while one of them is on a GPU, waits for a disk or keeps a tenth of a core busy."""

    def __init__(self, pids_on_gpus: GpuPids, kills_for_ram: int) -> None:
        self.failure: int | None = None  # The first that worked and failed had this return code.
        self._pids_on_gpus = pids_on_gpus
        self._kills_for_ram = kills_for_ram
        self._began = _now()
        self._last_work = self._began
        self._windows: dict[int, _Window] = {}
        self._workers: set[int] = set()  # We have seen work in or below these adopted processes.

    @property
    def have_gone_idle(self) -> bool:
        return _now() - self._last_work >= _IDLE_SECONDS

    def look(self, adopted: list[int]) -> None:
        on_gpus = self._pids_on_gpus()
        if on_gpus is None and _now() - self._began < _DRIVER_SECONDS:
            self._last_work = _now()
        for pid in adopted:
            self._look_at(pid, on_gpus or ())

    def note_end(self, pid: int, returncode: int) -> None:
        """Call it while the process is still a zombie, so that its last work can be measured."""
        self._look_at(pid, ())
        if self.failure is None and pid in self._workers and self._is_failure(returncode):
            self.failure = returncode

    def _look_at(self, pid: int, on_gpus: Collection[int]) -> None:
        tree = procfs.with_descendants([pid])
        stats = {member: stat for member in tree if (stat := procfs.stat_of(member))}
        if pid not in stats:
            return
        is_busy = self._is_busy(pid, stats[pid].started, _spent_by(stats))
        if is_busy or any(stat.state == "D" for stat in stats.values()) or not set(tree).isdisjoint(on_gpus):
            self._workers.add(pid)
            self._last_work = _now()

    def _is_busy(self, pid: int, started: float, spent: procfs.CoreTime) -> bool:
        """Waiting for a core does not count as resting, or a busy machine would hide the work."""
        now = _now()
        from_now_on = _Window(now, spent, _WINDOW_SECONDS)
        # A program that crashes as it starts has worked for all of its short life.
        first = _Window(started, procfs.CoreTime(0, 0), 0) if now - started < _WINDOW_SECONDS else from_now_on
        window = self._windows.setdefault(pid, first)
        elapsed = now - window.since
        ran = spent.running - window.spent.running
        waited = max(spent.waiting - window.spent.waiting, 0)
        enough = _BUSY_CORES * (max(elapsed, window.least_seconds) - waited)
        is_busy = ran > max(enough, _LEAST_WORK_SECONDS)
        # A process that has mostly waited gets more time to show its work.
        if (elapsed if is_busy else elapsed - waited) >= _WINDOW_SECONDS:
            self._windows[pid] = from_now_on
        return is_busy

    def _is_failure(self, returncode: int) -> bool:
        number = -returncode if returncode < 0 else returncode - 128
        if number == signal.SIGKILL and _now() - self._began < _JUST_AFTER_SECONDS:
            return procfs.kills_for_ram() > self._kills_for_ram
        return returncode != 0 and number not in _HARMLESS_SIGNALS


def _spent_by(stats: Mapping[int, procfs.Stat]) -> procfs.CoreTime:
    running = waiting = 0.0
    for pid, stat in stats.items():
        main_thread = procfs.core_time_of(pid)
        running += max(stat.cpu_seconds, main_thread.running)
        waiting += main_thread.waiting
    return procfs.CoreTime(running, waiting)


def _now() -> float:
    """Return the time on the clock by which /proc dates a process's start."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
