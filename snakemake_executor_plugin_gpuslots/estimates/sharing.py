"""How many of a rule's jobs should share a GPU, judged by how much it finished with so many."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from .effects import Fit, Point
from .observations import Described, Observation, weights_by_run
from .times import Times

STEPS = (2, 4, 8, 16)
BUSY_PERCENT = 80  # a neighbour could only take turns with such a job
_UNKNOWN_PERCENT = 70  # so that, where times prove nothing either, jobs go no further than pairs
_WORTH_IT = 0.15  # twice the jobs must finish 2**0.15 times as much, or 11% more
_DOUBT_OF_UTILISATION = 0.6**2


class Trial(NamedTuple):
    together: float
    gain: float  # what the GPU finishes, over what it does with one job at a time


class _Step(NamedTuple):
    together: float
    gains: Fit | None  # None if no job has run alone, to compare with
    trust: float  # in `gains`, against what utilisation suggests


class Sharing:
    def __init__(self, observations: Sequence[Observation], by_runtime: bool) -> None:
        """`observations` are of one rule's successful jobs."""
        alone = [observation for observation in observations if (observation.together or 2) < 1.1]
        # Neighbours take turns on a GPU, so jobs that ran alone tell best how much they compute.
        self._loads = _loads(alone) or _loads(observations)
        self._steps: dict[int, _Step] = {}
        shared = [observation for observation in observations if observation.step in STEPS]
        times = Times(alone, by_runtime) if alone and shared else None
        weights = weights_by_run(shared)
        for step in {observation.step or 0 for observation in shared}:
            own = list(
                {
                    observation.label: observation for observation in shared if observation.step == step
                }.values()
            )
            together = fmean(observation.together or 0 for observation in own)
            self._steps[step] = _Step(together, None, 0)
            if times:
                guesses = [times.usual(observation) for observation in own]
                points = [
                    Point(
                        observation.job.wildcards,
                        None,
                        guess.mean
                        + math.log((observation.together or 1) / max(observation.job.seconds or 0, 0.01)),
                        weights[observation.run],
                    )
                    for observation, guess in zip(own, guesses, strict=True)
                ]
                error = fmean(guess.variance for guess in guesses) * (1 / len(own) + 1 / len(alone))
                trust = _DOUBT_OF_UTILISATION / (_DOUBT_OF_UTILISATION + error)
                self._steps[step] = _Step(together, Fit(points, noisy=True), trust)

    def utilisation(self, job: Described) -> float | None:
        if not self._loads:
            return None
        return min(100, max(0, math.exp(self._loads.guess(job.wildcards).mean) - 1))

    def trials(self, job: Described) -> dict[int, Trial]:
        """By step, for jobs like this one."""
        percent = self.utilisation(job)
        trials = {}
        most = 100 / max(_UNKNOWN_PERCENT if percent is None else percent, 1)
        for step, (together, gains, trust) in sorted(self._steps.items()):
            seen = gains.guess(job.wildcards).mean if gains else 0
            trials[step] = Trial(
                together, math.exp(trust * seen + (1 - trust) * math.log(min(together, most)))
            )
        return trials

    def best(self, job: Described) -> tuple[int, bool]:
        """The step at which a GPU has finished most, and whether a higher one is still to be tried."""
        step = 1
        best = Trial(1, 1)
        trials = self.trials(job)
        for higher, trial in trials.items():
            if trial.gain > best.gain * (trial.together / best.together) ** _WORTH_IT:
                step = higher
                best = trial
            elif trial.gain < best.gain:  # what is known of still more is of other jobs
                break
        if step == 1 and not trials:
            return 1, (self.utilisation(job) or 0) < BUSY_PERCENT
        return step, step == max(trials) < STEPS[-1]

    def jobs_per_gpu(self, job: Described, most_to_try: float = math.inf) -> int:
        step, try_more = self.best(job)
        return 2 * step if try_more and 2 * step <= most_to_try else step

    @property
    def is_measured(self) -> bool:
        return any(step.trust > 0.5 for step in self._steps.values())


def _loads(observations: Sequence[Observation]) -> Fit | None:
    weights = weights_by_run(observations)
    points = [
        Point(
            observation.job.wildcards, None, math.log1p(observation.job.utilisation), weights[observation.run]
        )
        for observation in observations
        if observation.job.utilisation is not None
    ]
    return Fit(points) if points else None
