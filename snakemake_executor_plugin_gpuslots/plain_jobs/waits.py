"""Which jobs a plain `gpuslots wait` means for each caller, as the store's table `waits` has it.

A job has a row for each process that was above its `submit` or `requeue`. That row gets the number of an
answer once a `wait` of that caller has reported the job.
"""

from collections.abc import Iterable, Mapping

from ..processes import callers
from .store import Store
from .submission import Submitted


def note_as_ours(store: Store, numbers: Iterable[int]) -> None:
    """Record that the processes above us have submitted or requeued these jobs."""
    ancestors = callers.ancestors()
    with store.database.transaction():
        for number in numbers:
            for name in ancestors:
                store.database.execute("REPLACE INTO waits VALUES (?, ?, 1, NULL, NULL)", number, name)


def forget(store: Store, numbers: Iterable[int]) -> None:
    """Remove the rows of these jobs."""
    for number in numbers:
        store.database.execute("DELETE FROM waits WHERE job = ?", number)


def forget_cleaned(store: Store) -> None:
    """Of a cleaned job that was not done, keep only what another script's `wait` has yet to hear."""
    cleaned = "DELETE FROM waits WHERE job NOT IN (SELECT id FROM jobs)"
    with store.database.transaction():
        store.database.execute(f"{cleaned} AND answer NOT NULL")
        for name in callers.ancestors():
            store.database.execute(f"{cleaned} AND caller = ?", name)


def unreported(store: Store) -> list[Submitted]:
    """Return the jobs that no `wait` has reported as they are now."""
    return store.select("NOT EXISTS (SELECT 1 FROM waits WHERE job = id AND waits.revision = jobs.revision)")


class Caller:
    """The shell or program that has called this `gpuslots wait`."""

    def __init__(self, store: Store) -> None:
        self._database = store.database
        for pid in callers.possible_callers():
            self._name = callers.name_of(pid)
            self.has_submitted = bool(self._jobs("is_its_own LIMIT 1"))
            if self.has_submitted:
                break
        self.is_at_a_prompt = callers.is_at_a_prompt(pid)

    def new_jobs(self) -> list[int]:
        return self._jobs("answer IS NULL")

    def last_answer(self) -> list[int]:
        return self._jobs("answer = ?", self._number_of_last_answer())

    def note_answer(self, revisions: Mapping[int, int | None]) -> None:
        """Record that we have reported these jobs, each at this revision."""
        with self._database.transaction():
            answer = self._number_of_last_answer() + 1
            for number, revision in revisions.items():
                self._database.execute(
                    "INSERT INTO waits VALUES (?1, ?2, 0, ?3, ?4) "
                    "ON CONFLICT (job, caller) DO UPDATE SET answer = ?3, revision = ?4",
                    *(number, self._name, answer, revision),
                )

    def _number_of_last_answer(self) -> int:
        return int(self._database.value("SELECT max(answer) FROM waits WHERE caller = ?", self._name) or 0)

    def _jobs(self, condition: str, *values: object) -> list[int]:
        query = f"SELECT job FROM waits WHERE caller = ? AND {condition}"
        return [number for (number,) in self._database.execute(query, self._name, *values)]
