"""What a rule should declare next time."""

import keyword
import math
from collections import Counter

from ..estimates.observations import Observation
from ..estimates.peaks import Peaks, with_headroom
from ..estimates.sharing import STEPS, Sharing
from ..model.job import Outcome, RunStart
from ..model.text import megabytes, plain, size

ENOUGH_JOBS = 3
_MAX_VALUES = 12  # in a lambda


def advise(jobs: list[Outcome], run: RunStart, sharing: Sharing) -> tuple[str | None, str]:
    """A line to paste, if there is one, and the reason."""
    good = [job for job in jobs if job.succeeded]
    done = {job.label for job in good}
    # Its peak is only how far such a job got.
    if starved := [job for job in jobs if job.out_of_memory and job.label not in done]:
        return None, _of_starved(starved[-1])
    line = None
    reason = f"Advice needs {ENOUGH_JOBS} successful jobs; this rule has {len(good)}."
    if len(good) >= ENOUGH_JOBS:
        resources, reason = _how_to_share(
            good, Peaks([Observation.of(job, run) for job in jobs]), run, sharing
        )
        minutes = max(1, math.ceil(max(job.seconds or 0 for job in good) * 1.25 / 60))
        if resources is not None:
            gpus = max(len(job.gpus) for job in jobs)
            line = f"resources: {', '.join([f'gpu={gpus}', *resources, f'runtime={minutes}'])}"
    if greedy := [
        job for job in jobs if job.booked_mib and (job.peak_mib or 0) > job.booked_mib and not job.guessed
    ]:
        worst = max(greedy, key=lambda job: job.peak_mib or 0)
        took = f"took {size(worst.peak_mib or 0)} of a share of {size(worst.booked_mib or 0)}"
        reason = f"{worst.label} {took}, which puts its neighbours at risk. Raise its gpu_mem. {reason}"
    return line, reason


def sharing_in_words(jobs: list[Outcome], sharing: Sharing) -> str | None:
    """What the rule's jobs have shown, in this run and before it."""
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


def _of_starved(job: Outcome) -> str:
    if job.squeezed_by:
        culprits = ", ".join(job.squeezed_by)
        return f"{job.label} ran out of memory while {culprits} exceeded its share. Raise that job's gpu_mem."
    fix = "Give it the GPU to itself" if job.shared else "It needs a smaller batch or a larger GPU"
    return f"{job.label} ran out of memory, so its need is unknown. {fix}."


def _how_to_share(
    good: list[Outcome], peaks: Peaks, run: RunStart, sharing: Sharing
) -> tuple[list[str] | None, str]:
    """The resources that say it, or None to leave the rule as it is, and the reason."""
    name, by_value = peaks.by_wildcard() or ("", {})
    if not 0 < len(by_value) <= _MAX_VALUES:
        name = ""
        by_value = {"": peaks.largest}
        booked = [job.booked_mib for job in good if job.booked_mib and not job.guessed]
        if booked and max(booked) > 1.1 * min(booked):
            return None, "It declares a size for each job, and no one wildcard tells it better."
    if sum(bool(job.peak_mib) for job in good) < ENOUGH_JOBS:
        return [], f"Advice on memory needs {ENOUGH_JOBS} jobs whose memory was measured."
    needs = {value: with_headroom(mib) for value, mib in by_value.items()}
    least = min(needs, key=needs.__getitem__)
    room = min((gpu.memory_mib for gpu in run.gpus if gpu.memory_mib), default=needs[least])
    by_compute = _by_compute(
        next(job for job in good if not name or job.wildcards.get(name) == least), sharing
    )
    by_memory = room // needs[least]
    unchanged: list[str] | None = None if name and any(job.booked_mib for job in good) else []
    if by_memory < 2:
        return unchanged, "It needs over half a GPU's memory, so it is best left alone on one."
    if by_compute is None:
        return (
            unchanged,
            "Its utilisation is unknown, so we cannot tell whether sharing would gain. `auto` tries it.",
        )
    if by_compute == 1:
        why = "Its jobs slow each other" if sharing.is_measured else "It keeps a GPU busy"
        return unchanged, f"{why}, so sharing would gain nothing."
    sizes = {v: f'"{math.ceil(megabytes(mib) / 100) / 10:g}GB"' for v, mib in needs.items() if mib <= room}
    resources = [f"gpu_mem={_lambda(name, sizes) if name else sizes['']}"]
    resources += [f"jobs_per_gpu={by_compute}"] * (by_compute < by_memory and not name)
    fit = min(by_compute, by_memory)
    if not name:
        return resources, f"About {fit} of its jobs fit on a GPU, with headroom."
    if by_compute < by_memory:
        resources.append(f"jobs_per_gpu={_lambda(name, dict.fromkeys(sizes, str(by_compute)), '1')}")
    return resources, (
        f"Its memory depends on {plain(name)}. About {fit} jobs with {plain(f'{name}={least}')} fit on a "
        "GPU, with headroom. A value that is not listed gets a whole GPU."
    )


def _by_compute(job: Outcome, sharing: Sharing) -> int | None:
    """How many such jobs one GPU can compute for: by results if there are any, else by utilisation."""
    percent = sharing.utilisation(job)
    most = None if percent is None else min(STEPS[-1], int(100 / max(round(percent), 1)))
    if not sharing.is_measured:
        return most
    step, may_rise = sharing.best(job)
    return max(step, most or 0) if may_rise else step


def _lambda(name: str, values: dict[str, str], otherwise: str = '""') -> str:
    table = ", ".join(f"{_literal(value)}: {text}" for value, text in values.items())
    lookup = f".{name}" if name.isidentifier() and not keyword.iskeyword(name) else f"[{_literal(name)}]"
    return f"lambda wildcards: {{{table}}}.get(wildcards{lookup}, {otherwise})"


def _literal(text: str) -> str:
    return repr(text) if '"' in text or "'" in text else f'"{repr(text)[1:-1]}"'
