"""The store of a user's submitted jobs, for one host and one ledger. docs/internals.md describes it.

Each change is one transaction, and gives its row a new revision. The runner follows those, so nothing that a
command has said depends on a runner hearing of it in time.
"""

import hashlib
import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..model.errors import Refusal
from ..model.job import State
from ..model.stored import fields_of, from_json, to_json
from ..model.text import plain
from .submission import End, Submission, Submitted, Wish

VERSION = 1
KEPT_SECONDS = 30 * 86400  # after its end
_FILE = "jobs.sqlite"
_BUSY_SECONDS = 30
_SCHEMA = (
    """CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, revision INTEGER NOT NULL, state TEXT NOT NULL,
        submission BLOB NOT NULL, environment TEXT NOT NULL, priority INTEGER NOT NULL DEFAULT 0, wish TEXT,
        attempts INTEGER NOT NULL DEFAULT 0, retries_spent INTEGER NOT NULL DEFAULT 0,
        started REAL, seconds REAL, gpus TEXT NOT NULL DEFAULT '', exit_code INTEGER, reason TEXT,
        ended REAL, reported INTEGER NOT NULL DEFAULT 0)""",
    "CREATE INDEX by_revision ON jobs (revision)",
    "CREATE TABLE environments (digest TEXT PRIMARY KEY, variables TEXT NOT NULL)",
    "CREATE TABLE queue (run TEXT NOT NULL, revision INTEGER NOT NULL, gpu_limit INTEGER)",
    f"PRAGMA user_version = {VERSION}",
)
_COLUMNS = ", ".join(Submitted._fields)
_STATES = frozenset(State)


class StoreError(Refusal):
    """The store cannot be used, perhaps only for a moment."""


def folder_for(lock_dir: str) -> Path:
    """Homes are often shared between hosts, and only one host may open each store."""
    state_home = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state_home):
        state_home = os.path.expanduser("~/.local/state")
    ledger = hashlib.sha256(os.fsencode(os.path.realpath(lock_dir))).hexdigest()[:12]
    return Path(state_home, "gpuslots", f"{os.uname().nodename.replace('/', '_')}-{os.geteuid()}-{ledger}")


def exists(folder: Path) -> bool:
    return folder.is_absolute() and os.path.exists(folder / _FILE)


