"""The store of a user's submitted jobs, for one host and one ledger. docs/internals.md describes it.

Any command may add a job. Only the holder of the runner's lock changes one.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..model.job import State
from ..model.stored import converted, fields_of, to_json
from ..model.text import plain
from .database import FILE, Damaged, Database, StoreError
from .submission import Submission, Submitted

VERSION = 2
VARIABLES_SECONDS = 30 * 86400  # We keep a job's variables for this long after its end.
REPORTS = "CREATE TABLE reports (job INTEGER PRIMARY KEY, revision INTEGER NOT NULL)"
_SCHEMA = (
    """CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, revision INTEGER NOT NULL, state TEXT NOT NULL,
        submission BLOB NOT NULL, environment TEXT NOT NULL, priority INTEGER NOT NULL DEFAULT 0,
        attempts INTEGER NOT NULL DEFAULT 0, retries_spent INTEGER NOT NULL DEFAULT 0,
        started REAL, seconds REAL, gpus TEXT NOT NULL DEFAULT '', exit_code INTEGER, reason TEXT, ended REAL,
        submitted REAL, error TEXT, is_skipped INTEGER NOT NULL DEFAULT 0)""",
    "CREATE INDEX by_revision ON jobs (revision)",
    "CREATE TABLE environments (digest TEXT PRIMARY KEY, variables TEXT NOT NULL)",
    "CREATE TABLE queue (revision INTEGER NOT NULL, gpu_limit INTEGER)",
    "INSERT INTO queue VALUES (0, NULL)",
    REPORTS,
    f"PRAGMA user_version = {VERSION}",
)
_COLUMNS = ", ".join(Submitted._fields)

Changes = Mapping[int, Mapping[str, object]]  # new values of some columns, by the job's id


def folder_for(lock_dir: str) -> Path:
    """Homes are often shared between hosts, and only one host may open each store."""
    state_home = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state_home):
        state_home = os.path.expanduser("~/.local/state")
    ledger = hashlib.sha256(os.fsencode(os.path.realpath(lock_dir))).hexdigest()[:12]
    return Path(state_home, "gpuslots", f"{os.uname().nodename.replace('/', '_')}-{os.geteuid()}-{ledger}")


def run_id(folder: Path) -> str:
    """All runners of a queue have this id in the ledger, so that each counts the leases of the last."""
    return hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:24]


def exists(folder: Path) -> bool:
    return folder.is_absolute() and os.path.exists(folder / FILE)


class Store:
    """One thread at a time may use it. Its methods raise StoreError."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.database = Database(folder)
        self.why_read_only: str | None = None
        version = self.database.value("PRAGMA user_version")
        if version > VERSION:
            raise StoreError(
                f"your queue in {plain(str(folder))} was made by a newer gpuslots. "
                "Upgrade the one in this environment."
            )
        if version == 0:
            self._create()
        elif version < VERSION:
            from .migration import migrate  # It is needed once, and would slow every command's start.

            migrate(self)

    # Reading

    @property
    def limit(self) -> int | None:
        limit: int | None = self.database.value("SELECT gpu_limit FROM queue")
        return limit

    @property
    def revision(self) -> int:
        """Each change raises it."""
        return int(self.database.value("SELECT revision FROM queue"))

    @property
    def last_id(self) -> int:
        return int(self.database.value("SELECT max(id) FROM jobs") or 0)

    def all(self) -> list[Submitted]:
        return self.select("TRUE")

    def unfinished(self, after_id: int = 0) -> list[Submitted]:
        return self.select("ended IS NULL AND id > ?", after_id)

    def changed_since(self, revision: int) -> list[Submitted]:
        return self.select("id IN (SELECT id FROM jobs WHERE revision > ?)", revision)

    def find(self, number: int) -> Submitted | None:
        return next(iter(self.select("id = ?", number)), None)

    def select(self, condition: str, *values: object) -> list[Submitted]:
        rows = self.database.execute(f"SELECT {_COLUMNS} FROM jobs WHERE {condition} ORDER BY id", *values)
        return [self._job(row) for row in rows]

    def environment(self, job: Submitted) -> dict[str, str] | None:
        """Return None once its variables have been forgotten."""
        query = "SELECT variables FROM environments JOIN jobs ON digest = environment WHERE id = ?"
        variables = self.database.value(query, job.id)
        if variables is None:
            return None
        try:
            return dict(json.loads(variables))
        except (ValueError, TypeError):
            raise Damaged(self.folder, f"the variables of job {job.id} cannot be read") from None

    def log(self, number: int, submission: Submission) -> str:
        return submission.log or f"{self.folder}/logs/{number}.log"

    def end_file(self, number: int, attempt: int) -> str:
        return f"{self.folder}/running/{number}.{attempt}"

    # For any command

    def require_writable(self) -> None:
        if self.why_read_only:
            raise StoreError(self.why_read_only)

    def add(self, submission: Submission, environment: Mapping[str, str]) -> int:
        variables = json.dumps(environment)
        digest = hashlib.sha256(variables.encode()).hexdigest()
        self.require_writable()
        with self.database.transaction():
            self.database.execute("INSERT OR IGNORE INTO environments VALUES (?, ?)", digest, variables)
            self.database.execute(
                "INSERT INTO jobs (revision, state, submission, environment, submitted) "
                "VALUES (?, ?, ?, ?, ?)",
                *(self._next_revision(), State.WAITING, to_json(fields_of(submission)), digest, time.time()),
            )
            return int(self.database.value("SELECT last_insert_rowid()"))

    def unreported(self) -> list[Submitted]:
        return self.select("(id, revision) NOT IN (SELECT job, revision FROM reports)")

    def mark_as_reported(self, jobs: Iterable[Submitted]) -> None:
        """A job that is requeued gets a new revision, and so counts as unreported again."""
        with self.database.transaction():
            for job in jobs:
                self.database.execute("INSERT OR REPLACE INTO reports VALUES (?, ?)", job.id, job.revision)

    # For the holder of the runner's lock

    def change(self, changes: Changes) -> None:
        with self.database.transaction():
            self.update(changes)

    def update(self, changes: Changes) -> None:
        """Call it inside a transaction."""
        revision = self._next_revision()
        for number, values in changes.items():
            assignments = "".join(f", {name} = ?" for name in values)
            query = f"UPDATE jobs SET revision = ?{assignments} WHERE id = ?"
            self.database.execute(query, revision, *values.values(), number)

    def set_limit(self, limit: int | None) -> None:
        self.database.execute("UPDATE queue SET gpu_limit = ?", limit)

    def forget_old_variables(self) -> None:
        needed = "SELECT environment FROM jobs WHERE ended IS NULL OR ended > ?"
        self.database.execute(
            f"DELETE FROM environments WHERE digest NOT IN ({needed})", time.time() - VARIABLES_SECONDS
        )

    # The steps of the above

    def _create(self) -> None:
        with self.database.transaction():
            if self.database.value("PRAGMA user_version"):  # Another command was quicker.
                return
            for statement in _SCHEMA:
                self.database.execute(statement)
            # An earlier store may have left logs, which no new job should add to.
            paths = [*self.folder.glob("logs/*.log"), *self.folder.glob("running/*")]
            taken = (int(path.stem) for path in paths if path.stem.isdecimal())
            self.database.execute("INSERT INTO sqlite_sequence VALUES ('jobs', ?)", max(taken, default=0))

    def _next_revision(self) -> int:
        self.database.execute("UPDATE queue SET revision = revision + 1")
        return self.revision

    def _job(self, row: tuple[Any, ...]) -> Submitted:
        """SQLite takes any value in any column, so we check each against the type of its field."""
        stored: Any = Submitted(*row)
        try:
            gpus = stored.gpus.split(",") if stored.gpus else []
            submission = json.loads(stored.submission)
            fields = stored._replace(submission=submission, gpus=gpus, is_skipped=bool(stored.is_skipped))
            return converted(tuple(fields), Submitted)
        except (ValueError, TypeError, AttributeError):
            raise Damaged(self.folder, f"job {stored.id} cannot be read") from None
