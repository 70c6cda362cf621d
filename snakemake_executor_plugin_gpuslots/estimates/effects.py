"""Splits a figure, such as the logarithm of a job's time, into what each of the job's traits adds to it.

This is an additive model with random effects, fitted by backfitting:

    figure = mean + slope * (size - usual size) + one effect for each trait's value + noise

Each trait in turn is fitted to the residuals that the others leave. An effect is shrunk towards nothing
unless jobs that share the value agree more than the others do. Variances are of the figure, so 0.1**2 on a
logarithm means "about 10% either way".
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

# We assume this until jobs show otherwise.
BETWEEN = 0.6**2  # Another value of a wildcard changes a job's time by a factor of about 2.
_WITHIN = 0.1**2  # Jobs with the same value differ by about 10%.
_PRIOR_JOBS = 0.3  # The assumptions count as so many jobs, so the first real ones outweigh them.
_NEW_VALUE = BETWEEN / 4  # A new value adds this doubt, in a trait that all jobs so far had alike.

_SWEEPS = 6  # Backfitting goes through the traits so often.
_CLEAR_ERRORS = 2  # Where we are wary, an effect counts only beyond so many standard errors.

# We look at the slope again after every job, so chance has many tries and we ask for strong evidence.
_LOG_ODDS_AGAINST_SIZE = 4  # It takes odds of about 50 to 1 before we believe that size does not matter.
_SLOPE_ERRORS = 3  # It takes so many standard errors before we believe in a slope other than 0 or 1.
_SLOPE_DOUBT = 0.1**2
_LEAST_SLOPE = -1
_MOST_SLOPE = 2

Traits = Mapping[str, Hashable]
Column = Sequence[Hashable]  # A column has one trait's value for each point.


class Point(NamedTuple):
    traits: Traits
    size: float | None
    figure: float
    weight: float = 1  # An earlier run's job counts for less.


class Guess(NamedTuple):
    mean: float
    variance: float


@dataclass(slots=True)
class _Group:
    """Weighted sums over the jobs that share a value."""

    mass: float = 0
    total: float = 0
    squares: float = 0
    heaviest: float = 0

    @property
    def mean(self) -> float:
        return self.total / self.mass

    @property
    def count(self) -> float:
        """Its newest job counts as one."""
        return self.mass / self.heaviest

    @property
    def scatter(self) -> float:
        return (self.squares - self.total**2 / self.mass) / self.heaviest


class _Effects:
    """One trait's effects, from a one-way analysis of variance of the residuals."""

    def __init__(
        self, column: Column, residuals: Sequence[float], weights: Sequence[float], wary: bool = False
    ) -> None:
        by_value = _grouped(column, residuals, weights)
        groups = by_value.values()
        scatter = sum(group.scatter for group in groups)
        self.within = _pooled(scatter, sum(group.count - 1 for group in groups), _WITHIN)
        spread = sum(group.mean**2 - self.within / group.count for group in groups)
        self.between = _pooled(spread, len(groups) - 1, BETWEEN)
        believed = self._clear_spread(groups) if wary else self.between
        self.of: dict[Hashable, Guess] = {}
        for value, group in by_value.items():
            trust = believed / (believed + self.within / group.count)
            self.of[value] = Guess(trust * group.mean, (1 - trust) * believed)

    def _clear_spread(self, groups: Collection[_Group]) -> float:
        clear = sum(group.mean**2 - _CLEAR_ERRORS**2 * self.within / group.count for group in groups)
        return max(0, clear) / (len(groups) - 1)


class _Columns:
    """The points' traits, sorted by what they can tell."""

    def __init__(self, points: Sequence[Point], conditions: Collection[str], own: str) -> None:
        self.of: dict[str, Column] = {}
        self.repeated: list[str] = []  # In these traits, some value occurs twice.
        self.unique: list[str] = []  # In these, each job has its own value.
        self.constant: dict[str, Hashable] = {}
        for name in dict.fromkeys(name for point in points for name in point.traits if name != own):
            column = [point.traits.get(name) for point in points]
            self.of[name] = column
            values = len(set(column))
            if 1 < values < len(points):
                self.repeated.append(name)
            elif name in conditions:
                continue
            elif values == 1:
                self.constant[name] = column[0]
            else:
                self.unique.append(name)


