"""Where a run's time went, and what to declare next time."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from ..model.job import Outcome, RunStart
from ..model.text import megabytes
from ..scheduling.estimates import share_for

ENOUGH_JOBS = 3  # to advise on


@dataclass(frozen=True)
class RuleSummary:
    name: str
    gpus: int
    jobs: int
    failures: int
    unfinished: int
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
    waits: dict[str, float]  # GPU jobs' seconds by cause, the greatest first
    rules: list[RuleSummary]


def span(job: Outcome, until: float) -> tuple[float, float]:
    return job.started, max(job.started, until) if job.seconds is None else job.started + job.seconds


def failed(job: Outcome) -> bool:
    return job.seconds is not None and job.exit_code != 0


def summarise(run: RunStart, jobs: Sequence[Outcome], until: float) -> Summary:
    by_rule: defaultdict[str, list[Outcome]] = defaultdict(list)
    by_gpu: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    waits: defaultdict[str, float] = defaultdict(float)
    for job in jobs:
        by_rule[job.rule].append(job)
        for gpu in job.gpus:
            by_gpu[gpu].append(span(job, until))
        for cause, seconds in job.waits.items() if job.gpus else ():
            waits[cause] += seconds
    seconds, used = max(0, until - run.started), sum(map(_covered, by_gpu.values()))
    gpus = min(len(run.gpus) or len(by_gpu), run.max_gpus or math.inf)
    smallest = min((gpu.memory_mib for gpu in run.gpus if gpu.memory_mib), default=None)
    rules = [_of_rule(name, own, until, smallest) for name, own in by_rule.items()]
    rules.sort(key=lambda rule: (not rule.gpus, -rule.run_seconds))
    return Summary(seconds, used, max(0, gpus * seconds - used), dict(Counter(waits).most_common()), rules)


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """Jobs that share a GPU count once."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def _of_rule(name: str, jobs: list[Outcome], until: float, gpu_mib: int | None) -> RuleSummary:
    peak = max((job.peak_mib for job in jobs if job.peak_mib is not None), default=None)
    loads = [job.utilisation for job in jobs if job.utilisation is not None]
    gpus = max(len(job.gpus) for job in jobs)
    resources, advice = _advice(jobs, gpus, gpu_mib) if gpus else (None, None)
    return RuleSummary(
        name,
        gpus,
        len(jobs),
        sum(map(failed, jobs)),
        sum(job.seconds is None for job in jobs),
        sum(end - start for start, end in (span(job, until) for job in jobs)),
        sum(sum(job.waits.values()) for job in jobs),
        None if peak is None else megabytes(peak),
        round(fmean(loads), 1) if loads else None,
        resources,
        advice,
    )


def _advice(jobs: list[Outcome], gpus: int, gpu_mib: int | None) -> tuple[str | None, str]:
    good = [job for job in jobs if job.exit_code == 0]
    done = {job.label for job in good}
    # Its peak is only how far such a job got.
    if starved := [job for job in jobs if job.out_of_memory and job.label not in done]:
        fix = (
            "Give it the GPU to itself" if starved[-1].shared else "It needs a smaller batch or a larger GPU"
        )
        return None, f"{starved[-1].label} ran out of memory, so its need is unknown. {fix}."
    if len(good) < ENOUGH_JOBS:
        return None, f"Advice needs {ENOUGH_JOBS} successful jobs; this rule has {len(good)}."

    def line(*sharing: str) -> str:
        minutes = math.ceil(max(job.seconds or 0 for job in good) * 1.25 / 60)
        return f"resources: {', '.join([f'gpu={gpus}', *sharing, f'runtime={max(minutes, 1)}'])}"

    need, by_compute = share_for(jobs)
    if need is None or sum(job.peak_mib is not None for job in good) < ENOUGH_JOBS:
        return line(), f"Advice on memory needs {ENOUGH_JOBS} jobs whose memory was measured."
    by_memory = (gpu_mib or need) // need
    if by_compute == 1:
        return line(), "It keeps a GPU busy, so sharing would gain nothing."
    if by_memory < 2:
        return line(), "It needs over half a GPU's memory, so it is best left alone on one."
    sharing = [f'gpu_mem="{math.ceil(megabytes(need) / 100) / 10:g}GB"']
    if by_compute < by_memory:
        sharing.append(f"jobs_per_gpu={by_compute}")
    return line(*sharing), f"About {min(by_compute, by_memory)} of its jobs fit on a GPU, with headroom."
