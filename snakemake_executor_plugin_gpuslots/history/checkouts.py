"""Finds out, beside the running jobs, which commit each had at its start."""

import threading
import time
from collections import defaultdict

from ..model.origin import Checkout, CheckoutSeen
from .file import Entry, History
from .git import Git, Look, Repository, checkout_at

_PAUSE_FACTOR = 50  # Between two looks we pause so many times as long as one takes, for 2% of a core.
_BURST_SECONDS = 4  # After a quiet time, this much of the pauses is left out.
_LONGEST_PAUSE = 30  # seconds
_LAST_LOOK_SECONDS = 2  # A run's end waits this long for git.


class Checkouts:
    """Git runs in a thread of its own, and one look serves all the jobs that have started since the last."""

    def __init__(self, history: History, run: str) -> None:
        self._history = history
        self._run = run
        self._git = Git()
        self._repositories: dict[str, Repository] = {}  # The keys are directories.
        self._looks: dict[Repository, Look] = {}
        self._starts: dict[str, list[tuple[float, float]]] = {}  # These await a look, by their directory.
        self._lock = threading.Lock()
        self._has_work = threading.Event()
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def expect(self, directory: str) -> None:
        """A look before a job starts lets us tell its code even if that changes just afterwards."""
        self._add(directory, [])

    def note_start(self, directory: str, started: float) -> None:
        """Files are dated by the clock as it is now, which may have stepped since our process began."""
        self._add(directory, [(started, time.time())])

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._is_closing.set()
        self._has_work.set()
        self._thread.join(_LAST_LOOK_SECONDS)
        self._git.close()

    def _add(self, directory: str, starts: list[tuple[float, float]]) -> None:
        with self._lock:
            self._starts.setdefault(directory, []).extend(starts)
        self._has_work.set()

    def _serve(self) -> None:
        is_last = False
        due = 0.0
        while not is_last:
            self._has_work.wait()
            self._has_work.clear()
            is_last = self._is_closing.is_set()
            with self._lock:
                starts = self._starts
                self._starts = {}
            began = time.monotonic()
            for directory, own in starts.items():
                self._look(directory, own)
            took = time.monotonic() - began
            due = max(due, began - _BURST_SECONDS) + min(_LONGEST_PAUSE, _PAUSE_FACTOR * took)
            self._is_closing.wait(due - time.monotonic())

    def _look(self, directory: str, starts: list[tuple[float, float]]) -> None:
        repository = self._repositories.pop(directory, None) or self._git.repository_of(directory)
        if not (repository and (look := self._git.look_at(repository))):
            return
        self._repositories[directory] = repository
        seen: defaultdict[Checkout, list[float]] = defaultdict(list)
        for started, moment in starts:
            if checkout := checkout_at(moment, self._looks.get(repository), look):
                seen[checkout].append(started)
        self._looks[repository] = look
        self._history.append(*(Entry(self._run, seen=CheckoutSeen(*pair)) for pair in seen.items()))
