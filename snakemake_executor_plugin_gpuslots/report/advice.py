"""What a rule should declare next time."""

import keyword
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ..estimates.observations import Observation
from ..estimates.peaks import Peaks, with_headroom
from ..estimates.sharing import STEPS, Sharing
from ..model.failure import STOPPED_BY_US, Failure
from ..model.job import Outcome, RunStart
from ..model.lease import LEAST_RAM_MIB
from ..model.terms import Terms
from ..model.text import megabytes, plain, size

ENOUGH_JOBS = 3
_RAM_HEADROOM = 1.2
_MAX_VALUES = 12  # A lambda lists at most so many values.


class _Sharing(NamedTuple):
    resources: dict[str, str | int] | None  # With None, the rule should stay as it is.
    reason: str


class _Code(str):
    """A resource's value that is code."""


def advise(jobs: list[Outcome], run: RunStart, sharing: Sharing) -> tuple[str | None, str]:
    """Return a line to paste, if there is one, and the reason."""
    good = [job for job in jobs if job.succeeded]
    done = {job.label for job in good}
    # The peak of a job that ran out of memory is only how far it got.
    if starved := [job for job in jobs if job.out_of_memory and job.label not in done]:
        return None, _of_starved(starved[-1], run.terms)
    resources = None
    reason = f"Advice needs {ENOUGH_JOBS} successful jobs, and there are {len(good)}."
    if len(good) >= ENOUGH_JOBS:
        peaks = Peaks([Observation.of(job, run) for job in jobs])
        resources, reason = _how_to_share(good, peaks, run, sharing)
    line = None if resources is None else _line(resources, jobs, run.terms)
    return line, _of_greed(jobs, run.terms) + reason


def longest_seconds(jobs: Iterable[Outcome]) -> float:
    """Return the longest time of a job that is done. One that was stopped may have resumed its work."""
    before: Counter[str] = Counter()
    longest = 0.0
    for job in jobs:
        if job.succeeded:
            longest = max(longest, before.pop(job.label, 0) + (job.seconds or 0))
        elif job.failure in (*STOPPED_BY_US, Failure.TIME_LIMIT):
            before[job.label] += math.ceil(job.seconds or 0)
    return longest


def _line(resources: dict[str, str | int], jobs: list[Outcome], terms: Terms) -> str:
    """The line takes the place of the rule's own, so it keeps all that we have no advice on."""
    advised: dict[str, str | int] = {"gpu": max(len(job.gpus) for job in jobs), **resources}
    ram_mb = ram_to_declare(jobs)
    if terms is Terms.COMMAND:
        advised |= {"mem": f"{ram_mb}MB"} if ram_mb else {}
        return " ".join(terms.asking(name, value) for name, value in advised.items())
    advised["runtime"] = max(1, math.ceil(longest_seconds(jobs) * 1.25 / 60))
    kept = {name: _Code(code) for name, code in jobs[-1].other_resources.items() if name not in advised}
    if ram_mb and not jobs[-1].declared_ram_mib:
        advised["mem_mb"] = ram_mb
    parts = (
        f"{name}={value}" if isinstance(value, _Code) else terms.asking(name, value)
        for name, value in (advised | kept).items()
    )
    return f"resources: {', '.join(parts)}"


def peak_ram_mb(jobs: Iterable[Outcome]) -> int | None:
    peak = max((job.peak_ram_mib for job in jobs if job.peak_ram_mib is not None), default=None)
    return None if peak is None else megabytes(peak)


def ram_to_declare(jobs: Iterable[Outcome]) -> int | None:
    """Return the most MB that these jobs took, with headroom and rounded up, unless it is very little."""
    peak = peak_ram_mb(jobs) or 0
    return 100 * math.ceil(peak * _RAM_HEADROOM / 100) if peak >= megabytes(LEAST_RAM_MIB) else None


def _of_greed(jobs: list[Outcome], terms: Terms) -> str:
    declared = (job for job in jobs if job.booked_mib and not job.guessed)
    greedy = [job for job in declared if (job.peak_mib or 0) > (job.booked_mib or 0)]
    if not greedy:
        return ""
    worst = max(greedy, key=lambda job: job.peak_mib or 0)
    took = f"took {size(worst.peak_mib or 0)} of a share of {size(worst.booked_mib or 0)}"
    return f"{worst.label} {took}, which puts its neighbours at risk. Raise its {terms.spell('gpu_mem')}. "


def sharing_in_words(jobs: list[Outcome], sharing: Sharing) -> str | None:
    """Say what the rule's jobs have shown of sharing, in this run and before it."""
    if not sharing.is_measured:
        return None
    examples = {job.label: job for job in jobs[-200:]}
    steps = {label: sharing.best(job)[0] for label, job in examples.items()}
    sentences = []
    for step, _ in Counter(steps.values()).most_common(2):
        job = examples[next(label for label in steps if steps[label] == step)]
        trials = sharing.trials(job)
        first, *rest = trials.values()
        text = f"With {first.together:.0f} at a time, a GPU finished {first.gain:.1f} times as much as with 1"
        text += "".join(f"; with {trial.together:.0f}, {trial.gain:.1f} times" for trial in rest)
        whose = f"Jobs like {job.label}" if len(set(steps.values())) > 1 else "Its jobs"
        best = (
            f"share a GPU {trials[step].together:.0f} at a time"
            if step > 1
            else "run alone, since they slow each other"
        )
        sentences.append(f"{whose} do best when they {best}. {text}.")
    return " ".join(sentences)


