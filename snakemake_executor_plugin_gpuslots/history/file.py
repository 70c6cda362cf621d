"""The history file: JSON Lines, to which any number of runs append. docs/internals.md describes it.

Only its user can read it, since it holds commands and the last lines of failed jobs.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path

import psutil
from msgspec import Struct

from ..model.failure import Failure
from ..model.job import Notice, Outcome, RunStart
from ..model.messages import Messages
from ..model.origin import CheckoutSeen
from ..model.run import Run
from ..model.stored import Real, fields_of, from_json, to_json

FOLDER = Path(".snakemake/gpuslots")  # A workflow has this in its working directory.
_CLOCK_OFFSET = time.time() - time.monotonic()
MAX_BYTES = 12 * 2**20  # The current file and the older one may each grow to this size.
_BATCHES = "batches"
_ARCHIVE = "archive"  # The older file moves here. Only `report FILE` and `report JOB` read it then.
_OLDER = ".older.jsonl"


class Entry(Struct, frozen=True, omit_defaults=True):
    """A line of the history. Exactly one of its optional parts is there."""

    run: str
    begin: RunStart | None = None
    job: Outcome | None = None  # A GPU job has one line at its start, and one at its end.
    unstarted: Outcome | None = None  # Its `started` is the time at which it left the queue.
    notice: Notice | None = None
    seen: CheckoutSeen | None = None
    end: Real | None = None


@dataclass(frozen=True)
class PastRun:
    """What the history has of one run."""

    begin: RunStart
    jobs: list[Outcome]  # Each attempt has one.
    unstarted: list[Outcome]
    until: float
    state: str  # This is "ended", "running" or "killed".
    notices: Sequence[Notice] = ()
    id: str = ""
    folder: Path | None = None  # Its history is in this folder.
    live: Run | None = None  # While it still runs, it says this of itself.

    @property
    def other_host(self) -> str | None:
        """Return the host on which it may still be running, unless that is this one."""
        return self.begin.host if self.state == "running" and _is_elsewhere(self.begin) else None

    @cached_property
    def last_attempts(self) -> list[Outcome]:
        """Return one attempt for each job. A retry that never started does not hide the failure before."""
        cancelled = [job for job in self.unstarted if job.cause == Failure.CANCELLED]
        in_order = [*self.unstarted, *sorted(self.jobs, key=attrgetter("started")), *cancelled]
        return list({job.label: job for job in in_order}.values())


def wall_time() -> float:
    """Return the time of day, but free of any step that the clock has made since this process began."""
    return time.monotonic() + _CLOCK_OFFSET


class History:
    """The history in one folder. Any thread may use it."""

    def __init__(self, folder: Path, messages: Messages) -> None:
        self.folder = folder
        self._warn = messages.warn

    def append(self, *lines: Entry) -> None:
        data = _as_bytes(lines)
        if not data:
            return
        path = self._current()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with open(path, "a+b", buffering=0, opener=_open_privately) as file:
                length = file.tell()
                # A torn last line must not spoil ours. We write once, so that other runs' lines stay apart.
                torn = length and os.pread(file.fileno(), 1, length - 1) != b"\n"
                file.write(b"\n" + data if torn else data)
                if length > MAX_BYTES and path.stat().st_size > MAX_BYTES:
                    self._rotate(path)
        except OSError as error:
            self._warn(
                f"cannot write {path} ({error.strerror}). Jobs go on, but teach us nothing for next time."
            )

    def keep_only(self, is_kept: Callable[[Entry], bool]) -> None:
        """Remove the other entries, or raise OSError. Nobody may append meanwhile."""
        for path in [*self._archived(), *self._files()]:
            draft = path.with_suffix(".draft")
            with open(draft, "wb", opener=_open_privately) as file:
                file.write(_as_bytes(filter(is_kept, _entries_in(path))))
            draft.replace(path)

    def size(self) -> int:
        """Return a number that changes with every entry."""
        with suppress(OSError):
            return self._current().stat().st_size
        return 0

    def read(self, of_all_time: Callable[[Outcome], bool] | None = None) -> list[Entry]:
        """Return the entries, the oldest first. Whatever cannot be understood is skipped.

        With `of_all_time`, the archive is read too, and only the jobs that it accepts are kept.
        """
        paths = [*self._archived(), *self._files()] if of_all_time else self._files()
        everything = (entry for path in paths for entry in _entries_in(path))
        entries = [own for own in everything if not (own.job and of_all_time) or of_all_time(own.job)]
        checkouts = {start: own.seen.checkout for own in entries if own.seen for start in own.seen.starts}
        for entry in entries:
            if entry.job and entry.job.origin:
                entry.job.origin.checkout = checkouts.get(entry.job.started)
        return entries

    def runs(self, now: float, of_all_time: Callable[[Outcome], bool] | None = None) -> list[PastRun]:
        """Return the runs that had a job, in the order in which they began."""
        runs: dict[str, list[Entry]] = {}
        for line in self.read(of_all_time):
            runs.setdefault(line.run, []).append(line)
        return [
            past_run(own, now, self.folder)
            for own in runs.values()
            if any(line.job or line.unstarted for line in own)
        ]

    def _current(self) -> Path:
        """In a directory that colleagues share, all but the first have their user id in the file's name."""
        path = self.folder / "history.jsonl"
        with suppress(OSError):
            if path.stat().st_uid != os.geteuid():
                return path.with_suffix(f".{os.geteuid()}.jsonl")
        return path

    def _rotate(self, path: Path) -> None:
        older = path.with_suffix(_OLDER)
        if older.exists():
            (self.folder / _ARCHIVE).mkdir(exist_ok=True)
            older.replace(self.folder / _ARCHIVE / f"{time.time_ns()}.{path.name}")
        path.replace(older)

    def _archived(self) -> list[Path]:
        with suppress(OSError):
            return sorted(self.folder.glob(f"{_ARCHIVE}/*.jsonl"))
        return []

    def _files(self) -> list[Path]:
        with suppress(OSError):
            return sorted(self.folder.glob("history*.jsonl"), key=lambda path: not path.match(f"*{_OLDER}"))
        return []


