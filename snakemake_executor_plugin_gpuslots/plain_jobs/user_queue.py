"""A user's queue, as a command sees it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from ..model.messages import SILENT
from ..processes.nesting import END_FILE
from ..settings.table import Options
from . import runner_lock
from .database import FILE
from .store import Store, folder_for

if TYPE_CHECKING:
    from .queue_front_end import QueueFrontEnd


class UserQueue:
    """Its store is made on first use, so a command that only looks asks first whether it `exists`."""

    def __init__(self, options: Options) -> None:
        self.folder = folder_for(options.lock_dir)
        self._options = options

    @property
    def exists(self) -> bool:
        return os.path.isabs(self.folder) and os.path.exists(f"{self.folder}/{FILE}")

    @cached_property
    def store(self) -> Store:
        return Store(self.folder)

    def runners_notes(self) -> runner_lock.Notes | None:
        """Return None if no runner serves the queue."""
        return runner_lock.read_notes(self.folder) if self.exists else None

    def enclosing_job(self) -> tuple[int, int] | tuple[None, None]:
        """Return the id and the attempt of the job that we run in, if it is one of this queue."""
        folder, _, name = os.environ.get(END_FILE, "").rpartition("/running/")
        number, _, attempt = name.partition(".")
        return (int(number), int(attempt)) if folder == self.folder else (None, None)

    def ensure_runner(self) -> bool:
        return runner_lock.ensure_runner(self.folder, self._options.lock_dir)

    def fold_in_ends(self) -> None:
        """Record what has become of the jobs whose runner has gone."""
        if not self.exists or self.runners_notes() or self.store.why_read_only:
            return
        if self.store.select("state = 'running'"):
            with self.as_runner() as front_end:
                if front_end:
                    front_end.catch_up()

    @contextmanager
    def as_runner(self) -> Iterator["QueueFrontEnd | None"]:
        """Take the runner's place, without starting any job. This gives None if somebody has the lock."""
        from ..broker.broker import Broker  # Few commands need the engine, which is slow to import.
        from .queue_front_end import QueueFrontEnd

        last_id = self.store.last_id
        lock = runner_lock.take(self.folder)
        if lock is None:
            yield None
            return
        try:
            yield QueueFrontEnd(self.store, Broker(self._options, SILENT), starts_jobs=False)
        finally:
            os.close(lock)
        if self.store.last_id > last_id:  # A `submit` has taken us for a runner.
            self.ensure_runner()