def _of_starved(job: Outcome, terms: Terms) -> str:
    if job.squeezed_by:
        culprits = ", ".join(job.squeezed_by)
        fix = f"Raise that job's {terms.spell('gpu_mem')}"
        return f"{job.label} ran out of memory while {culprits} exceeded its share. {fix}."
    fix = "Give it the GPU to itself" if job.shared else "It needs a smaller batch or a larger GPU"
    return f"{job.label} ran out of memory, so its need is unknown. {fix}."


def _how_to_share(good: list[Outcome], peaks: Peaks, run: RunStart, sharing: Sharing) -> _Sharing:
    name, needs = _needs(peaks, run.terms)
    if not name and _declares_sizes(good):
        return _Sharing(None, "It declares a size for each job, and no one wildcard tells it better.")
    if sum(bool(job.peak_mib) for job in good) < ENOUGH_JOBS:
        return _Sharing({}, f"Advice on memory needs {ENOUGH_JOBS} jobs whose memory was measured.")
    least = min(needs, key=needs.__getitem__)
    room = min(filter(None, (gpu.memory_mib for gpu in run.gpus)), default=needs[least])
    by_memory = room // needs[least]
    by_compute = _by_compute(next(job for job in good if job.wildcards.get(name, "") == least), sharing)
    if by_ram := _by_ram(good, run):
        if by_ram == 1 < min(by_memory, by_compute or 1):
            return _Sharing(
                {}, "The machine's RAM holds only one of its jobs for each GPU, so sharing would not help."
            )
        by_compute = by_compute and min(by_compute, by_ram)
    if why_not := _against_sharing(by_memory, by_compute, sharing):
        has_its_own_sizes = name and any(job.booked_mib for job in good)
        return _Sharing(None if has_its_own_sizes else {}, why_not)
    sizes = {value: _in_gigabytes(mib) for value, mib in needs.items() if mib <= room}
    return _shares(name, least, sizes, by_memory, by_compute or 1)


def _by_ram(jobs: list[Outcome], run: RunStart) -> int | None:
    """Tell how many such jobs the RAM holds for each GPU."""
    mb = ram_to_declare(jobs)
    return max(1, megabytes(run.ram_mib) // mb // (len(run.gpus) or 1)) if mb and run.ram_mib else None


def _needs(peaks: Peaks, terms: Terms) -> tuple[str, dict[str, int]]:
    """Return the wildcard that explains the memory, and the MiB for each value. With none, both are ""."""
    name, by_value = peaks.by_wildcard() or ("", {})
    if terms is Terms.COMMAND or not 0 < len(by_value) <= _MAX_VALUES:  # A flag takes one size.
        return "", {"": with_headroom(peaks.largest)}
    return name, {value: with_headroom(mib) for value, mib in sorted(by_value.items())}


def _declares_sizes(jobs: list[Outcome]) -> bool:
    booked = [job.booked_mib for job in jobs if job.booked_mib and not job.guessed]
    return bool(booked) and max(booked) > 1.1 * min(booked)


def _against_sharing(by_memory: int, by_compute: int | None, sharing: Sharing) -> str | None:
    if by_memory < 2:
        return "It needs over half a GPU's memory, so it is best left alone on one."
    if by_compute is None:
        return "Its utilisation is unknown, so we cannot tell whether sharing would gain. `auto` tries it."
    if by_compute == 1:
        why = "Its jobs slow each other" if sharing.is_measured else "It keeps a GPU busy"
        return f"{why}, so sharing would gain nothing."
    return None


def _in_gigabytes(mib: int) -> str:
    return f"{math.ceil(megabytes(mib) / 100) / 10:g}GB"


def _shares(name: str, least: str, sizes: dict[str, str], by_memory: int, by_compute: int) -> _Sharing:
    fit = min(by_compute, by_memory)
    resources: dict[str, str | int]
    if name:
        resources = {
            "gpu_mem": _lambda(name, {value: f'"{size}"' for value, size in sizes.items()}),
            "jobs_per_gpu": _lambda(name, dict.fromkeys(sizes, str(by_compute)), "1"),
        }
        reason = (
            f"Its memory depends on {plain(name)}. About {fit} jobs with {plain(f'{name}={least}')} fit on a "
            "GPU, with headroom. A value that is not listed gets a whole GPU."
        )
    else:
        resources = {"gpu_mem": sizes[""], "jobs_per_gpu": by_compute}
        reason = f"About {fit} of its jobs fit on a GPU, with headroom."
    if by_memory <= by_compute:
        del resources["jobs_per_gpu"]
    return _Sharing(resources, reason)


def _by_compute(job: Outcome, sharing: Sharing) -> int | None:
    """Tell how many such jobs one GPU can compute for, by their results or else by their utilisation."""
    percent = sharing.utilisation(job)
    most = None if percent is None else min(STEPS[-1], int(100 / max(round(percent), 1)))
    if not sharing.is_measured:
        return most
    step, may_rise = sharing.best(job)
    return max(step, most or 0) if may_rise else step


def _lambda(name: str, values: dict[str, str], otherwise: str = '""') -> _Code:
    table = ", ".join(f"{_literal(value)}: {text}" for value, text in values.items())
    lookup = f".{name}" if name.isidentifier() and not keyword.iskeyword(name) else f"[{_literal(name)}]"
    return _Code(f"lambda wildcards: {{{table}}}.get(wildcards{lookup}, {otherwise})")


def _literal(text: str) -> str:
    return repr(text) if '"' in text or "'" in text else f'"{repr(text)[1:-1]}"'
