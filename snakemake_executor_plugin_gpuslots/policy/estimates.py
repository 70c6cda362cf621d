"""What past jobs tell of the next one: its duration, and how much of a card it needs."""

import math
from collections import defaultdict, deque
from dataclasses import replace
from fractions import Fraction
from statistics import median

from .outcome import Outcome
from .request import Request

RECENT = 100  # jobs of a rule that count, so that estimates follow a rule that changes
BUSY_PERCENT = 50  # two jobs above this would only slow each other
MAX_GUESSED = 16  # jobs on one card


def with_headroom(peak_mib: int) -> int:
    """Sampling misses short spikes, and the next job may be a little larger."""
    return math.ceil(peak_mib * 1.1) + 256


def jobs_that_fit(utilisation: float) -> int:
    """How many jobs of this utilisation one card can compute for."""
    return 1 if utilisation > BUSY_PERCENT else min(MAX_GUESSED, int(100 / max(utilisation, 1)))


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
        self._memory: defaultdict[str, _Recent] = defaultdict(_Recent)
        self._utilisation: defaultdict[str, _Recent] = defaultdict(_Recent)

        self._lessons, self._news = 0, False

    def has_news(self) -> bool:
        """Whether it is worth walking the DAG to rank anew: a rule is new, or what we know has doubled."""
        news, self._news = self._news, False
        return news

    def learn(self, job: Outcome) -> None:
        if job.out_of_memory and job.shared and job.booked_mib:
            self._memory[job.rule].add(max(job.booked_mib, job.peak_mib or 0) * 1.25)
        if job.exit_code != 0 or job.seconds is None:
            return
        self._lessons += 1
        self._news |= self._lessons.bit_count() == 1 or not self._seconds[job.rule].values
        self._of_job[job.label] = job.seconds
        self._seconds[job.rule].add(job.seconds)
        if job.runtime:
            self._scale[job.rule].add(job.seconds / job.runtime)
            self._scale[None].add(job.seconds / job.runtime)
        if job.peak_mib:
            self._memory[job.rule].add(job.peak_mib)
        # Neighbours take turns on a card, so only a job that ran alone shows what it would use.
        if job.utilisation is not None and not job.shared:
            self._utilisation[job.rule].add(job.utilisation)

    def seconds(self, rule: str, label: str, runtime: float | None) -> float | None:
        """The job's last time, else its `runtime` scaled as past ones proved to be, else its rule's time."""
        if label in self._of_job:
            return self._of_job[label]
        if runtime:
            return min(runtime * (self._scale[rule].median or self._scale[None].median or 60), 1e9)
        return self._seconds[rule].median

    def guess(self, rule: str, request: Request) -> Request:
        """A share for a job that declared none, or the whole card while we can't tell."""
        peaks = self._memory[rule].values
        jobs = jobs_that_fit(self._utilisation[rule].median or 0)
        if not peaks or jobs == 1:
            return request
        # Slots stand for compute here, so a job takes as many as it keeps busy.
        return replace(
            request, share=Fraction(1, jobs), memory_mib=with_headroom(int(max(peaks))), guessed=True
        )
