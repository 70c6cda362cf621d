"""The store of a user's submitted jobs, for one host and one ledger. docs/internals.md describes it.

Any command may add a job. Only the holder of the runner's lock changes or removes one.
"""

import json
import os
import time
from collections.abc import Collection, Mapping
from typing import Any

from ..model.digests import digest
from ..model.state import State
from ..model.text import plain
from ..processes.limits import Limits
from .database import Damaged, Database, StoreError
from .submission import Submission, Submitted

VERSION = 2
VARIABLES_SECONDS = 30 * 86400  # We keep a job's variables for this long after its end.
# A new store is made as version 1 was, and then gets what version 2 has added.
_VERSION_1 = (
    """CREATE TABLE jobs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, revision INTEGER NOT NULL, state TEXT NOT NULL,
        submission BLOB NOT NULL, environment TEXT NOT NULL, priority INTEGER NOT NULL DEFAULT 0,
        attempts INTEGER NOT NULL DEFAULT 0, retries_spent INTEGER NOT NULL DEFAULT 0,
        started REAL, seconds REAL, gpus TEXT NOT NULL DEFAULT '', exit_code INTEGER, reason TEXT, ended REAL
    )""",
    "CREATE INDEX by_revision ON jobs (revision)",
    "CREATE TABLE environments (digest TEXT PRIMARY KEY, variables TEXT NOT NULL)",
    "CREATE TABLE queue (revision INTEGER NOT NULL, gpu_limit INTEGER)",
    "INSERT INTO queue VALUES (0, NULL)",
)
ADDED_IN_VERSION_2 = (
    "ALTER TABLE jobs ADD COLUMN submitted REAL",
    "ALTER TABLE jobs ADD COLUMN error TEXT",
    "ALTER TABLE jobs ADD COLUMN is_skipped INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE jobs ADD COLUMN rewritten TEXT",
    "ALTER TABLE jobs ADD COLUMN parent INTEGER",
    "ALTER TABLE environments ADD COLUMN limits TEXT",
    "CREATE INDEX by_parent ON jobs (parent) WHERE parent NOT NULL",
    "CREATE TABLE inputs (job INTEGER PRIMARY KEY, data BLOB NOT NULL)",
    "CREATE TABLE checks (digest TEXT PRIMARY KEY, time REAL NOT NULL)",
    """CREATE TABLE files (
        path BLOB, job INTEGER, size INTEGER, digest TEXT, script TEXT, PRIMARY KEY (path, job)
    ) WITHOUT ROWID""",
    """CREATE TABLE waits (
        job INTEGER, caller TEXT, is_its_own INTEGER, answer INTEGER, revision INTEGER,
        PRIMARY KEY (job, caller)
    ) WITHOUT ROWID""",
    f"PRAGMA user_version = {VERSION}",
)
_COLUMNS = ", ".join(Submitted._fields)

Changes = Mapping[int, Mapping[str, object]]  # These are new values of some columns, by the job's id.


def folder_for(lock_dir: str) -> str:
    """Return the queue's folder. Homes are often shared, and only one host may open each store."""
    state_home = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state_home):
        state_home = os.path.expanduser("~/.local/state")
    ledger = digest(os.fsencode(os.path.realpath(lock_dir)), 12)
    name = f"{os.uname().nodename.replace('/', '_')}-{os.geteuid()}-{ledger}"
    return os.path.normpath(f"{state_home}/gpuslots/{name}")


def run_id(folder: str) -> str:
    """All runners of a queue have this id in the ledger, so that each counts the leases of the last."""
    return digest(os.fsencode(os.path.realpath(folder)), 24)


