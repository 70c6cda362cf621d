"""Which submitted jobs a user means."""

from pathlib import Path

from ..model.arguments import script_of
from ..model.errors import Refusal
from ..model.steering import Order, Selection, ids_in
from .store import Store
from .submission import Submitted


def select(store: Store, order: Order, ended_too: bool = False) -> tuple[list[Submitted], list[Submitted]]:
    """Return the jobs that an order means, and those that match it but are in another directory.

    Ids name any job. Words name only jobs that have not ended, or one slip would run a month's work again.
    """
    if ranges := ids_in(order.words):
        return [job for job in by_ids(store, ranges) if job.has_failed or not order.failed], []
    if order.failed:
        jobs = store.select("state IN ('failed', 'interrupted')")
    else:
        jobs = store.all() if ended_too else store.unfinished()
    selection = Selection.of(order.words)
    here: list[Submitted] = []
    elsewhere: list[Submitted] = []
    for job in jobs:
        if _matches(job, selection):
            (here if is_below(job, order.directory) else elsewhere).append(job)
    return here, elsewhere


def by_ids(store: Store, ranges: list[range]) -> list[Submitted]:
    """A range may have gaps, but must have some job."""
    jobs: dict[int, Submitted] = {}
    for ids in ranges:
        found = store.select("id >= ? AND id < ?", ids.start, ids.stop)
        if not found:
            raise no_such_job(ids)
        jobs |= {job.id: job for job in found}
    return list(jobs.values())


def no_such_job(ids: range) -> Refusal:
    text = f"{ids.start}" if len(ids) == 1 else f"{ids.start}-{ids.stop - 1}"
    return Refusal(f"you have no submitted job '{text}'. `gpuslots jobs --all` lists the ids.")


def is_below(job: Submitted, directory: str | None) -> bool:
    return directory is None or Path(job.submission.directory).is_relative_to(directory)


def _matches(job: Submitted, selection: Selection) -> bool:
    asked = job.submission
    if selection.text in ("", asked.name):
        return True
    known_as = {**asked.options, "program": script_of(asked.command)}
    return selection.matches(asked.name, known_as, is_command=True)