def of_batch(outdir: str, messages: Messages) -> History:
    """Return the history of the batch that has this folder. Each batch has its own."""
    key = hashlib.sha256(os.fsencode(os.path.realpath(outdir))).hexdigest()[:16]
    return History(Path.cwd() / FOLDER / _BATCHES / f"{os.geteuid()}-{key}", messages)


def histories_in(directory: Path, messages: Messages) -> list[History]:
    """Return the history of the directory's workflow, and those of its batches."""
    folder = directory / FOLDER
    return [History(own, messages) for own in [folder, *sorted(folder.glob(f"{_BATCHES}/*"))]]


def runs_in(directory: Path, messages: Messages) -> list[PastRun]:
    """Return the runs of a directory's workflow and batches, in the order in which they began."""
    runs = (run for history in histories_in(directory, messages) for run in history.runs(time.time()))
    return sorted(runs, key=attrgetter("begin.started"))


def past_run(entries: list[Entry], now: float, folder: Path) -> PastRun:
    jobs = _attempts(entries)
    unstarted = [entry.unstarted for entry in entries if entry.unstarted]
    notices = [entry.notice for entry in entries if entry.notice]
    begin = _begin(entries, jobs + unstarted)
    if ends := [entry.end for entry in entries if entry.end]:
        until = ends[-1]
        state = "ended"
    elif not _is_elsewhere(begin) and _still_runs(begin):
        until = now
        state = "running"
    else:
        until = max(job.started + (job.seconds or 0) for job in jobs + unstarted)
        state = "running" if _is_elsewhere(begin) else "killed"
    return PastRun(begin, jobs, unstarted, until, state, notices, entries[0].run, folder)


def _as_bytes(entries: Iterable[Entry]) -> bytes:
    return b"".join(to_json(fields_of(entry)) for entry in entries)


def _entries_in(path: Path) -> Iterator[Entry]:
    with suppress(OSError), open(path, "rb", opener=_open_privately) as file:
        yield from filter(None, (from_json(text, Entry) for text in file))


def _open_privately(path: str, flags: int) -> int:
    """A file that an earlier release has left open to others becomes private too."""
    fd = os.open(path, flags, 0o600)
    info = os.fstat(fd)
    if info.st_mode & 0o077 and info.st_uid == os.geteuid():
        with suppress(OSError):
            os.fchmod(fd, 0o600)
    return fd


def _attempts(entries: list[Entry]) -> list[Outcome]:
    """An attempt's later entry replaces its earlier one."""
    outcomes = (entry.job for entry in entries if entry.job)
    return list({(job.rule, *job.wildcards.items(), job.started): job for job in outcomes}.values())


def _begin(entries: list[Entry], jobs: list[Outcome]) -> RunStart:
    if begins := [entry.begin for entry in entries if entry.begin]:
        return begins[-1]
    # The opening entry of a very long run may have been rotated away.
    return RunStart(min(job.started for job in jobs), pid=0)


def _is_elsewhere(run: RunStart) -> bool:
    return run.host not in (None, os.uname().nodename)


def _still_runs(run: RunStart) -> bool:
    with suppress(psutil.Error, OverflowError):
        process = psutil.Process(run.pid)
        same = abs(process.create_time() - (run.pid_started or 0)) < 2  # Its PID may have been used again.
        return same and process.status() != psutil.STATUS_ZOMBIE
    return False
