"""Submitted jobs' failures, grouped so that many crashes on one bug take one line."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

from ..model.job import State
from ..model.text import counted, some_of
from ..plain_jobs.submission import Submitted

_MAX_GROUPS = 10


def by_error(jobs: Iterable[Submitted]) -> list[str]:
    """Return a line for each error. Errors that differ only in numbers count as one."""
    groups = defaultdict(list)
    for job in jobs:
        if job.state is State.FAILED and job.error:
            groups[re.sub(r"[0-9]+", "0", job.error)].append(job)
    largest = sorted(groups.values(), key=len, reverse=True)
    lines = [f"{counted(len(own), 'job')} ({as_ranges(own)}) ended with: {own[-1].error}" for own in largest]
    more = [f"And {counted(len(lines) - _MAX_GROUPS, 'other error')}."] if lines[_MAX_GROUPS:] else []
    return lines[:_MAX_GROUPS] + more


def as_ranges(jobs: Iterable[Submitted]) -> str:
    """Write their ids like `2, 5-9`."""
    numbered = enumerate(sorted(job.id for job in jobs))
    stretches = [
        [number for _, number in own] for _, own in groupby(numbered, lambda pair: pair[1] - pair[0])
    ]
    return some_of([f"{ids[0]}-{ids[-1]}" if ids[1:] else str(ids[0]) for ids in stretches])
