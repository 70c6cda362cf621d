"""Where a run's time went."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from ..model.job import Failure, Outcome
from ..model.text import megabytes
from .advice import advise
from .file import PastRun


@dataclass(frozen=True)
class RuleSummary:
    """The fields are the keys of the report's JSON."""

    name: str
    gpus: int
    jobs: int  # attempts
    failures: int  # attempts, interrupted ones too
    unfinished: int
    jobs_done: int
    jobs_failed: int
    jobs_interrupted: int
    run_seconds: float
    wait_seconds: float
    peak_memory_mb: int | None
    utilisation: float | None
    resources: str | None  # a line to paste
    advice: str | None  # why that line, or why none


@dataclass(frozen=True)
class Summary:
    seconds: float
    gpu_seconds_used: float
    gpu_seconds_idle: float  # as far as this run goes: others may have used them
    waits: dict[str, float]  # of the GPU jobs that started
    rules: list[RuleSummary]


def span(job: Outcome, until: float) -> tuple[float, float]:
    return job.started, max(job.started, until) if job.seconds is None else job.started + job.seconds


def result(job: Outcome) -> str:
    if job.failure in (Failure.INTERRUPTED, Failure.CANCELLED):
        return str(job.failure)
    if job.failure or job.succeeded:
        return "failed" if job.failure else "done"
    return "unfinished" if job.gpus else "never started"


def waits_of(jobs: Iterable[Outcome]) -> dict[str, float]:
    """Seconds by cause."""
    return _summed(job.waits for job in jobs)


def waited_for(jobs: Iterable[Outcome]) -> dict[str, float]:
    """Seconds by the user who held the GPUs, or the job that they were kept for."""
    return _summed(job.waited_for for job in jobs)


def _summed(tables: Iterable[dict[str, float]]) -> dict[str, float]:
    """The greatest first."""
    totals: defaultdict[str, float] = defaultdict(float)
    for table in tables:
        for name, seconds in table.items():
            totals[name] += seconds
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def summarise(run: PastRun) -> Summary:
    by_rule: defaultdict[str, list[Outcome]] = defaultdict(list)
    by_gpu: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for job in run.jobs:
        by_rule[job.rule].append(job)
        for gpu in job.gpus:
            by_gpu[gpu].append(span(job, run.until))
    seconds, used = max(0, run.until - run.begin.started), sum(map(_covered, by_gpu.values()))
    gpus = min(len(run.begin.gpus) or len(by_gpu), run.begin.max_gpus or math.inf)
    results = Counter((job.rule, result(job)) for job in run.last_attempts)
    rules = [_of_rule(name, own, results, run) for name, own in by_rule.items()]
    rules.sort(key=lambda rule: (not rule.gpus, -rule.run_seconds))
    waits = waits_of(job for job in run.jobs if job.gpus)
    return Summary(seconds, used, max(0, gpus * seconds - used), waits, rules)


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """Jobs that share a GPU count once."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _of_rule(name: str, jobs: list[Outcome], results: Counter[tuple[str, str]], run: PastRun) -> RuleSummary:
    peak = max((job.peak_mib for job in jobs if job.peak_mib is not None), default=None)
    loads = [job.utilisation for job in jobs if job.utilisation is not None]
    gpus = max(len(job.gpus) for job in jobs)
    return RuleSummary(
        name,
        gpus,
        len(jobs),
        sum(job.seconds is not None and job.exit_code != 0 for job in jobs),
        sum(job.seconds is None for job in jobs),
        results[name, "done"],
        results[name, "failed"] + results[name, "cancelled"],
        results[name, "interrupted"],
        sum(end - start for start, end in (span(job, run.until) for job in jobs)),
        sum(sum(job.waits.values()) for job in jobs),
        None if peak is None else megabytes(peak),
        round(fmean(loads), 1) if loads else None,
        *(advise(jobs, run.begin) if gpus else (None, None)),
    )
