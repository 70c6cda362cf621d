"""The report as one page: lays out the timeline for page.html."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from jinja2 import Environment, PackageLoader

from ..history.file import PastRun
from ..model.job import Outcome
from ..model.text import duration, plain, size
from . import words
from .summary import Summary, result, span
from .table import job_rows

_STEPS = 1000  # The curve of waiting jobs has so many steps.
_TICK_SECONDS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400)


@dataclass(frozen=True)
class Bar:
    job: Outcome
    row: int
    left: float  # This and the next two are in percent of the run.
    width: float
    waited: float
    mark: str
    details: str


@dataclass(frozen=True)
class Track:
    name: str
    bars: list[Bar]
    cpu: bool = False

    @property
    def rows(self) -> int:
        return 1 + max((bar.row for bar in self.bars), default=0)


def page(run: PastRun, summary: Summary) -> str:
    seconds = summary.seconds or 1
    by_gpu: defaultdict[str, list[Outcome]] = defaultdict(list, {gpu.label: [] for gpu in run.begin.gpus})
    for job in sorted(run.jobs, key=lambda job: job.started):
        for gpu in job.gpus or [""]:
            by_gpu[gpu].append(job)
    lanes = [
        Track(f"GPU {plain(gpu)}" if gpu else "CPU", list(_bars(jobs, run, seconds)), not gpu)
        for gpu, jobs in by_gpu.items()
    ]
    waiting = _waiting(run, seconds)
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    environment.filters["plain"] = plain
    return environment.get_template("page.html").render(
        words=words,
        run=run,
        summary=summary,
        lanes=sorted(lanes, key=lambda lane: lane.cpu),
        numbers={rule.name: number for number, rule in enumerate(summary.rules)},
        ticks=_ticks(seconds),
        waiting=waiting,
        jobs=job_rows(run),
        duration=duration,
    )


def _bars(jobs: list[Outcome], run: PastRun, seconds: float) -> Iterator[Bar]:
    """Each job takes the lowest row that is free, so that jobs which share a GPU stack."""
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for job in jobs:
        start, end = span(job, run.until)
        while busy and busy[0][0] <= start + 0.002:  # Times are rounded to milliseconds.
            heapq.heappush(free, heapq.heappop(busy)[1])
        row = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (end, row))
        left, width, waited = (
            round(100 * value / seconds, 4)
            for value in (start - run.begin.started, end - start, sum(job.waits.values()))
        )
        mark = {"done": "", "failed": "failed"}.get(result(job), "unfinished")
        yield Bar(job, row, left, width, waited, mark, _details(job, end - start))


def _details(job: Outcome, seconds: float) -> str:
    facts = [words.what_happened(job), f"ran {duration(seconds)}"]
    if job.waits:
        cause = max(job.waits, key=job.waits.__getitem__)
        facts.append(f"waited {duration(sum(job.waits.values()))} ({words.reason(cause)})")
    if job.peak_mib is not None:
        facts.append(f"peak {size(job.peak_mib)}")
    if job.utilisation is not None:
        facts.append(f"utilisation {job.utilisation:.0f}%")
    return f"{job.label}: {'; '.join(facts)}"


def _waiting(run: PastRun, seconds: float) -> list[int]:
    """Count the GPU jobs that wait, at even steps through the run."""
    changes = [0] * (_STEPS + 1)
    for job in [*(job for job in run.jobs if job.gpus), *run.unstarted]:
        for moment, change in ((job.started - sum(job.waits.values()), 1), (job.started, -1)):
            changes[min(_STEPS, max(0, round((moment - run.begin.started) / seconds * _STEPS)))] += change
    return list(accumulate(changes))


def _ticks(seconds: float) -> list[tuple[float, str]]:
    step = next((s for s in _TICK_SECONDS if seconds / s <= 8), 86400 * math.ceil(seconds / 86400 / 8))
    unit, name = (3600, "h") if step >= 3600 else (60, "min") if step >= 60 else (1, "s")
    moments = (number * step for number in range(math.ceil(seconds * 0.95 / step)))
    return [(round(100 * moment / seconds, 3), f"{moment / unit:g} {name}") for moment in moments]
