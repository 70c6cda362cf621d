"""What a rule should declare next time."""

import math

from ..model.job import Outcome, RunStart
from ..model.text import megabytes, size
from ..scheduling.estimates import share_for

ENOUGH_JOBS = 3


def advise(jobs: list[Outcome], run: RunStart) -> tuple[str | None, str]:
    """A line to paste, if there is one, and the reason."""
    good = [job for job in jobs if job.succeeded]
    done = {job.label for job in good}
    # Its peak is only how far such a job got.
    if starved := [job for job in jobs if job.out_of_memory and job.label not in done]:
        return None, _of_starved(starved[-1])
    line, reason = _line(good, jobs, run)
    if greedy := [
        job for job in jobs if job.booked_mib and (job.peak_mib or 0) > job.booked_mib and not job.guessed
    ]:
        worst = max(greedy, key=lambda job: job.peak_mib or 0)
        took = f"took {size(worst.peak_mib or 0)} of a share of {size(worst.booked_mib or 0)}"
        reason = f"{worst.label} {took}, which puts its neighbours at risk. Raise its gpu_mem. {reason}"
    return line, reason


def _of_starved(job: Outcome) -> str:
    if job.squeezed_by:
        culprits = ", ".join(job.squeezed_by)
        return f"{job.label} ran out of memory while {culprits} exceeded its share. Raise that job's gpu_mem."
    fix = "Give it the GPU to itself" if job.shared else "It needs a smaller batch or a larger GPU"
    return f"{job.label} ran out of memory, so its need is unknown. {fix}."


def _line(good: list[Outcome], jobs: list[Outcome], run: RunStart) -> tuple[str | None, str]:
    if len(good) < ENOUGH_JOBS:
        return None, f"Advice needs {ENOUGH_JOBS} successful jobs; this rule has {len(good)}."

    def line(*sharing: str) -> str:
        minutes = max(1, math.ceil(max(job.seconds or 0 for job in good) * 1.25 / 60))
        gpus = max(len(job.gpus) for job in jobs)
        return f"resources: {', '.join([f'gpu={gpus}', *sharing, f'runtime={minutes}'])}"

    need, by_compute = share_for(jobs)
    if need is None or sum(job.peak_mib is not None for job in good) < ENOUGH_JOBS:
        return line(), f"Advice on memory needs {ENOUGH_JOBS} jobs whose memory was measured."
    by_memory = min((gpu.memory_mib for gpu in run.gpus if gpu.memory_mib), default=need) // need
    if by_compute == 1:
        return line(), "It keeps a GPU busy, so sharing would gain nothing."
    if by_memory < 2:
        return line(), "It needs over half a GPU's memory, so it is best left alone on one."
    sharing = [f'gpu_mem="{math.ceil(megabytes(need) / 100) / 10:g}GB"']
    if by_compute < by_memory:
        sharing.append(f"jobs_per_gpu={by_compute}")
    return line(*sharing), f"About {min(by_compute, by_memory)} of its jobs fit on a GPU, with headroom."
