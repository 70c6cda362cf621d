"""What past jobs tell of the next one: its duration, and how much of a GPU it needs."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from fractions import Fraction
from statistics import median

from msgspec.structs import replace

from ..model.job import Job, Outcome
from ..model.request import Request

RECENT = 100  # jobs of a rule that count, so that estimates follow a rule that changes
BUSY_PERCENT = 50  # two jobs above this would only slow each other
MAX_GUESSED = 16  # jobs on one GPU


def share_for(jobs: Iterable[Outcome]) -> tuple[int | None, int]:
    """What a job like these should book, for `auto` and for the report's advice alike.

    That is its memory, if any was measured, and how many such jobs one GPU can compute for.
    """
    peaks, loads = [], []
    for job in jobs:
        if job.out_of_memory and job.shared and job.booked_mib and not job.squeezed_by:
            peaks.append(max(job.booked_mib, job.peak_mib or 0) * 1.25)
        elif job.succeeded:
            peaks += [job.peak_mib] if job.peak_mib else []
            loads += [] if job.utilisation is None else [(job.shared, job.utilisation)]
    # Neighbours take turns on a GPU, so jobs that ran alone tell best how much they compute.
    load = median([percent for shared, percent in loads if not shared] or [p for _, p in loads] or [0])
    together = 1 if load > BUSY_PERCENT else min(MAX_GUESSED, int(100 / max(load, 1)))
    # Sampling misses short spikes, and the next job may be a little larger.
    return math.ceil(int(max(peaks)) * 1.1) + 256 if peaks else None, together


class _Recent:
    def __init__(self) -> None:
        self.values: deque[float] = deque(maxlen=RECENT)
        self._median: float | None = None

    def add(self, value: float) -> None:
        self.values.append(value)
        self._median = None

    @property
    def median(self) -> float | None:
        if self._median is None and self.values:
            self._median = median(self.values)
        return self._median


class Estimates:
    def __init__(self) -> None:
        self._of_job: dict[str, float] = {}
        self._seconds: defaultdict[str, _Recent] = defaultdict(_Recent)
        # Real seconds for each declared minute, by rule and (under None) over all rules.
        self._scale: defaultdict[str | None, _Recent] = defaultdict(_Recent)
        self._of_rule: defaultdict[str, deque[Outcome]] = defaultdict(lambda: deque(maxlen=RECENT))
        self._lessons, self._news = 0, False

    def has_news(self) -> bool:
        """Whether it is worth walking the DAG to rank anew: a rule is new, or what we know has doubled."""
        news, self._news = self._news, False
        return news

    def learn(self, job: Outcome) -> None:
        if job.peak_mib or job.out_of_memory:
            self._of_rule[job.rule].append(job)
        if not job.succeeded or job.seconds is None:
            return
        self._lessons += 1
        self._news |= self._lessons.bit_count() == 1 or not self._seconds[job.rule].values
        self._of_job[job.label] = job.seconds
        self._seconds[job.rule].add(job.seconds)
        if job.runtime:
            self._scale[job.rule].add(job.seconds / job.runtime)
            self._scale[None].add(job.seconds / job.runtime)

    def seconds(self, job: Job) -> float | None:
        """The job's last time, else its `runtime` scaled as past ones proved to be, else its rule's time."""
        if job.label in self._of_job:
            return self._of_job[job.label]
        if job.runtime:
            return min(job.runtime * (self._scale[job.rule].median or self._scale[None].median or 60), 1e9)
        return self._seconds[job.rule].median

    def guess(self, rule: str, request: Request) -> Request:
        """A share for a job that declared none, or the whole GPU while we can't tell."""
        mib, together = share_for(self._of_rule[rule])
        if mib is None or together == 1:
            return request
        # Slots stand for compute here, so a job takes as many as it keeps busy.
        return replace(request, share=Fraction(1, together), memory_mib=mib, guessed=True)
