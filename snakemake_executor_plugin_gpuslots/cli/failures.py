"""Groups the failures of submitted jobs, so that many crashes on one bug take one line."""

import re
from collections import defaultdict
from collections.abc import Iterable

from ..model.state import State
from ..model.text import counted
from ..plain_jobs.selection import as_ranges
from ..plain_jobs.submission import Submitted

_MAX_GROUPS = 10


def by_error(jobs: Iterable[Submitted]) -> list[str]:
    """Return a line for each error. Errors that differ only in numbers count as one."""
    groups = defaultdict(list)
    for job in jobs:
        if job.state is State.FAILED and job.error:
            groups[re.sub(r"[0-9]+", "0", job.error)].append(job)
    largest = sorted(groups.values(), key=len, reverse=True)
    lines = [
        f"{counted(len(own), 'job')} ({as_ranges(job.id for job in own)}) ended with: {own[-1].error}"
        for own in largest
    ]
    more = [f"And {counted(len(lines) - _MAX_GROUPS, 'other error')}."] if lines[_MAX_GROUPS:] else []
    return lines[:_MAX_GROUPS] + more