class Store:
    """The rows of a queue. One thread at a time may use it, and its methods raise StoreError."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.database = Database(folder)
        self.why_read_only: str | None = None
        version = self.database.value("PRAGMA user_version")
        if version > VERSION:
            raise StoreError(
                f"your queue in {plain(folder)} was made by a newer gpuslots. "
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
        """Return a number that each change of a job raises."""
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

    def submitted_by(self, number: int) -> list[Submitted]:
        return self.select("parent = ?", number)

    def find(self, number: int) -> Submitted | None:
        return next(iter(self.select("id = ?", number)), None)

    def select(self, condition: str, *values: object) -> list[Submitted]:
        rows = self.database.execute(f"SELECT {_COLUMNS} FROM jobs WHERE {condition} ORDER BY id", *values)
        return [self._job(row) for row in rows]

    def has_variables(self, job: Submitted) -> bool:
        return bool(self._of_environment("1", job))

    def variables(self, job: Submitted) -> dict[str, str]:
        """Return a job's variables, or nothing once they have been forgotten."""
        try:
            return dict(json.loads(self._of_environment("variables", job) or "{}"))
        except (ValueError, TypeError):
            raise Damaged(self.folder, f"the variables of job {job.id} cannot be read") from None

    def limits(self, job: Submitted) -> Limits | None:
        """Return None for a job that version 0.3 has stored."""
        stored = self._of_environment("limits", job)
        try:
            return Limits(*json.loads(stored)) if stored else None
        except (ValueError, TypeError):
            raise Damaged(self.folder, f"the limits of job {job.id} cannot be read") from None

    def input(self, job: Submitted) -> bytes | None:
        data: bytes | None = self.database.value("SELECT data FROM inputs WHERE job = ?", job.id)
        return data

    def log(self, number: int, submission: Submission) -> str:
        return submission.log or self.own_log(number)

    def own_log(self, number: int) -> str:
        return f"{self.folder}/logs/{number}.log"

    def end_file(self, number: int, attempt: int) -> str:
        return f"{self.folder}/running/{number}.{attempt}"

    # For any command

    def require_writable(self) -> None:
        if self.why_read_only:
            raise StoreError(self.why_read_only)

    def add(self, submission: Submission, variables: Mapping[str, str], data: bytes | None = None) -> int:
        """Store a job that has our limits, and has `data` for its stdin. Return its id."""
        environment = json.dumps(variables), json.dumps(Limits.ours())
        key = digest("".join(environment), 32)
        fields = {
            name: own for name, own in vars(submission).items() if own != getattr(Submission, name, ...)
        }
        execute = self.database.execute
        with self.database.transaction():
            execute("INSERT OR IGNORE INTO environments VALUES (?, ?, ?)", key, *environment)
            execute(
                "INSERT INTO jobs (revision, state, submission, environment, submitted, parent) "
                "VALUES (?, ?, ?, ?, ?, ?)",
                *(self._next_revision(), State.WAITING, json.dumps(fields), key, time.time()),
                submission.parent,
            )
            number = int(self.database.value("SELECT last_insert_rowid()"))
            if data:
                execute("INSERT INTO inputs VALUES (?, ?)", number, data)
        return number

    def last_check(self, question: str) -> float:
        """Tell when the driver last found no fault with a job that raised this question."""
        return float(self.database.value("SELECT time FROM checks WHERE digest = ?", question) or 0)

    def note_check(self, question: str) -> None:
        with self.database.transaction():
            self.database.execute("DELETE FROM checks WHERE time < ?", time.time() - 3600)
            self.database.execute("REPLACE INTO checks VALUES (?, ?)", question, time.time())

    # For the holder of the runner's lock

    def change(self, changes: Changes) -> None:
        with self.database.transaction():
            revision = self._next_revision()
            for number, values in changes.items():
                assignments = "".join(f", {name} = ?" for name in values)
                query = f"UPDATE jobs SET revision = ?{assignments} WHERE id = ?"
                self.database.execute(query, revision, *values.values(), number)

    def remove(self, numbers: Collection[int]) -> None:
        """Remove these jobs with all that only they need. Call it inside a transaction."""
        for number in numbers:
            self.database.execute("DELETE FROM jobs WHERE id = ?", number)
        for table in ("inputs", "files"):
            self.database.execute(f"DELETE FROM {table} WHERE job NOT IN (SELECT id FROM jobs)")
        self.forget_old_variables()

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
            for statement in (*_VERSION_1, *ADDED_IN_VERSION_2):
                self.database.execute(statement)
            # An earlier store may have left logs, to which no new job should add.
            folders = filter(os.path.isdir, (f"{self.folder}/logs", f"{self.folder}/running"))
            stems = (name.partition(".")[0] for folder in folders for name in os.listdir(folder))
            taken = max(map(int, filter(str.isdecimal, stems)), default=0)
            self.database.execute("INSERT INTO sqlite_sequence VALUES ('jobs', ?)", taken)

    def _next_revision(self) -> int:
        self.database.execute("UPDATE queue SET revision = revision + 1")
        return self.revision

    def _of_environment(self, column: str, job: Submitted) -> Any:
        query = f"SELECT {column} FROM environments JOIN jobs ON digest = environment WHERE id = ?"
        return self.database.value(query, job.id)

    def _job(self, row: tuple[Any, ...]) -> Submitted:
        """SQLite takes any value in any column, so we check each against the type of its field."""
        number, revision, state, text, *rest = row
        try:
            job = Submitted(number, revision, State(state), Submission(**json.loads(text)), *rest)
            asked = job.submission
            has_command = asked.command[0] and asked.program and asked.directory and asked.umask >= 0
            if has_command and all(map(isinstance, job, Submitted.__annotations__.values())):
                return job
        except (ValueError, TypeError, AttributeError, LookupError):
            pass
        raise Damaged(self.folder, f"job {number} cannot be read")
