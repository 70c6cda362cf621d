"""Where a run's time went."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from ..estimates.estimator import Estimates
from ..history.file import PastRun
from ..model.failure import STOPPED_BY_US, Failure
from ..model.job import Outcome
from ..model.terms import Terms
from ..model.text import megabytes
from ..model.waiting import WaitCause
from .advice import advise, peak_ram_mb, sharing_in_words
from .versions import Versions, different_code


@dataclass
class RuleSummary:
    """The fields are the keys of the report's JSON."""

    name: str
    gpus: int
    jobs: int  # This counts attempts.
    failures: int  # This counts attempts, and interrupted ones too.
    unfinished: int
    jobs_done: int
    jobs_failed: int
    jobs_interrupted: int
    run_seconds: float
    wait_seconds: float
    peak_memory_mb: int | None
    utilisation: float | None
    peak_ram_mb: int | None
    resources: str | None = None  # This is a line to paste.
    advice: str | None = None  # It says why there is that line, or none.
    sharing: str | None = None  # It says what came of sharing GPUs.


@dataclass(frozen=True)
class Summary:
    seconds: float
    gpu_seconds_used: float
    gpu_seconds_idle: float  # This run did not use them, though others may have.
    waits: dict[str, float]  # These are of the jobs that started and could wait for other runs.
    rules: list[RuleSummary]
    terms: Terms
    versions: Versions  # Only the rules whose jobs ran different code are here.


def span(job: Outcome, until: float) -> tuple[float, float]:
    return job.started, max(job.started, until) if job.seconds is None else job.started + job.seconds


def result(job: Outcome) -> str:
    if job.failure in STOPPED_BY_US:
        return str(job.failure)
    if job.failure or job.succeeded:
        return "failed" if job.failure else "done"
    return "unfinished" if job.gpus or job.log else "never started"


def has_waited_for_others(job: Outcome) -> bool:
    """A job without GPUs or RAM waits only for its own run's cores, as under any executor."""
    return bool(job.gpus) or WaitCause.RAM in job.waits


def waits_of(jobs: Iterable[Outcome]) -> dict[str, float]:
    """Return the seconds that these jobs waited, by cause."""
    return _summed(job.waits for job in jobs)


def waited_for(jobs: Iterable[Outcome]) -> dict[str, float]:
    """Return the seconds by the user who held the GPUs, or by the job that they were kept for."""
    return _summed(job.waited_for for job in jobs)


def _summed(tables: Iterable[dict[str, float]]) -> dict[str, float]:
    """Sum the seconds for each name, and put the greatest first."""
    totals: defaultdict[str, float] = defaultdict(float)
    for table in tables:
        for name, seconds in table.items():
            totals[name] += seconds
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def gpu_time(run: PastRun) -> tuple[float, float, float]:
    """Return the run's seconds, and the GPU-seconds that it used and left idle."""
    by_gpu: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    for job in run.jobs:
        for gpu in job.gpus:
            by_gpu[gpu].append(span(job, run.until))
    seconds = max(0, run.until - run.begin.started)
    used = sum(map(_covered, by_gpu.values()))
    gpus = min(len(run.begin.gpus) or len(by_gpu), run.begin.max_gpus or math.inf)
    return seconds, used, max(0, gpus * seconds - used)


def summarise(run: PastRun, earlier: Sequence[PastRun] = ()) -> Summary:
    estimates = Estimates()
    rules = []
    for past in [*earlier, run]:
        if past.folder == run.folder:  # Each batch has its own history.
            estimates.learn_run(past.jobs, past.begin)
    estimates.update(to_come=run.jobs)
    for figures, jobs in by_value(run).values():
        if figures.gpus:
            sharing = estimates.of(figures.name).sharing
            figures.resources, figures.advice = advise(jobs, run.begin, sharing)
            figures.sharing = sharing_in_words(jobs, sharing)
        rules.append(figures)
    rules.sort(key=lambda rule: (not rule.gpus, -rule.run_seconds))
    waits = waits_of(filter(has_waited_for_others, run.jobs))
    return Summary(*gpu_time(run), waits, rules, run.begin.terms, different_code(run, earlier))


def by_value(
    run: PastRun, wildcard: str | None = None
) -> dict[tuple[str, str | None], tuple[RuleSummary, list[Outcome]]]:
    """Return the figures and the attempts of each rule, apart for each value of the wildcard."""
    groups: defaultdict[tuple[str, str | None], list[Outcome]] = defaultdict(list)
    results: defaultdict[tuple[str, str | None], Counter[str]] = defaultdict(Counter)
    for job in run.jobs:
        groups[job.rule, job.wildcards.get(wildcard or "")].append(job)
    for job in run.last_attempts:
        results[job.rule, job.wildcards.get(wildcard or "")][result(job)] += 1
    return {key: (_of_rule(key[0], jobs, results[key], run), jobs) for key, jobs in groups.items()}


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """Jobs that share a GPU count once."""
    total = 0.0
    reached = -math.inf
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _of_rule(name: str, jobs: list[Outcome], results: Counter[str], run: PastRun) -> RuleSummary:
    peak = max((job.peak_mib for job in jobs if job.peak_mib is not None), default=None)
    loads = [job.utilisation for job in jobs if job.utilisation is not None]
    gpus = max(len(job.gpus) for job in jobs)
    return RuleSummary(
        name,
        gpus,
        len(jobs),
        sum(job.seconds is not None and job.failure not in (None, Failure.REQUEUED) for job in jobs),
        sum(job.seconds is None for job in jobs),
        results["done"],
        results["failed"] + results["cancelled"],
        results["interrupted"] + results["requeued"],
        sum(end - start for start, end in (span(job, run.until) for job in jobs)),
        sum(sum(job.waits.values()) for job in jobs),
        None if peak is None else megabytes(peak),
        round(fmean(loads), 1) if loads else None,
        peak_ram_mb(jobs),
    )
