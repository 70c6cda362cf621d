"""How much GPU memory a rule's jobs take.

A wrong guess costs a rerun, so nothing is averaged: a job gets the most that jobs like it have taken.
"""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, combinations, groupby, islice
from operator import attrgetter
from typing import NamedTuple

from .observations import Described, Observation, log_size

# So many values of a wildcard must agree before a new one is taken to be like them.
_SEVERAL_NUMBERS = 3
_SEVERAL_NAMES = 5
_MUCH_LARGER = 1.25
_HEADROOM = 1.1  # Peaks within this factor, and the noise, count as the same.
_NOISE_MIB = 256
_LEEWAY_PER_VALUE = 0.05
_ODD_JOBS = 10  # One job in so many may differ from its group.
_MAX_GROUPINGS = 32

# A later job contradicts an earlier run if its peak is outside these parts of what that run suggests.
_FAR_BELOW = 0.6
_FAR_ABOVE = 1.2
_WITNESSES = 20  # We ask so many of the later jobs.
_VOTES = 3  # It takes so many votes to drop a run. The very same job has them all.


class _Peak(NamedTuple):
    size: float
    mib: float
    observation: Observation


class _Group:
    """Jobs that may be alike but for the size of their inputs."""

    def __init__(self, peaks: list[_Peak], others: Iterable[str]) -> None:
        self.peaks = sorted(peaks, key=lambda peak: (peak.size, -peak.mib))
        self._most = list(accumulate((peak.mib for peak in self.peaks), max))
        self._measured = any(peak.observation.job.succeeded for peak in peaks)
        self.values = {
            name: {peak.observation.job.wildcards.get(name, "") for peak in peaks} for name in others
        }

    @property
    def is_alike(self) -> bool:
        """The more values we have seen, the better we know the worst, and the more they may differ."""
        values = min((len(own) for own in self.values.values() if len(own) > 1), default=1)
        pairs = zip(self.peaks, self._most, strict=True)
        odd = sum(
            most > (_HEADROOM + _LEEWAY_PER_VALUE * values) * peak.mib + _NOISE_MIB for peak, most in pairs
        )
        return odd <= len(self.peaks) // _ODD_JOBS

    def most(self, size: float | None) -> float | None:
        """Return the highest peak among the jobs with smaller inputs, and the next few with larger ones."""
        largest = self.peaks[-1].size
        if size is None or largest == math.inf:
            return self._most[-1] if self._measured else None
        if size > largest + math.log(_MUCH_LARGER) or not self._measured:
            return None
        last = min(bisect_left(self.peaks, size, key=attrgetter("size")) + 2, len(self.peaks) - 1)
        return self._most[last] * math.exp(max(0, size - largest))


class _Grouping:
    """Supposes that only these wildcards matter."""

    def __init__(self, names: tuple[str, ...], others: list[str], peaks: list[_Peak]) -> None:
        self.names = names
        members = defaultdict[tuple[str | None, ...], list[_Peak]](list)
        for peak in peaks:
            members[tuple(map(peak.observation.job.wildcards.get, names))].append(peak)
        self.groups = {key: _Group(own, others) for key, own in members.items()}
        self._compared = {
            name: {
                v for group in self.groups.values() if len(group.values[name]) > 1 for v in group.values[name]
            }
            for name in others
        }
        self._forms = {name: set(map(_form, values)) for name, values in self._compared.items()}

    def most(self, job: Described) -> float | None:
        group = self.groups.get(tuple(map(job.wildcards.get, self.names)))
        others = ((name, value) for name, value in job.wildcards.items() if name not in self.names)
        if group and all(
            value in group.values.get(name, ()) or self._is_usual(name, value) for name, value in others
        ):
            return group.most(log_size(job))
        return None

    def _is_usual(self, name: str, value: str) -> bool:
        compared = self._compared.get(name, ())
        return (
            len(compared) >= _SEVERAL_NAMES
            or value in compared
            or (len(compared) >= _SEVERAL_NUMBERS and self._forms[name] == {_form(value)})
        )


