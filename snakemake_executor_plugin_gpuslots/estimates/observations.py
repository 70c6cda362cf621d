"""What the estimator keeps of a job, past or to come."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from ..model.failure import Failure
from ..model.job import Outcome, RunStart

_SMALL_FILE = 4096  # Settings files of 100 and of 300 bytes say nothing of the work.
_EARLIER_RUN = 0.15  # A run counts this much beside the next one.
_RUNS_THAT_FADE = 3  # All runs before these count alike.


class Described(Protocol):
    """A job or an outcome."""

    @property
    def rule(self) -> str: ...
    @property
    def label(self) -> str: ...
    @property
    def wildcards(self) -> Mapping[str, str]: ...
    @property
    def runtime(self) -> float | None: ...
    @property
    def input_bytes(self) -> int | None: ...


class Observation(NamedTuple):
    """If the job has not succeeded, its time and its peak are only lower bounds."""

    job: Outcome
    label: str
    run: float  # Its run began then.
    gpu: str  # This is the name of the GPU's model.

    @classmethod
    def of(cls, job: Outcome, run: RunStart) -> "Observation":
        gpu = next((gpu.name for gpu in run.gpus if gpu.label in job.gpus), "")
        return cls(job, job.label, run.started, gpu)

    def of_ram(self) -> "Observation":
        """Put its RAM in the place of its GPU memory, so that one estimator serves both."""
        job = self.job
        ran_out = job.cause == Failure.OUT_OF_RAM
        memory = {"peak_mib": job.peak_ram_mib, "booked_mib": job.booked_ram_mib, "out_of_memory": ran_out}
        return self._replace(job=replace(job, **memory, shared=True, squeezed_by=[]))

    @property
    def together(self) -> float | None:
        """Return the average number of jobs on its GPU, or None if we did not count its neighbours."""
        if self.job.neighbours:
            return 1 + self.job.neighbours
        return None if self.job.shared else 1

    @property
    def step(self) -> int | None:
        """Round `together` to the nearest of 1, 2, 4, 8 and so on."""
        return 1 << round(math.log2(together)) if (together := self.together) else None


def log_size(job: Described) -> float | None:
    return None if job.input_bytes is None else math.log(job.input_bytes + _SMALL_FILE)


def weights_by_run(observations: Iterable[Observation]) -> dict[Hashable, float]:
    newest_first = sorted({observation.run for observation in observations}, reverse=True)
    return {run: _EARLIER_RUN ** min(age, _RUNS_THAT_FADE) for age, run in enumerate(newest_first)}
