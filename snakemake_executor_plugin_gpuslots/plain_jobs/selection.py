"""Which submitted jobs a user means."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from ..model.arguments import script_of
from ..model.errors import Refusal
from ..model.text import some_of
from .store import Store
from .submission import Submission, Submitted


def ids_in(words: Sequence[str]) -> list[range] | None:
    """Read words such as `2`, `5-9` and `2,5-9`. Return None unless there are some, and all are such."""
    parts = [part for word in words for part in word.rstrip(",").split(",")]
    found = [re.fullmatch(r"([0-9]{1,15})(?:-([0-9]{1,15}))?", part) for part in parts]
    ranges = [range(int(own[1]), int(own[2] or own[1]) + 1) for own in found if own]
    return ranges if parts and len(ranges) == len(parts) else None


def as_ranges(numbers: Iterable[int]) -> str:
    """Write ids like `2, 5-9`."""
    stretches = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    lists = [[number for _, number in own] for _, own in stretches]
    return some_of([f"{ids[0]}-{ids[-1]}" if ids[1:] else str(ids[0]) for ids in lists])


def select(
    store: Store, words: Sequence[str], directory: str | None, failed: bool = False, ended_too: bool = True
) -> tuple[list[Submitted], list[Submitted]]:
    """Return the jobs that are meant, and those that match but are not in `directory` or below.

    Ids name any job. Unless `ended_too` is set, words name only failed or unfinished ones.
    """
    if ranges := ids_in(words):
        return [job for job in by_ids(store, ranges) if job.has_failed or not failed], []
    if failed:
        jobs = store.select("state IN ('failed', 'interrupted')")
    else:
        jobs = store.all() if ended_too else store.unfinished()
    if words:
        matches = _matcher(words)
        jobs = [job for job in jobs if matches(job.submission)]
    here = [job for job in jobs if job.submission.is_below(directory)]
    return here, [job for job in jobs if not job.submission.is_below(directory)]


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


def jobs_of_scripts(store: Store, jobs: Iterable[Submitted]) -> list[Submitted]:
    """Return the jobs that those with --gpus 0 have submitted, with the ones that these have, and so on."""
    found: dict[int, Submitted] = {}
    parents = list(jobs)
    for parent in parents:
        children = [] if parent.submission.request else store.submitted_by(parent.id)
        parents += [child for child in children if child.id not in found]
        found |= {child.id: child for child in children}
    return list(found.values())


def _matcher(words: Sequence[str]) -> Callable[[Submission], bool]:
    from ..model.steering import Selection  # It is slow to import, and a plain `gpuslots jobs` has no words.

    selection = Selection.of(words)

    def matches(asked: Submission) -> bool:
        known_as = {**asked.options, "program": script_of(asked.command)}
        return selection.text == asked.name or selection.matches(asked.name, known_as, is_command=True)

    return matches
