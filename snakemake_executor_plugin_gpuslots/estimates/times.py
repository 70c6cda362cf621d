"""How long a rule's jobs take."""

import math
from collections.abc import Hashable, Sequence
from statistics import NormalDist

from .effects import Fit, Guess, Point
from .observations import Described, Observation, log_size, weights_by_run

# No wildcard can have these names.
_JOB = "the job"
_RUN = "its run"
_GPU = "its GPU"
_STEP = "its neighbours"
_CONDITIONS = (_RUN, _GPU, _STEP)

_LEAST_SECONDS = 0.01
_MOST_SECONDS = 1e9
_REFITS = 4  # We fit again at most so often for the jobs that run late.
_SURELY_WRONG = 2.5  # A guess is surely wrong once a job has overrun it by so many deviations.
_MOST_OVERRUN = 0.3  # Such a job is taken to go on for at most about a third as long again.


class Times:
    """A fit of the logarithm of the seconds, so that each trait is a factor."""

    def __init__(
        self, observations: Sequence[Observation], by_runtime: bool, running: Sequence[Observation] = ()
    ) -> None:
        """`by_runtime` takes the declared runtime for a job's size, in place of its inputs'."""
        self._by_runtime = by_runtime
        weights = weights_by_run([*observations, *running])
        points = [self._point(observation, weights[observation.run]) for observation in observations]
        self.has_sizes = any(point.size is not None for point in points)
        self._finished = len(points)
        self._of_finished = Fit(points, _CONDITIONS, _JOB)
        self._fit = self._of_finished
        self._add_late_jobs(points, [self._point(observation, 1) for observation in running])

    def seconds(self, job: Described) -> float:
        """Return the job's average time on an average GPU, with as many neighbours as of late."""
        traits = {**job.wildcards, _JOB: job.label, _RUN: None, _STEP: -1}
        mean, variance = self._fit.guess(traits, self._size(job))
        # Scatter raises the average. After a single job, we have only assumed that there is any.
        return seconds_of(mean + min(variance, 1) / 2 * (1 - 1 / self._finished))

    def usual(self, observation: Observation) -> Guess:
        """Return what the jobs that have ended suggest for this one, where it runs."""
        return self._of_finished.guess(self._traits(observation), self._size(observation.job))

    def left(self, running: Observation) -> float:
        """It goes by the other running jobs too: if one runs late, so will the others with its setting."""
        so_far = running.job.seconds or 0
        guess = self._fit.guess(self._traits(running), self._size(running.job))
        mean, variance = _beyond(guess, math.log(max(so_far, _LEAST_SECONDS)))
        return max(0, seconds_of(mean + variance / 2) - so_far)

    def doubt(self, wildcard: str) -> float:
        return self._fit.doubt(wildcard)

    def _add_late_jobs(self, points: list[Point], running: list[Point]) -> None:
        """A job that runs late counts with the time that it will probably take.

        The latest go first, since they may explain why the others run late.
        """
        at_once = math.ceil(len(running) / _REFITS)
        while late := sorted((point for point in running if self._lateness(point) > 0), key=self._lateness):
            for point in late[-at_once:]:
                guess = self._fit.guess(point.traits, point.size)
                points.append(point._replace(figure=_beyond(guess, point.figure).mean))
            self._fit = Fit(points, _CONDITIONS, _JOB)
            running = late[:-at_once]

    def _lateness(self, point: Point) -> float:
        mean, variance = self._fit.guess(point.traits, point.size)
        return (point.figure - mean) / math.sqrt(variance)

    def _point(self, observation: Observation, weight: float) -> Point:
        figure = math.log(max(observation.job.seconds or 0, _LEAST_SECONDS))
        return Point(self._traits(observation), self._size(observation.job), figure, weight)

    def _traits(self, observation: Observation) -> dict[str, Hashable]:
        where = {_RUN: observation.run, _GPU: observation.gpu, _STEP: observation.step}
        return {**observation.job.wildcards, _JOB: observation.label, **where}

    def _size(self, job: Described) -> float | None:
        if self._by_runtime:
            return math.log(job.runtime) if job.runtime else None
        return log_size(job)


def seconds_of(logarithm: float) -> float:
    return math.exp(min(logarithm, math.log(_MOST_SECONDS)))


def _beyond(guess: Guess, bound: float) -> Guess:
    """Return what becomes of a guess once the job has run for exp(`bound`)."""
    deviation = min(1, math.sqrt(guess.variance))
    z = (bound - guess.mean) / deviation
    if z > _SURELY_WRONG:
        return Guess(bound + max(deviation / 3, min(_MOST_OVERRUN, (bound - guess.mean) / 2)), 0)
    shift = NormalDist().pdf(z) / NormalDist().cdf(-z)  # This is for a normal distribution cut off at z.
    return Guess(guess.mean + deviation * shift, deviation**2 * (1 - shift * (shift - z)))
