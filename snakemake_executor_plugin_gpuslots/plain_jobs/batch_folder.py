"""A batch's folder: which of its jobs are done, and who is at work in it. docs/internals.md describes it."""

import fcntl
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from msgspec import Struct
from msgspec.structs import replace

from ..history.file import History
from ..ledger.locks import try_lock
from ..model.digests import digest
from ..model.errors import Refusal
from ..model.stored import fields_of, from_json, to_json
from ..model.text import plain
from ..processes.end_file import EndFile
from ..processes.nesting import set_by_a_lease
from ..processes.orphan import fold_in
from ..recipes import Recipe
from .snakemake_records import SnakemakeRecords

_EARLIER_START_SECONDS = 2
_SET_BY_THE_SHELL = ("PWD", "OLDPWD", "SHLVL", "_")


class _Entry(Struct, omit_defaults=True):
    """A line of the record. A job's last one counts."""

    name: str
    is_open: bool = False  # The job's marker or result is not to be trusted.
    # These are digests. Version 0.3 stored only the first two, so None counts as unchanged.
    command: str = ""
    prologue: str = ""
    arguments: str | None = None
    variables: dict[str, str] | None = None  # Each is under the variable's name.


class BatchFolder:
    """A job is done if its output is there, and nothing speaks against it. Threads may each work on a job."""

    def __init__(
        self,
        recipe: Recipe,
        history: History,
        assignments: Mapping[str, str],
        has_results: bool,
        follows_command: bool,
    ) -> None:
        """With `has_results` the jobs write their outputs, and otherwise we write a marker for each.

        With `follows_command`, a change of the command makes every job run again.
        """
        self.history = history
        self._assignments = dict(assignments)
        self.end_files = os.path.abspath(f"{recipe.outdir}/.gpuslots/running")
        self.path = recipe.outdir
        self._recipe = recipe
        self._has_results = has_results
        self._signature = recipe.signature(None) if follows_command else None
        self._command = _digest(self._signature or "")
        self._prologue = _digest(recipe.prologue)
        self._private = Path(self.path, ".gpuslots")
        self._entries: dict[str, _Entry] = {}
        self._read_bytes = 0
        self._snakemake = SnakemakeRecords()
        self._lock = threading.Lock()
        self.refresh()

    def output(self, name: str) -> str:
        return os.path.normpath(
            f"{self.path}/{name}.json" if self._has_results else f"{self.path}/done/{name}"
        )

    def refresh(self) -> None:
        """Take in what other calls have done."""
        with self._lock, suppress(OSError), open(self._private / "record.jsonl", "rb") as file:
            file.seek(self._read_bytes)
            lines = [line for line in file if line.endswith(b"\n")]
            self._read_bytes += sum(map(len, lines))
            self._entries |= {entry.name: entry for line in lines if (entry := from_json(line, _Entry))}

    def is_done(self, name: str) -> bool:
        entry = self._entries.get(name)
        if self._has_ended_well_alone(name):
            return entry is not None and entry.command == self._command
        if not self._has_output(name) or (entry and entry.is_open):
            return False
        if record := self._snakemake.of(self.output(name)):
            return not record.incomplete and record.has_signature(self._signature)
        return entry is None or entry.command == self._command

    def what_has_changed(self, name: str) -> str | None:
        """Name what is different now from when a job that is done ran."""
        if record := self._snakemake.of(self.output(name)):
            return None if record.has_prologue(self._recipe.prologue) else "the prologue"
        then = self._entries.get(name)
        if not then:
            return None
        now = self._entry(name)
        if then.prologue != now.prologue:
            return "the prologue"
        if then.arguments not in (None, now.arguments):
            return "the list of arguments"
        changed = then.variables.items() ^ (now.variables or {}).items() if then.variables is not None else ()
        return f"the variable {min(changed)[0]}" if changed else None

    def save(self, piped: bytes) -> str:
        """Keep the lines that were piped in for a later call, and return their file's path."""
        os.makedirs(self.path, exist_ok=True)
        self._private.mkdir(0o700, exist_ok=True)
        path = self._private / f"piped-{digest(piped, 16)}"
        path.write_bytes(piped)
        return str(path)

    # For a call that has entered

    def reopen(self, names: list[str]) -> None:
        """Mark these jobs as not done. We do all at once, or an interrupted --force would leave some."""
        if self._has_results:
            self._append(_Entry(name, is_open=True) for name in names)
        for name in names:
            self._end_file(name).remove()
            if not self._has_results:
                Path(self.output(name)).unlink(missing_ok=True)

    def settle_earlier_starts(self, names: Iterable[str]) -> None:
        """Record the ends of the jobs that a killed call has left running."""
        if not fold_in(self.end_files, self.history):
            return
        for name in filter(self._has_ended_alone, names):
            if self._has_ended_well_alone(name):
                self._close(replace(self._entries[name], is_open=False), is_done=True)
            self._end_file(name).remove()

    def await_earlier_start(self, name: str) -> bool:
        """Return False if a job's earlier start is still alive. As a rule its lease has held ours back."""
        end_file = self._end_file(name)
        deadline = time.monotonic() + _EARLIER_START_SECONDS
        while end_file.is_alive():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        self.refresh()
        if os.path.exists(end_file.path):
            self.settle_earlier_starts([name])
            end_file.remove()
        return True

    def begin(self, name: str) -> EndFile:
        output = Path(self.output(name))
        self._append([replace(self._entry(name), is_open=self._has_results)])
        output.parent.mkdir(parents=True, exist_ok=True)
        output.unlink(missing_ok=True)
        self._snakemake.forget(str(output))
        end_file = self._end_file(name)
        end_file.create()
        return end_file

    def end(self, name: str, exited_well: bool) -> None:
        lacks_result = self._has_results and not self._has_output(name)
        self._close(self._entry(name), exited_well and not lacks_result)
        if exited_well and lacks_result:
            raise Refusal(f"its result {plain(self.output(name))} is missing or empty")

    @contextmanager
    def entered(self, is_shared: bool) -> Iterator[None]:
        """Sweeps that are piped in share their folder, and keep out of each other's way job by job."""
        visit = self._private / "calls" / f"{os.getpid()}.{_start_of(os.getpid())}.{os.uname().nodename}"
        try:
            os.makedirs(self.path, exist_ok=True)
            self._private.mkdir(0o700, exist_ok=True)
            for folder in ("running", "calls"):
                (self._private / folder).mkdir(exist_ok=True)
            if not self._has_results:
                Path(self.path, "done").mkdir(0o700, exist_ok=True)  # A table's names hold its cells.
            lock = os.open(os.path.join(self.path, ".lock"), os.O_RDWR | os.O_CREAT, 0o666)
            visit.touch()
        except OSError as error:
            raise Refusal(
                f"cannot write to {plain(self.path)}: {error.strerror}. Give --outdir another folder."
            ) from None
        dead: list[Path] = []
        try:
            dead = self._require_room(visit, lock, is_shared)
            self.refresh()
            yield
        finally:
            os.close(lock)
            # While a killed call's jobs may run, other hosts must go on seeing that it was here.
            has_orphans = any(EndFile(str(path)).is_alive() for path in self._private.glob("running/*"))
            for path in [visit] if has_orphans else [visit, *dead]:
                path.unlink(missing_ok=True)

    def _require_room(self, ours: Path, lock: int, is_shared: bool) -> list[Path]:
        """Refuse to work beside another call, and return those of this host that were killed.

        We go by names too, since a lock may not reach other hosts, or may not work at all.
        """
        dead = []
        is_taken = False
        for visit in set(ours.parent.glob("[0-9]*.*.*")) - {ours}:
            pid, started, host = visit.name.split(".", 2)
            if host != os.uname().nodename:
                raise Refusal(
                    f"this batch was started on host {plain(host)}, where it or its jobs may still run. Call "
                    f"it there. If that host is gone, delete {plain(str(visit))} and call it again."
                )
            if _start_of(int(pid)) == started:
                is_taken = not is_shared
            else:
                dead.append(visit)
        with suppress(OSError):
            is_taken |= not try_lock(lock, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX)
        if is_taken:
            raise Refusal(
                f"a batch is running in {plain(self.path)} already. If you have added jobs, call it again "
                "when it has ended: that runs only the new ones."
            )
        return dead

    def _entry(self, name: str) -> _Entry:
        """A line's or a row's name changes with its arguments, so only a job list's need a digest."""
        work = self._recipe.work_of(name)
        values = {own: os.environ[own] for own in work.variables if own in os.environ and not _is_ours(own)}
        variables = {own: _digest(f"{name} {value}") for own, value in (values | self._assignments).items()}
        arguments = _digest(work.arguments) if self._has_results else ""
        return _Entry(name, False, self._command, self._prologue, arguments, variables)

    def _close(self, entry: _Entry, is_done: bool) -> None:
        output = Path(self.output(entry.name))
        if not is_done:
            output.unlink(missing_ok=True)
        elif not self._has_results:
            output.touch()
        if self._has_results:
            self._append([entry])

    def _has_output(self, name: str) -> bool:
        with suppress(OSError):
            return os.stat(self.output(name)).st_size > 0 or not self._has_results
        return False

    def _has_ended_well_alone(self, name: str) -> bool:
        ending = self._end_file(name).ending() if self._has_ended_alone(name) else None
        return bool(ending and ending.succeeded) and (not self._has_results or self._has_output(name))

    def _has_ended_alone(self, name: str) -> bool:
        """Tell whether a job has ended after the call that started it was killed."""
        if name not in self._entries:
            return False
        end_file = self._end_file(name)
        return os.path.exists(end_file.path) and not end_file.is_alive()

    def _end_file(self, name: str) -> EndFile:
        return EndFile(f"{self.end_files}/{_digest(name)}")

    def _append(self, entries: Iterable[_Entry]) -> None:
        new = list(entries)
        with self._lock, open(self._private / "record.jsonl", "ab") as file:
            # We write once, and begin with a line break in case the last line was torn.
            file.write(b"\n" + b"".join(to_json(fields_of(entry)) for entry in new))
            self._entries |= {entry.name: entry for entry in new}


def _is_ours(variable: str) -> bool:
    """A job gets its own value of these, whatever they are in our environment."""
    return variable in set_by_a_lease() or variable in _SET_BY_THE_SHELL or variable.startswith("GPUSLOTS_")


def _digest(text: str) -> str:
    return digest(text, 16) if text else ""


def _start_of(pid: int) -> str | None:
    """Return a process's start time, which tells it from a later one that has its PID."""
    with suppress(psutil.Error, OverflowError):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return str(round(100 * (process.create_time() - psutil.boot_time())))
    return None