class Peaks:
    """Tries each small set of wildcards as the ones that matter, and keeps those that the jobs bear out."""

    def __init__(self, observations: Sequence[Observation]) -> None:
        """`observations` are of one rule, oldest first."""
        latest = {own.label: own for own in observations if own.job.succeeded and own.job.peak_mib}
        self._group(latest.values())
        self._margin = 1.0
        for observation in observations:
            if not observation.job.succeeded:
                self._note_lower_bound(observation, latest)
        if not all(observation.job.succeeded for observation in latest.values()):
            self._group(latest.values())

    def most(self, job: Described) -> float | None:
        """Return None if no job like it has been measured."""
        mib = self._most(job)
        return mib and mib * self._margin

    @property
    def largest(self) -> float:
        return max((peak.mib for peak in self._peaks), default=0) * self._margin

    def by_wildcard(self) -> tuple[str, dict[str, float]] | None:
        """Return the wildcard that alone tells how much a job takes, if any, and the most for each value."""
        for grouping in self._groupings:
            if len(grouping.names) == 1 and (most := self._most_by_value(grouping)):
                return grouping.names[0], most
        return None

    def _most_by_value(self, grouping: _Grouping) -> dict[str, float] | None:
        """Return None unless the values clearly differ."""
        most = {
            value or "": (group.most(None) or 0) * self._margin for (value,), group in grouping.groups.items()
        }
        least = min(most.values())
        if not least or max(most.values()) <= _MUCH_LARGER * least + _NOISE_MIB:
            return None
        is_only_wildcard = len(self._groupings[-1].names) == 1
        has_repeats = any(len(group.peaks) > 1 for group in grouping.groups.values())
        return most if has_repeats or is_only_wildcard else None

    def _note_lower_bound(self, observation: Observation, latest: dict[str, Observation]) -> None:
        """A job that failed or still runs joins `latest` if it has taken more than we would guess."""
        job = observation.job
        later = latest.get(observation.label)
        if later and later.job.succeeded and later.job.started > job.started:
            booked = job.booked_mib or math.inf
            if job.out_of_memory and _least_mib(observation) > booked >= (later.job.peak_mib or 0):
                # It fitted its share when it ran again, so the rule has spikes that sampling misses.
                self._margin = _MUCH_LARGER
        elif _least_mib(observation) > _HEADROOM * (self._most(job) or math.inf):
            latest[observation.label] = observation

    def _most(self, job: Described) -> float | None:
        return min(filter(None, (grouping.most(job) for grouping in self._groupings)), default=None)

    def _group(self, observations: Iterable[Observation]) -> None:
        peaks = [
            _Peak(log_size(observation.job) or math.inf, _least_mib(observation), observation)
            for observation in observations
        ]
        self._peaks = peaks
        names = tuple(dict.fromkeys(name for peak in peaks for name in peak.observation.job.wildcards))
        fewer = chain.from_iterable(combinations(names, count) for count in range(len(names)))
        groupings = (
            _Grouping(chosen, [name for name in names if name not in chosen], peaks)
            for chosen in (*islice(fewer, _MAX_GROUPINGS), names)
        )
        self._groupings = [own for own in groupings if all(group.is_alike for group in own.groups.values())]


def since_last_change(observations: Sequence[Observation]) -> list[Observation]:
    """Leave out the runs that later ones contradict, as after a change of the code."""
    kept: list[Observation] = []
    for _, own in groupby(sorted(observations, key=attrgetter("run"), reverse=True), attrgetter("run")):
        earlier = list(own)
        if kept and _is_contradicted(earlier, kept[-_WITNESSES:]):
            break
        kept = earlier + kept
    return kept


def _is_contradicted(run: list[Observation], witnesses: list[Observation]) -> bool:
    peaks = Peaks(run)
    labels = {observation.label for observation in run}
    votes = 0
    against = 0
    for witness in witnesses:
        if expected := peaks.most(witness.job):
            own_votes = _VOTES if witness.label in labels else 1
            votes += own_votes
            against += own_votes if _is_far_from(expected, witness) else 0
    return against >= max(_VOTES, votes / 2)


def _is_far_from(expected: float, observation: Observation) -> bool:
    mib = _least_mib(observation)
    if mib > _FAR_ABOVE * expected + _NOISE_MIB:
        return True
    return observation.job.succeeded and 0 < mib < _FAR_BELOW * expected - _NOISE_MIB


def with_headroom(mib: float) -> int:
    """Sampling misses short spikes, and the next job may be a little larger."""
    return math.ceil(int(mib) * _HEADROOM) + _NOISE_MIB


def _least_mib(observation: Observation) -> float:
    job = observation.job
    if job.out_of_memory and job.shared and job.booked_mib and not job.squeezed_by:
        return max(job.booked_mib, job.peak_mib or 0) * _MUCH_LARGER
    return job.peak_mib or 0


def _form(value: str) -> str:
    return re.sub(r"[0-9]+", "#", value)
