"""A queue's SQLite file, with errors in plain words."""

import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ..model.errors import Refusal
from ..model.text import plain
from ..processes import procfs

FILE = "jobs.sqlite"
_TRY_SECONDS = 0.2
_BUSY_SECONDS = 30


class StoreError(Refusal):
    """The store cannot be used, perhaps only for a moment."""


class Damaged(StoreError):
    """The store is damaged, and waiting will not mend it."""

    def __init__(self, folder: str, why: str) -> None:
        super().__init__(
            f"the store of your queue is damaged ({plain(why)}). Move {plain(folder)}/{FILE} away, and "
            "submit the jobs that were waiting again. Running jobs go on, and the logs are beside it."
        )


class Database:
    """A connection to the store. One thread at a time may use it, and its methods raise StoreError."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._path = f"{folder}/{FILE}"
        if not os.path.isabs(folder):
            raise StoreError(
                "you have no home directory for a queue. Set XDG_STATE_HOME to a folder of yours."
            )
        with self._explaining():
            os.makedirs(folder, 0o700, exist_ok=True)
            with suppress(FileExistsError):  # To close the file once SQLite has it would drop SQLite's locks.
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
            self._file = os.stat(self._path)
            self._connection = _connect(self._path)
        self.execute("PRAGMA journal_mode = TRUNCATE")  # The journal's deletion would not be synced.

    def is_in_place(self) -> bool:
        """A file that has been moved away must not be used, since a new one has its journal's name."""
        with suppress(OSError):
            return os.path.samestat(self._file, os.stat(self._path))
        return False

    def stamp(self) -> int:
        """Return a number that changes when the file does. It costs much less than a query."""
        try:
            return os.stat(self._path).st_mtime_ns
        except OSError:
            return 0

    def work_on_a_copy(self) -> None:
        """From now on, changes are made in memory only."""
        with self._explaining():
            copy = _connect(":memory:")
            self._connection.backup(copy)
            self._connection = copy

    def execute(self, query: str, *values: object) -> list[Any]:
        deadline = time.monotonic() + _BUSY_SECONDS
        with self._explaining(), ExitStack() as afterwards:
            while True:
                try:
                    return self._connection.execute(query, values).fetchall()
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                        raise
                self._resume_paused_holders(afterwards)

    def value(self, query: str, *values: object) -> Any:
        rows = self.execute(query, *values)
        return rows[0][0] if rows else None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make all changes or none. Inside another transaction, this is a part of that one."""
        if self._connection.in_transaction:
            yield
            return
        self.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.execute("COMMIT")
        finally:
            with suppress(sqlite3.Error):
                self._connection.rollback()

    def _resume_paused_holders(self, afterwards: ExitStack) -> None:
        """A command that is paused while it has the lock, as by Ctrl-Z, goes on until it has let go."""
        import signal  # It would slow every command's start.

        holders = re.findall(rb" (\d+) \w+:\w+:%d " % self._file.st_ino, procfs.read("locks"))
        paused = [pid for pid in map(int, holders) if procfs.state_of(pid) == "T"]
        procfs.send(paused, signal.SIGCONT)
        afterwards.callback(procfs.send, paused, signal.SIGSTOP)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            raise StoreError(
                f"cannot use your queue in {plain(self._folder)}: {getattr(error, 'strerror', error)}. "
                "Check that the disk has room, or set XDG_STATE_HOME to a folder of yours on a local disk."
            ) from None
        except sqlite3.DatabaseError as error:
            raise Damaged(self._folder, str(error)) from None


def _connect(path: str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, _TRY_SECONDS, isolation_level=None, check_same_thread=False)
    connection.execute("PRAGMA secure_delete = ON")  # Jobs' variables hold secrets.
    connection.text_factory = lambda data: data.decode(errors="replace")
    return connection
