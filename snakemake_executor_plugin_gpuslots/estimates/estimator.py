"""The one estimator: what jobs that have run, or still run, tell of the next. docs/auto.md explains it."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from itertools import islice
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from ..model.failure import Failure
from ..model.job import Job, Outcome, RunStart
from ..model.lease import LEAST_RAM_MIB
from ..model.request import Request
from .observations import Described, Observation
from .peaks import Peaks, since_last_change, with_headroom
from .sharing import Sharing
from .times import Times, seconds_of

# Models are fitted to so many of a rule's latest jobs, so that a long history costs no more than a short one.
FITTED_JOBS = 200
_KEPT_OF_A_JOB = 3  # We keep so many observations of each job.
_RAM_HEADROOM = 1.05  # A job that takes more counts with what it takes, so little is needed.
_KEPT_SCALES = 100
_NEGLIGIBLE_WORK = 0.1  # Work that was cut short counts only beyond this part of a job's time.


class _JobsPast(NamedTuple):
    serial: int  # Jobs are numbered in the order in which we first heard of them.
    observations: list[Observation]


class _RulesPast:
    """What we remember of one rule's jobs."""

    def __init__(self) -> None:
        self._by_label: dict[str, _JobsPast] = {}  # The job that ran last is last.

    def add(self, observation: Observation) -> None:
        past = self._by_label.pop(observation.label, None) or _JobsPast(len(self._by_label), [])
        self._by_label[observation.label] = past
        past.observations.append(observation)
        if len(past.observations) > _KEPT_OF_A_JOB:
            # Those that a newer one repeats go first, so that we remember what other steps were like.
            kinds = [(old.job.succeeded, old.step) for old in past.observations]
            repeated = (number for number, kind in enumerate(kinds) if kind in kinds[number + 1 :])
            del past.observations[next(repeated, 0)]

    def latest(self) -> list[Observation]:
        """Return the observations of the latest jobs, the oldest first."""
        jobs = sorted(islice(reversed(self._by_label.values()), FITTED_JOBS), key=attrgetter("serial"))
        observations = [observation for job in jobs for observation in job.observations]
        return sorted(observations, key=attrgetter("run", "job.started"))

    def last_success(self, label: str) -> Outcome | None:
        past = self._by_label.get(label)
        outcomes = (observation.job for observation in reversed(past.observations)) if past else ()
        return next((outcome for outcome in outcomes if outcome.succeeded), None)


class RuleEstimates:
    """These are a rule's estimates as of one moment. Each part is worked out when it is first needed."""

    def __init__(self, past: _RulesPast, running: Sequence[Observation], by_runtime: bool) -> None:
        self._past = past
        self._observations = past.latest()
        self._labels = {observation.label for observation in self._observations}
        self._running = running
        self._by_runtime = by_runtime
        self._good = [observation for observation in self._observations if observation.job.succeeded]

    @cached_property
    def times(self) -> Times | None:
        return Times(self._good, self._by_runtime, self._running) if self._good else None

    @cached_property
    def peaks(self) -> Peaks:
        return Peaks(since_last_change([*self._observations, *self._running]))

    def ram_mib(self, job: Described) -> int:
        """Return the most RAM that jobs like this one have taken, or else that any of the rule's has."""
        if self.most_ram_mib < LEAST_RAM_MIB:
            return 0
        outcome = self.from_long_ago(job)
        mib = (
            max(self._ram_peaks.most(job) or 0, (outcome and outcome.peak_ram_mib) or 0) or self.most_ram_mib
        )
        return round(mib * _RAM_HEADROOM) if mib >= LEAST_RAM_MIB else 0

    @cached_property
    def most_ram_mib(self) -> int:
        return max((own.job.peak_ram_mib or 0 for own in [*self._observations, *self._running]), default=0)

    @cached_property
    def _ram_peaks(self) -> Peaks:
        return Peaks(since_last_change([own.of_ram() for own in [*self._observations, *self._running]]))

    @cached_property
    def sharing(self) -> Sharing:
        return Sharing(self._good, self._by_runtime)

    @cached_property
    def seen(self) -> set[tuple[str, str]]:
        """Return the wildcards' values that have been tried."""
        return {pair for own in [*self._good, *self._running] for pair in own.job.wildcards.items()}

    def from_long_ago(self, job: Described) -> Outcome | None:
        """Return what this very job took on the same input, if that was before the jobs that we fit."""
        if job.label in self._labels:
            return None
        outcome = self._past.last_success(job.label)
        return outcome if outcome and job.input_bytes in (None, outcome.input_bytes) else None