class Fit:
    def __init__(
        self, points: Sequence[Point], conditions: Collection[str] = (), own: str = "", noisy: bool = False
    ) -> None:
        """`conditions` are traits of where a job ran. `own` tells jobs apart, and takes what is left.

        If the figures are `noisy`, one job proves nothing of its traits.
        """
        self._mean = 0.0
        self._slope = 1.0
        self._effects: dict[str, _Effects] = {}
        self._residuals = [point.figure for point in points]
        self._latest = {name: points[-1].traits.get(name) for name in conditions}
        self._usual_size = _usual_size(points)
        columns = _Columns(points, conditions, own)
        self._constant = columns.constant
        unique = [] if noisy else columns.unique
        # While each model has run only once, a seed must not get the blame for what sets the models apart.
        self._wary_of = set(columns.repeated).difference(conditions) if unique else set()
        weights = [point.weight for point in points]

        self._backfit(columns, [self._offset(point.size) for point in points])
        self._favour_newer_jobs(columns, conditions, weights)
        self._share_out_residuals(columns, unique)
        self._noise = _pooled(sum(residual**2 for residual in self._residuals), len(points) - 1, _WITHIN)
        if own and not columns.unique:
            self._fit_each_job(own, [point.traits[own] for point in points], weights)

    def guess(self, traits: Traits, size: float | None = None) -> Guess:
        """A condition that is left out is the average one. One never seen is the latest."""
        mean = self._mean + self._slope * self._offset(size)
        variance = self._noise
        for name, value in traits.items():
            if effects := self._effects.get(name):
                effect = effects.of.get(value)
                if not effect and name in self._latest:
                    effect = effects.of.get(self._latest[name])
                mean += effect.mean if effect else 0
                variance += effect.variance if effect else effects.between
            elif self._constant.get(name, value) != value:
                variance += _NEW_VALUE
        return Guess(mean, variance)

    def doubt(self, name: str) -> float:
        """Tell how far off we may be for a value of this trait that we have not seen."""
        return self._effects[name].between if name in self._effects else BETWEEN

    def _backfit(self, columns: _Columns, offsets: Sequence[float]) -> None:
        self._add([-offset for offset in offsets])
        even = [1.0] * len(offsets)
        terms = len(columns.repeated) + (1 if any(offsets) else 0)
        for sweep in range(_SWEEPS if terms > 1 else 1):
            self._fit_slope(offsets)
            if sweep == 0:  # Where two traits could explain the same, the one that does it better goes first.
                columns.repeated.sort(
                    key=lambda name: _Effects(columns.of[name], self._residuals, even).within
                )
            for name in columns.repeated:
                self._fit_trait(name, columns.of[name], even)

    def _favour_newer_jobs(
        self, columns: _Columns, conditions: Collection[str], weights: list[float]
    ) -> None:
        """This follows backfitting, since it takes old and new jobs alike to tell what a condition does."""
        if any(weight != 1 for weight in weights):
            for name in columns.repeated:
                if name not in conditions:
                    self._fit_trait(name, columns.of[name], weights)

    def _share_out_residuals(self, columns: _Columns, names: list[str]) -> None:
        """Traits whose values were each seen once could all be the cause, so each gets an equal part."""
        even = [1.0] * len(self._residuals)
        for done, name in enumerate(names):
            self._fit_trait(name, columns.of[name], even, part=1 / (len(names) - done))

    def _fit_each_job(self, name: str, column: Column, weights: Sequence[float]) -> None:
        """A job that has run before is known better than the noise among jobs suggests."""
        self._fit_trait(name, column, weights)
        effects = self._effects[name]
        effects.between = self._noise
        self._noise = effects.within

    def _offset(self, size: float | None) -> float:
        return 0 if size is None or self._usual_size is None else size - self._usual_size

    def _add(self, amounts: Sequence[float]) -> None:
        """Add to the residuals, and keep their mean at 0."""
        residuals = [residual + amount for residual, amount in zip(self._residuals, amounts, strict=True)]
        mean = fmean(residuals)
        self._mean += mean
        self._residuals = [residual - mean for residual in residuals]

    def _fit_slope(self, offsets: Sequence[float]) -> None:
        """Time is taken to be in proportion to size, or free of it, unless the jobs clearly say otherwise."""
        spread = sum(offset**2 for offset in offsets)
        if spread < 1e-12:
            return
        pairs = list(zip(offsets, self._residuals, strict=True))
        change = sum(offset * residual for offset, residual in pairs) / spread
        scatter = sum((residual - change * offset) ** 2 for offset, residual in pairs)
        seen = self._slope + change
        variance = _pooled(scatter, len(pairs) - 2, BETWEEN / 2) / spread
        usual = 1 if seen > 0.5 - _LOG_ODDS_AGAINST_SIZE * variance else 0
        doubt = max(_SLOPE_DOUBT, (seen - usual) ** 2 - _SLOPE_ERRORS**2 * variance)
        shrunk = usual + (seen - usual) * doubt / (doubt + variance)
        slope = min(_MOST_SLOPE, max(_LEAST_SLOPE, shrunk))
        self._add([(self._slope - slope) * offset for offset in offsets])
        self._slope = slope

    def _fit_trait(self, name: str, column: Column, weights: Sequence[float], part: float = 1) -> None:
        if before := self._effects.get(name):
            self._add([before.of[value].mean for value in column])
        residuals = [part * residual for residual in self._residuals]
        effects = _Effects(column, residuals, weights, wary=name in self._wary_of)
        self._effects[name] = effects
        self._add([-effects.of[value].mean for value in column])


def _usual_size(points: Sequence[Point]) -> float | None:
    sizes = [point.size for point in points if point.size is not None]
    return fmean(sizes) if sizes else None


def _grouped(column: Column, figures: Sequence[float], weights: Sequence[float]) -> dict[Hashable, _Group]:
    groups: defaultdict[Hashable, _Group] = defaultdict(_Group)
    for value, figure, weight in zip(column, figures, weights, strict=True):
        group = groups[value]
        group.mass += weight
        group.total += weight * figure
        group.squares += weight * figure**2
        group.heaviest = max(group.heaviest, weight)
    return groups


def _pooled(squares: float, jobs: float, prior: float) -> float:
    """Return a variance from what so many jobs have shown and from what we assumed."""
    return (max(0, squares) + _PRIOR_JOBS * prior) / (max(0, jobs) + _PRIOR_JOBS)
