"""Splits a figure, such as the logarithm of a job's time, into what each of the job's traits adds to it.

An effect is shrunk towards nothing unless jobs that share the trait agree more than the others do.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

# What we assume before jobs show otherwise, as variances of a logarithm. Each counts as part of a job.
BETWEEN = 0.6**2
_WITHIN = 0.1**2
_PRIOR_JOBS = 0.3
_SLOPE_DOUBT = 0.1**2
_SWEEPS = 6

Traits = Mapping[str, Hashable]


class Point(NamedTuple):
    traits: Traits
    size: float | None
    figure: float
    weight: float = 1  # less for an earlier run's


class Guess(NamedTuple):
    mean: float
    variance: float


class _Effects:
    """Of one trait. If we are `wary`, only what lies beyond two standard errors counts."""

    def __init__(
        self, values: Sequence[Hashable], rest: Sequence[float], weights: Sequence[float], wary: bool = False
    ) -> None:
        groups: defaultdict[Hashable, list[float]] = defaultdict(lambda: [0, 0, 0, 0])
        for value, figure, weight in zip(values, rest, weights, strict=True):
            sums = groups[value]
            sums[0] += weight
            sums[1] += weight * figure
            sums[2] += weight * figure**2
            sums[3] = max(sums[3], weight)
        # A group's newest job counts as one.
        means = {value: (total / mass, mass / most) for value, (mass, total, _, most) in groups.items()}
        scatter = sum((squares - total**2 / mass) / most for mass, total, squares, most in groups.values())
        self.within = _pooled(scatter, sum(count - 1 for _, count in means.values()), _WITHIN)
        spread = sum(mean**2 - self.within / count for mean, count in means.values())
        self.between = _pooled(spread, len(means) - 1, BETWEEN)
        shown = self.between
        if wary:
            clear = sum(mean**2 - 4 * self.within / count for mean, count in means.values())
            shown = max(0, clear) / (len(means) - 1)
        self.of: dict[Hashable, Guess] = {}
        for value, (mean, count) in means.items():
            trust = shown / (shown + self.within / count)
            self.of[value] = Guess(trust * mean, (1 - trust) * shown)


class Fit:
    def __init__(
        self, points: Sequence[Point], conditions: Collection[str] = (), own: str = "", noisy: bool = False
    ) -> None:
        """`conditions` are traits of where a job ran. `own` tells jobs apart, and takes what is left.

        If the figures are `noisy`, one job proves nothing of its traits.
        """
        self._mean = 0.0
        self._rest = [point.figure for point in points]
        self._effects: dict[str, _Effects] = {}
        self._latest = {name: points[-1].traits.get(name) for name in conditions}
        sizes = [point.size for point in points if point.size is not None]
        self._centre = fmean(sizes) if sizes else None
        self._slope = 1.0
        offsets = [self._offset(point.size) for point in points]
        self._add([-offset for offset in offsets])

        names = dict.fromkeys(name for point in points for name in point.traits if name != own)
        columns = {name: [point.traits.get(name) for point in points] for name in names}
        counts = {name: len(set(column)) for name, column in columns.items()}
        repeated = [name for name in names if 1 < counts[name] < len(points)]
        single = [name for name in names if 1 < counts[name] == len(points) and name not in conditions]
        # While each model has run only once, a seed must not get the blame for what sets them apart.
        self._wary_of = set(repeated).difference(conditions) if single and not noisy else set()
        even = [1.0] * len(points)
        weights = [point.weight for point in points]
        for sweep in range(_SWEEPS if len(repeated) + any(offsets) > 1 else 1):
            self._fit_slope(offsets)
            if not sweep:  # where two traits could explain the same, the one that does it better goes first
                repeated.sort(key=lambda name: _Effects(columns[name], self._rest, even).within)
            for name in repeated:
                self._fit_trait(name, columns[name], even)
        # Only now do newer jobs count for more: it takes old and new alike to tell what a condition does.
        for name in (name for name in repeated if name not in conditions and weights != even):
            self._fit_trait(name, columns[name], weights)
        # Values that were each seen once could all be the cause, so they share what is left.
        for done, name in enumerate(() if noisy else single):
            self._fit_trait(name, columns[name], even, 1 / (len(single) - done))
        self._constant = {n: columns[n][0] for n in names if counts[n] == 1 and n not in conditions}
        self._noise = _pooled(sum(figure**2 for figure in self._rest), len(points) - 1, _WITHIN)
        if own and not single:
            self._fit_trait(own, [point.traits[own] for point in points], weights)
            self._effects[own].between = self._noise
            self._noise = self._effects[own].within

    def guess(self, traits: Traits, size: float | None = None) -> Guess:
        """A condition that is left out is the average one. One never seen is the latest."""
        mean = self._mean + self._slope * self._offset(size)
        variance = self._noise
        for name, value in traits.items():
            if effects := self._effects.get(name):
                found = effects.of.get(value) or effects.of.get(self._latest.get(name, self))
                effect, doubt = found or (0, effects.between)
                mean = mean + effect
                variance = variance + doubt
            elif self._constant.get(name, value) != value:
                variance += BETWEEN / 4
        return Guess(mean, variance)

    def doubt(self, name: str) -> float:
        """How far off we may be for a value of this trait that we have not seen."""
        return self._effects[name].between if name in self._effects else BETWEEN

    def _offset(self, size: float | None) -> float:
        return 0 if size is None or self._centre is None else size - self._centre

    def _add(self, amounts: Sequence[float]) -> None:
        rest = [figure + amount for figure, amount in zip(self._rest, amounts, strict=True)]
        mean = fmean(rest)
        self._mean = self._mean + mean
        self._rest = [figure - mean for figure in rest]

    def _fit_slope(self, offsets: Sequence[float]) -> None:
        """Time is taken to be in proportion to size, or free of it, unless the jobs clearly say otherwise."""
        if (spread := sum(offset**2 for offset in offsets)) < 1e-12:
            return
        pairs = list(zip(offsets, self._rest, strict=True))
        change = sum(offset * figure for offset, figure in pairs) / spread
        scatter = sum((figure - change * offset) ** 2 for offset, figure in pairs)
        seen = self._slope + change
        error = _pooled(scatter, len(pairs) - 2, BETWEEN / 2) / spread
        # We look again after every job, so we ask for odds of 50 to 1, and for three standard errors.
        usual = 1 if seen > 0.5 - 4 * error else 0
        doubt = max(_SLOPE_DOUBT, (seen - usual) ** 2 - 9 * error)
        slope = min(2, max(-1, usual + (seen - usual) * doubt / (doubt + error)))
        self._add([(self._slope - slope) * offset for offset in offsets])
        self._slope = slope

    def _fit_trait(
        self, name: str, values: Sequence[Hashable], weights: Sequence[float], part: float = 1
    ) -> None:
        if before := self._effects.get(name):
            self._add([before.of[value].mean for value in values])
        rest = self._rest if part == 1 else [part * figure for figure in self._rest]
        self._effects[name] = effects = _Effects(values, rest, weights, name in self._wary_of)
        self._add([-effects.of[value].mean for value in values])


def _pooled(squares: float, jobs: float, prior: float) -> float:
    return (max(0, squares) + _PRIOR_JOBS * prior) / (max(0, jobs) + _PRIOR_JOBS)