class Estimates:
    """What it learns counts from the next `update` on."""

    def __init__(self) -> None:
        self._past: defaultdict[str, _RulesPast] = defaultdict(_RulesPast)
        self._rules: dict[str, RuleEstimates] = {}
        self._cut_short = defaultdict[str, float](float)  # Each job has run so long since its last success.
        self._outdated: set[str] = set()
        self._running: dict[str, list[Observation]] = {}
        self._by_runtime: set[str] = set()  # The jobs of these rules declare different runtimes.
        self._scales: deque[float] = deque(maxlen=_KEPT_SCALES)  # A declared minute took so many seconds.
        self._scale = 60.0

    def learn(self, job: Outcome, run: RunStart) -> None:
        """We learn only the memory of a job that is not done, or that may have resumed from a checkpoint."""
        if self._may_have_resumed(job):
            job = replace(job, cause=Failure.REQUEUED)
        if job.seconds is None or not (
            job.succeeded or job.peak_mib or job.peak_ram_mib or job.out_of_memory
        ):
            return
        self._past[job.rule].add(Observation.of(job, run))
        self._outdated.add(job.rule)
        if job.succeeded and job.runtime:
            self._scales.append(job.seconds / job.runtime)

    def learn_run(self, jobs: Iterable[Outcome], run: RunStart) -> None:
        for job in jobs:
            self.learn(job, run)

    def update(self, running: Iterable[Observation] = (), to_come: Iterable[Described] = ()) -> None:
        self._outdated.update(self._running)
        self._running = {}
        for observation in running:
            self._running.setdefault(observation.job.rule, []).append(observation)
        self._note_runtimes(to_come)
        for rule in self._outdated.union(self._running):
            self._rules.pop(rule, None)
        self._outdated = set()
        self._scale = median(self._scales or [60])

    def of(self, rule: str) -> RuleEstimates:
        if rule not in self._rules:
            running = self._running.get(rule, ())
            self._rules[rule] = RuleEstimates(self._past[rule], running, rule in self._by_runtime)
        return self._rules[rule]

    def seconds(self, job: Described) -> float | None:
        """Return the time to expect. Until a job of its rule has ended, that is its `runtime`, to scale."""
        rule = self.of(job.rule)
        if outcome := rule.from_long_ago(job):
            return outcome.seconds
        if rule.times:
            return rule.times.seconds(job)
        return job.runtime and seconds_of(math.log(job.runtime * self._scale or 1e-3))

    def knows_size(self, rule: str) -> bool:
        """Tell whether `seconds` can tell the rule's large jobs from its small ones."""
        times = self.of(rule).times
        return rule in self._by_runtime or bool(times and times.has_sizes)

    def request(
        self, job: Job, request: Request, sizes: Mapping[str, int | None], most_to_try: float = math.inf
    ) -> Request:
        """Guess a share for a job that declared none, or leave it a whole GPU. `sizes` are the GPUs'."""
        rule = self.of(job.rule)
        outcome = rule.from_long_ago(job)
        peak = max(rule.peaks.most(job) or 0, (outcome.peak_mib or 0) if outcome else 0)
        if not peak:
            return request
        together = rule.sharing.jobs_per_gpu(job, most_to_try)
        if together == 1:
            return request
        large_enough = tuple(uuid for uuid in request.gpus if (sizes.get(uuid) or math.inf) >= peak)
        return replace(
            request,
            gpus=large_enough or request.gpus,
            share=Fraction(1, together),  # Slots stand for compute here.
            memory_mib=with_headroom(peak),
            guessed=True,
        )

    def _may_have_resumed(self, job: Outcome) -> bool:
        """Tell whether a success followed much work that was cut short. Call it for each attempt in turn."""
        if job.succeeded:
            return self._cut_short.pop(job.label, 0) > _NEGLIGIBLE_WORK * (job.seconds or 0)
        if job.seconds is None:  # It was killed with its run, and nobody knows when.
            self._cut_short[job.label] = math.inf
        elif not job.out_of_memory:
            self._cut_short[job.label] += job.seconds
        return False

    def _note_runtimes(self, jobs: Iterable[Described]) -> None:
        first: dict[str, float] = {}
        for job in jobs:
            differs = job.runtime and first.setdefault(job.rule, job.runtime) != job.runtime
            if differs and job.rule not in self._by_runtime:
                self._by_runtime.add(job.rule)
                self._outdated.add(job.rule)