class Store:
    """Any thread may use it. Its methods raise StoreError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = threading.RLock()
        if not folder.is_absolute():
            raise StoreError(
                "you have no home directory for a queue. Set XDG_STATE_HOME to a folder of yours."
            )
        with self._explaining():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            os.close(os.open(folder / _FILE, os.O_CREAT, 0o600))
            self._database = sqlite3.connect(
                folder / _FILE, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._database.execute("PRAGMA journal_mode = TRUNCATE")  # to delete it would not be synced
        if self._value("PRAGMA user_version") == 0:
            self._create()
        if self._value("PRAGMA user_version") > VERSION:
            raise StoreError(
                f"your queue in {plain(str(folder))} was made by a newer gpuslots. "
                "Upgrade the one in this environment."
            )

    # Reading

    @property
    def run(self) -> str:
        """The id that all of its runners have in the ledger, so that each counts the leases of the last."""
        return str(self._value("SELECT run FROM queue"))

    @property
    def limit(self) -> int | None:
        limit: int | None = self._value("SELECT gpu_limit FROM queue")
        return limit

    @property
    def revision(self) -> int:
        return int(self._value("SELECT revision FROM queue"))

    def all(self) -> list[Submitted]:
        return self._select("ended IS NULL OR ended > ?", time.time() - KEPT_SECONDS)

    def unfinished(self) -> list[Submitted]:
        return self._select("ended IS NULL")

    def has_unfinished(self) -> bool:
        return bool(self._value("SELECT EXISTS (SELECT 1 FROM jobs WHERE ended IS NULL)"))

    def unreported(self) -> list[Submitted]:
        return self._select("NOT reported AND (ended IS NULL OR ended > ?)", time.time() - KEPT_SECONDS)

    def changed_since(self, revision: int) -> list[Submitted]:
        return self._select("id IN (SELECT id FROM jobs WHERE revision > ?)", revision)

    def find(self, number: int) -> Submitted | None:
        return next(iter(self._select("id = ?", number)), None)

    def environment(self, job: Submitted) -> dict[str, str]:
        query = "SELECT variables FROM environments JOIN jobs ON digest = environment WHERE id = ?"
        try:
            return dict(json.loads(self._value(query, job.id)))
        except (ValueError, TypeError):
            raise self._damaged(f"job {job.id} has lost its variables") from None

    def log(self, number: int, submission: Submission) -> str:
        return submission.log or f"{self.folder}/logs/{number}.log"

    def trace(self, number: int, attempt: int) -> str:
        return f"{self.folder}/running/{number}.{attempt}"

    # For commands

    def add(self, submission: Submission, environment: Mapping[str, str]) -> int:
        variables = json.dumps(environment)
        digest = hashlib.sha256(variables.encode()).hexdigest()
        with self._changing() as revision:
            self._database.execute("INSERT OR IGNORE INTO environments VALUES (?, ?)", (digest, variables))
            cursor = self._database.execute(
                "INSERT INTO jobs (revision, state, submission, environment) VALUES (?, ?, ?, ?)",
                (revision, State.WAITING.value, to_json(fields_of(submission)), digest),
            )
        assert cursor.lastrowid
        return cursor.lastrowid

    def cancel(self, numbers: Iterable[int]) -> list[Submitted]:
        """Returns those that had not ended, as they were."""
        with self._changing() as revision:
            jobs = [job for job in self._fresh(numbers) if not job.state.is_final]
            for job in jobs:
                if job.state is State.WAITING:
                    self._update(job.id, revision, state=State.CANCELLED, ended=time.time(), reason=None)
                else:
                    is_second = job.wish in (Wish.CANCEL, Wish.KILL) and not job.submission.request
                    self._update(job.id, revision, wish=Wish.KILL if is_second else Wish.CANCEL)
        return jobs

    def requeue(self, numbers: Iterable[int]) -> list[Submitted]:
        """Returns them as they were."""
        with self._changing() as revision:
            jobs = self._fresh(numbers)
            for job in jobs:
                if job.state is State.RUNNING:
                    self._update(job.id, revision, wish=Wish.REQUEUE)
                elif job.state.is_final:
                    forgotten = dict.fromkeys(["ended", "reason", "exit_code", "seconds"])
                    self._update(
                        job.id, revision, state=State.WAITING, retries_spent=0, reported=0, **forgotten
                    )
        return jobs

    def prioritize(self, numbers: Iterable[int]) -> None:
        """Before all others, also those of earlier calls."""
        with self._changing() as revision:
            for number in numbers:
                self._update(number, revision, priority=revision)

    def set_limit(self, limit: int | None) -> None:
        with self._changing():
            self._database.execute("UPDATE queue SET gpu_limit = ?", (limit,))

    def mark_as_reported(self, jobs: Iterable[Submitted]) -> None:
        """Unless one has been requeued meanwhile."""
        with self._changing():
            pairs = [(job.id, job.revision) for job in jobs]
            self._database.executemany("UPDATE jobs SET reported = 1 WHERE id = ? AND revision = ?", pairs)

    # For the runner

    def start(self, job: Submitted, gpus: list[str]) -> bool:
        """False if it no longer waits."""
        with self._changing() as revision:
            now = self.find(job.id)
            if not now or (now.state, now.attempts) != (State.WAITING, job.attempts):
                return False
            self._update(
                job.id,
                revision,
                state=State.RUNNING,
                attempts=job.attempts + 1,
                started=time.time(),
                gpus=",".join(gpus),
                **dict.fromkeys(["reason", "exit_code", "seconds"]),
            )
        return True

    def finish(self, number: int, end: End) -> Submitted | None:
        """Returns the job as it is now, unless it had ended already."""
        with self._changing() as revision:
            job = self.find(number)
            if not job or job.state.is_final:
                return None
            end = as_wished(job, end)
            self._update(
                number,
                revision,
                state=end.state,
                reason=end.reason and plain(end.reason),
                exit_code=end.exit_code,
                seconds=end.seconds,
                retries_spent=job.retries_spent + (1 if end.spends_retry else 0),
                ended=time.time() if end.state.is_final else None,
                wish=None,
            )
            return self.find(number)

    def forget_old_jobs(self) -> None:
        old = self._select("ended <= ?", time.time() - KEPT_SECONDS)
        if not old:
            return
        for job in old:
            if not job.submission.log:
                with suppress(OSError):
                    os.unlink(self.log(job.id, job.submission))
        with self._changing():
            self._database.execute("PRAGMA secure_delete = ON")
            self._database.executemany("DELETE FROM jobs WHERE id = ? AND ended", [(job.id,) for job in old])
            self._database.execute(
                "DELETE FROM environments WHERE digest NOT IN (SELECT environment FROM jobs)"
            )

    # The steps of the above

    def _create(self) -> None:
        with self._transaction():
            if self._value("PRAGMA user_version"):  # another command was quicker
                return
            for name in ("logs", "running"):
                (self.folder / name).mkdir(exist_ok=True)
            for statement in _SCHEMA:
                self._database.execute(statement)
            self._database.execute("INSERT INTO queue VALUES (?, 0, NULL)", (os.urandom(12).hex(),))
            # An earlier store may have left logs, which no new job should add to.
            taken = (int(path.stem) for path in self.folder.glob("logs/*.log") if path.stem.isdecimal())
            self._database.execute("INSERT INTO sqlite_sequence VALUES ('jobs', ?)", (max(taken, default=0),))

    def _fresh(self, numbers: Iterable[int]) -> list[Submitted]:
        return list(filter(None, map(self.find, dict.fromkeys(numbers))))

    def _update(self, number: int, revision: int, **values: object) -> None:
        assignments = ", ".join(f"{name} = ?" for name in values)
        query = f"UPDATE jobs SET revision = ?, {assignments} WHERE id = ?"
        self._database.execute(query, (revision, *values.values(), number))

    def _select(self, condition: str, *values: object) -> list[Submitted]:
        with self._explaining():
            query = f"SELECT {_COLUMNS} FROM jobs WHERE {condition} ORDER BY id"
            rows = self._database.execute(query, values).fetchall()
        return [self._job(Submitted(*row)) for row in rows]

    def _job(self, stored: Any) -> Submitted:
        submission = from_json(stored.submission, Submission)
        if not submission or stored.state not in _STATES:
            raise self._damaged(f"job {stored.id} cannot be read")
        job: Submitted = stored._replace(
            state=State(stored.state),
            submission=submission,
            wish=stored.wish and Wish(stored.wish),
            gpus=stored.gpus.split(",") if stored.gpus else [],
        )
        return job

    def _value(self, query: str, *values: object) -> Any:
        with self._explaining():
            rows = self._database.execute(query, values).fetchall()
        return rows[0][0] if rows else None

    @contextmanager
    def _changing(self) -> Iterator[int]:
        """Gives the new revision."""
        with self._transaction():
            self._database.execute("UPDATE queue SET revision = revision + 1")
            yield self.revision

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._explaining(), self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (OSError, sqlite3.OperationalError) as error:
            raise StoreError(
                f"cannot use your queue in {plain(str(self.folder))}: {getattr(error, 'strerror', error)}. "
                "Check that the disk has room, or set XDG_STATE_HOME to a folder of yours on a local disk."
            ) from None
        except sqlite3.DatabaseError as error:
            raise self._damaged(str(error)) from None

    def _damaged(self, why: str) -> StoreError:
        return StoreError(
            f"the store of your queue is damaged ({why}). Move {plain(str(self.folder / _FILE))} away, and "
            "submit the jobs that were waiting again. Running jobs go on, and the logs are beside it."
        )


def as_wished(job: Submitted, end: End) -> End:
    """The user may have asked for something just as the attempt ended."""
    if job.wish is Wish.REQUEUE:
        return End(State.WAITING)
    if job.wish and end.state is not State.DONE:
        return end._replace(state=State.CANCELLED, reason=None)
    return end
