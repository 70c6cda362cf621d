"""The history file: JSON Lines, appended to by any number of runs. docs/internals.md describes it."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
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
from ..model.run import Run
from ..model.stored import Real, fields_of, from_json, to_json

FOLDER = Path(".snakemake/gpuslots")  # of a workflow, in its working directory
_CLOCK_OFFSET = time.time() - time.monotonic()
MAX_BYTES = 12 * 2**20  # for each of the two files
_BATCHES = "batches"
_CURRENT = "history.jsonl"
_OLDER = "history.older.jsonl"


class Entry(Struct, frozen=True, omit_defaults=True):
    """Exactly one of the optional parts is there."""

    run: str
    begin: RunStart | None = None
    job: Outcome | None = None  # a GPU job has two lines: at its start, and at its end
    unstarted: Outcome | None = None  # `started` is when it left the queue
    notice: Notice | None = None
    end: Real | None = None


@dataclass(frozen=True)
class PastRun:
    """All entries of one run."""

    begin: RunStart
    jobs: list[Outcome]  # every attempt
    unstarted: list[Outcome]
    until: float
    state: str  # "ended", "running" or "killed"
    notices: Sequence[Notice] = ()
    id: str = ""
    folder: Path | None = None  # of its history
    live: Run | None = None  # what it says of itself, if it still runs

    @property
    def other_host(self) -> str | None:
        """Where it has not ended as far as we can tell, if that is not here."""
        return self.begin.host if self.state == "running" and _is_elsewhere(self.begin) else None

    @cached_property
    def last_attempts(self) -> list[Outcome]:
        """One for each job. A retry that was left waiting does not hide the failure before it."""
        cancelled = [job for job in self.unstarted if job.cause == Failure.CANCELLED]
        in_order = [*self.unstarted, *sorted(self.jobs, key=attrgetter("started")), *cancelled]
        return list({job.label: job for job in in_order}.values())


def wall_time() -> float:
    """The time of day, but free of any step that the clock has made since this process began."""
    return time.monotonic() + _CLOCK_OFFSET


class History:
    """The two files in one folder."""

    def __init__(self, folder: Path, messages: Messages, is_private: bool = False) -> None:
        self.folder = folder
        self._mode = 0o700 if is_private else 0o777
        self._warn = messages.warn

    def append(self, *lines: Entry) -> None:
        data = b"".join(to_json(fields_of(line)) for line in lines)
        path = self.folder / _CURRENT
        if not data:
            return
        try:
            self.folder.mkdir(self._mode, parents=True, exist_ok=True)
            with open(path, "a+b", buffering=0) as file:
                length = file.tell()
                # A torn last line must not take ours with it. One write, so that other runs' stay apart.
                torn = length and os.pread(file.fileno(), 1, length - 1) != b"\n"
                file.write(b"\n" + data if torn else data)
                if length > MAX_BYTES and path.stat().st_size > MAX_BYTES:
                    path.replace(self.folder / _OLDER)
        except OSError as error:
            self._warn(
                f"cannot write {path} ({error.strerror}). Jobs go on, but teach us nothing for next time."
            )

    def size(self) -> int:
        """It changes with every entry."""
        with suppress(OSError):
            return (self.folder / _CURRENT).stat().st_size
        return 0

    def read(self) -> Iterator[Entry]:
        """Oldest first. Whatever cannot be understood is skipped."""
        for name in (_OLDER, _CURRENT):
            with suppress(OSError), open(self.folder / name, "rb") as file:
                yield from filter(None, (from_json(text, Entry) for text in file))

    def runs(self, now: float) -> list[PastRun]:
        """Those that had a job, in the order in which they began."""
        runs: dict[str, list[Entry]] = {}
        for line in self.read():
            runs.setdefault(line.run, []).append(line)
        return [
            _past_run(own, now, self.folder)
            for own in runs.values()
            if any(line.job or line.unstarted for line in own)
        ]


def of_batch(outdir: str, messages: Messages) -> History:
    """Each batch has its own, which only its user can read: it holds the commands."""
    key = hashlib.sha256(os.fsencode(os.path.realpath(outdir))).hexdigest()[:16]
    return History(Path.cwd() / FOLDER / _BATCHES / f"{os.geteuid()}-{key}", messages, is_private=True)


def histories_in(directory: Path, messages: Messages) -> list[History]:
    """That of its workflow, and those of its batches."""
    folder = directory / FOLDER
    return [History(own, messages) for own in [folder, *sorted(folder.glob(f"{_BATCHES}/*"))]]


def runs_in(directory: Path, messages: Messages) -> list[PastRun]:
    """In the order in which they began."""
    runs = (run for history in histories_in(directory, messages) for run in history.runs(time.time()))
    return sorted(runs, key=attrgetter("begin.started"))


def _past_run(entries: list[Entry], now: float, folder: Path) -> PastRun:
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
        same = abs(process.create_time() - (run.pid_started or 0)) < 2  # else its PID was used again
        return same and process.status() != psutil.STATUS_ZOMBIE
    return False
