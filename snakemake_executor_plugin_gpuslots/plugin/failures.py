"""The one place that decides what follows a GPU job's failure."""

from contextlib import suppress

from msgspec.structs import replace

from ..broker.broker import Broker
from ..gpus.monitor import Watch
from ..model.errors import Refusal
from ..model.job import Job, Outcome
from ..model.request import WHOLE
from .internals import Handle


class Failures:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self.to_repeat: set[Handle] = set()  # without spending a retry
        self._alone: set[Handle] = set()
        self._squeezed: set[Handle] = set()  # those that have had their free rerun for that

    def judge(self, job: Job, outcome: Outcome, watch: Watch) -> str | None:
        """Put the job into `to_repeat` if the failure was not its own. Returns what to say of it."""
        if not outcome.out_of_memory:
            return None
        if watch.crowded and job.handle not in self._alone:
            self._alone.add(job.handle)
            self.to_repeat.add(job.handle)
            return "ran out of memory on a GPU that auto had shared, and will run again alone"
        with suppress(Refusal):
            watch.greedy |= self._broker.greedy_neighbours(job)
        if watch.greedy and (outcome.peak_mib or 0) <= (job.share_mib or 0):
            outcome.squeezed_by = sorted(watch.greedy)
            text = (
                f"ran out of GPU memory while {', '.join(outcome.squeezed_by)} exceeded its share of the GPU"
            )
            if job.handle not in self._squeezed:
                self._squeezed.add(job.handle)
                self.to_repeat.add(job.handle)
                text += ", and will run again"
            return f"{text}. Raise that job's gpu_mem."
        if watch.shared:
            return "ran out of GPU memory on a shared GPU. Raise its gpu_mem, or write jobs_per_gpu=1."
        return "ran out of GPU memory while alone on its GPU. It needs a smaller batch or a larger GPU."

    def adapt(self, jobs: list[Job]) -> None:
        """Change the next attempt of a job, or of jobs that pipes join, by what the earlier ones showed."""
        if self._alone.isdisjoint(job.handle for job in jobs):
            return
        for job in jobs:
            # Jobs that must run together may have to share with each other.
            change = {"company": jobs[0].label} if jobs[1:] else {"share": WHOLE}
            job.request, job.auto = job.request and replace(job.request, **change), False
