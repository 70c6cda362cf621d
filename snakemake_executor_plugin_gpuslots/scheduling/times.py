"""How long a rule's jobs take."""

import math
from collections.abc import Hashable, Sequence
from statistics import NormalDist

from .effects import Fit, Guess, Point
from .lessons import Described, Lesson, log_size, weights_by_run

# No wildcard can have these names.
_JOB, _RUN, _GPU, _STEP = "the job", "its run", "its GPU", "its neighbours"
_LEAST_SECONDS, _MOST_SECONDS = 0.01, 1e9


class Times:
    def __init__(self, lessons: Sequence[Lesson], by_runtime: bool, running: Sequence[Lesson] = ()) -> None:
        """`by_runtime` takes the declared runtime for a job's size, in place of its inputs'."""
        self._by_runtime, weights = by_runtime, weights_by_run([*lessons, *running])
        points = [self._point(lesson, weights[lesson.run]) for lesson in lessons]
        self._of_finished = self._fit = Fit(points, (_RUN, _GPU, _STEP), _JOB)
        self.has_sizes, late = any(point.size is not None for point in points), []
        for lesson in running:
            point, guess = self._point(lesson, 1), self.usual(lesson)
            if point.figure > guess.mean - math.sqrt(guess.variance) / 2:  # else it tells us nothing yet
                late.append(point._replace(figure=_beyond(guess, point.figure)))
        if late:
            self._fit = Fit(points + late, (_RUN, _GPU, _STEP), _JOB)

    def guess(self, job: Described) -> Guess:
        """Of the logarithm of the seconds, on an average GPU and with as many neighbours as of late."""
        traits = {**job.wildcards, _JOB: job.label, _RUN: None, _STEP: -1}
        return self._fit.guess(traits, self._size(job))

    def usual(self, lesson: Lesson) -> Guess:
        """What the jobs that have ended suggest for this one, where it runs."""
        return self._of_finished.guess(self._traits(lesson), self._size(lesson.job))

    def left(self, running: Lesson) -> float:
        """It goes by the other running jobs too: if one runs late, so will the others with its setting."""
        so_far = running.job.seconds or 0
        guess = self._fit.guess(self._traits(running), self._size(running.job))
        return max(0, seconds_of(_beyond(guess, math.log(max(so_far, _LEAST_SECONDS)))) - so_far)

    def doubt(self, wildcard: str) -> float:
        return self._fit.doubt(wildcard)

    def _point(self, lesson: Lesson, weight: float) -> Point:
        figure = math.log(max(lesson.job.seconds or 0, _LEAST_SECONDS))
        return Point(self._traits(lesson), self._size(lesson.job), figure, weight)

    def _traits(self, lesson: Lesson) -> dict[str, Hashable]:
        where = {_RUN: lesson.run, _GPU: lesson.gpu, _STEP: lesson.step}
        return {**lesson.job.wildcards, _JOB: lesson.label, **where}

    def _size(self, job: Described) -> float | None:
        if self._by_runtime:
            return math.log(job.runtime) if job.runtime else None
        return log_size(job)


def seconds_of(logarithm: float) -> float:
    return math.exp(min(logarithm, math.log(_MOST_SECONDS)))


def _beyond(guess: Guess, bound: float) -> float:
    """The logarithm of the time to expect of a job that has already run for exp(`bound`)."""
    deviation = min(1, math.sqrt(guess.variance))
    z = (bound - guess.mean) / deviation
    if z > 2.5:  # the guess was wrong, so allow for more
        return bound + max(deviation / 3, min(0.3, (bound - guess.mean) / 2))
    above = NormalDist().cdf
    return guess.mean + deviation**2 / 2 + math.log(above(deviation - z) / above(-z))
