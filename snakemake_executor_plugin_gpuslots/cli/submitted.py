"""What the commands share that look at the queue of submitted jobs, or steer it."""

from collections.abc import Iterable, Sequence

from ..model.arguments import script_of
from ..model.errors import Refusal
from ..model.job import State
from ..model.steering import Selection
from ..model.text import counted, plain, some_of
from ..plain_jobs import orphans, presence
from ..plain_jobs.store import Store, exists, folder_for
from ..plain_jobs.submission import Submitted
from ..settings.table import Options

NO_RUNNER = "no runner is serving the queue; `gpuslots wait` or `gpuslots submit` starts one"
_MAX_DIGITS = 15


def are_numbers(words: Sequence[str]) -> bool:
    return all(word.isascii() and word.isdecimal() and len(word) <= _MAX_DIGITS for word in words)


class OwnQueue:
    """It is made only when something is to be stored in it."""

    def __init__(self, options: Options) -> None:
        self.folder = folder_for(options.lock_dir)
        self._lock_dir = options.lock_dir
        self._store: Store | None = None

    @property
    def exists(self) -> bool:
        return exists(self.folder)

    @property
    def store(self) -> Store:
        self._store = self._store or Store(self.folder)
        return self._store

    @property
    def runner(self) -> presence.Presence | None:
        return presence.of_runner(self.folder) if self.exists else None

    def ensure_runner(self) -> bool:
        return presence.ensure_runner(self.folder, self._lock_dir)

    def jobs(self, unfinished_only: bool = False) -> list[Submitted]:
        if not self.exists:
            return []
        return self.as_they_stand(self.store.unfinished() if unfinished_only else self.store.all())

    def as_they_stand(self, jobs: list[Submitted]) -> list[Submitted]:
        return jobs if self.runner else [orphans.as_it_stands(job, self.store) for job in jobs]

    def find(self, number: int) -> Submitted | None:
        return self.store.find(number) if self.exists else None

    def by_ids(self, words: Sequence[str]) -> list[Submitted]:
        jobs = []
        for word in dict.fromkeys(words):
            job = self.find(int(word)) if are_numbers([word]) else None
            if not job:
                raise Refusal(
                    f"you have no submitted job '{plain(word)}'. `gpuslots jobs --all` lists the ids."
                )
            jobs.append(job)
        return self.as_they_stand(jobs)

    def named(self, words: Sequence[str], ended_too: bool = False) -> list[Submitted]:
        """By their ids, or by their label, program and options."""
        if are_numbers(words):
            return self.by_ids(words)
        selection = Selection.of(words)
        jobs = [job for job in self.jobs(unfinished_only=not ended_too) if _matches(job, selection)]
        if not jobs:
            which = "" if ended_too else " that runs or waits"
            raise Refusal(
                f"no submitted job{which} matches '{plain(selection.text)}'. Give its id from `gpuslots "
                f"jobs`. For a workflow or a batch, you have no live run here: see `gpuslots status`."
            )
        return jobs

    def reasons(self, jobs: Iterable[Submitted]) -> dict[int, str]:
        """Why each of those that wait does, by id."""
        waiting = (job for job in jobs if job.state is State.WAITING)
        if not (runner := self.runner):
            return {job.id: NO_RUNNER for job in waiting}
        otherwise = runner.reasons.get("", "the runner has yet to look at it")
        return {job.id: runner.reasons.get(presence.kind_of(job.submission), otherwise) for job in waiting}

    def pass_on_wishes(self, jobs: Iterable[Submitted]) -> None:
        """Where no runner will."""
        if not self.runner:
            for job in filter(None, (self.store.find(job.id) for job in jobs)):
                orphans.pass_on_wish(job, self.store)


def tell(verb: str, jobs: Sequence[Submitted], noun: str = "job", more: str = "") -> None:
    if jobs:
        names = [f"{job.id} ({job.submission.name})" for job in jobs]
        print(f"{verb} {counted(len(jobs), noun)}{more}: {some_of(names)}.")


def in_state(jobs: Iterable[Submitted], state: State) -> list[Submitted]:
    return [job for job in jobs if job.state is state]


def _matches(job: Submitted, selection: Selection) -> bool:
    asked = job.submission
    if selection.text == asked.name:
        return True
    known_as = {**asked.options, "program": script_of(asked.command)}
    return selection.matches(asked.name, known_as, is_command=True)
