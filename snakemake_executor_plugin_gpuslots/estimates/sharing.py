"""How many of a rule's jobs should share a GPU, judged by how much it finished with so many."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from .effects import Fit, Point
from .observations import Described, Observation, weights_by_run
from .times import Times

STEPS = (2, 4, 8, 16)
BUSY_PERCENT = 80  # A neighbour could only take turns with a job that is so busy.
_UNKNOWN_PERCENT = 70  # With this, jobs go no further than pairs where their times prove nothing either.
_WORTH_IT = 0.15  # Twice the jobs must finish 2**0.15 times as much, or 11% more.
_DOUBT_OF_UTILISATION = 0.6**2  # A gain that utilisation suggests may be off by a factor of about 2.
_ALONE = 1.1  # With fewer jobs on its GPU on average, a job ran alone. A moment's overlap does not count.


class Trial(NamedTuple):
    together: float
    gain: float  # The GPU finishes so many times as much as with one job at a time.


class _Step(NamedTuple):
    together: float
    gains: Fit | None  # This is None if no job has run alone, to compare with.
    trust: float  # We trust `gains` this much, against what utilisation suggests.


class Sharing:
    """What a rule's jobs gained at each step, beside the time that they would have taken alone."""

    def __init__(self, observations: Sequence[Observation], by_runtime: bool) -> None:
        """`observations` are of one rule's successful jobs."""
        alone = [own for own in observations if own.together and own.together < _ALONE]
        shared = [own for own in observations if own.step in STEPS]
        # Neighbours take turns on a GPU, so jobs that ran alone tell best how much they compute.
        self._loads = _loads(alone) or _loads(observations)
        self._jobs_alone = len(alone)
        self._times_alone = Times(alone, by_runtime) if alone and shared else None
        self._weights = weights_by_run(shared)
        self._steps = {step: self._step(latest) for step, latest in _latest_by_step(shared).items()}

    def utilisation(self, job: Described) -> float | None:
        if not self._loads:
            return None
        return min(100, max(0, math.exp(self._loads.guess(job.wildcards).mean) - 1))

    def trials(self, job: Described) -> dict[int, Trial]:
        """Return what jobs like this one gain at each step."""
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
        """Return the step at which a GPU has finished most, and whether a higher one is still to be tried."""
        step = 1
        best = Trial(1, 1)
        trials = self.trials(job)
        for higher, trial in trials.items():
            if trial.gain > best.gain * (trial.together / best.together) ** _WORTH_IT:
                step = higher
                best = trial
            elif trial.gain < best.gain:  # A gain at a still higher step must have come from other jobs.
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

    def _step(self, observations: list[Observation]) -> _Step:
        together = fmean(own.together or 0 for own in observations)
        if not self._times_alone:
            return _Step(together, None, 0)
        alone = list(map(self._times_alone.usual, observations))
        points = [self._gain(own, guess.mean) for own, guess in zip(observations, alone, strict=True)]
        error = fmean(guess.variance for guess in alone) * (1 / len(observations) + 1 / self._jobs_alone)
        trust = _DOUBT_OF_UTILISATION / (_DOUBT_OF_UTILISATION + error)
        return _Step(together, Fit(points, noisy=True), trust)

    def _gain(self, observation: Observation, log_seconds_alone: float) -> Point:
        jobs_per_second = (observation.together or 1) / max(observation.job.seconds or 0, 0.01)
        figure = log_seconds_alone + math.log(jobs_per_second)
        return Point(observation.job.wildcards, None, figure, self._weights[observation.run])


def _latest_by_step(observations: Sequence[Observation]) -> dict[int, list[Observation]]:
    """Each job counts once at a step."""
    by_step: dict[int, dict[str, Observation]] = {}
    for observation in observations:
        by_step.setdefault(observation.step or 0, {})[observation.label] = observation
    return {step: list(by_label.values()) for step, by_label in by_step.items()}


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
