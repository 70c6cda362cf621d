"""The one estimator: what jobs that have run, or still run, tell of the next. docs/auto.md explains it."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from operator import attrgetter
from statistics import median

from msgspec.structs import replace

from ..model.job import Job, Outcome, RunStart
from ..model.request import Request
from .observations import Described, Observation
from .peaks import Peaks, since_last_change, with_headroom
from .sharing import Sharing
from .times import Times, seconds_of

_KEPT_OF_A_JOB = 3  # observations


class RuleEstimates:
    """As of one moment. Each part is worked out when it is first needed."""

    def __init__(
        self, observations: Sequence[Observation], running: Sequence[Observation], by_runtime: bool
    ) -> None:
        self._observations = observations
        self._running = running
        self._by_runtime = by_runtime
        self._good = [observation for observation in observations if observation.job.succeeded]

    @cached_property
    def times(self) -> Times | None:
        return Times(self._good, self._by_runtime, self._running) if self._good else None

    @cached_property
    def peaks(self) -> Peaks:
        return Peaks(since_last_change([*self._observations, *self._running]))

    @cached_property
    def sharing(self) -> Sharing:
        return Sharing(self._good, self._by_runtime)

    @cached_property
    def seen(self) -> set[tuple[str, str]]:
        return {
            pair
            for observation in [*self._good, *self._running]
            for pair in observation.job.wildcards.items()
        }


class Estimates:
    """What it learns counts from the next `update` on."""

    def __init__(self) -> None:
        self._observations: defaultdict[str, dict[str, list[Observation]]] = defaultdict(
            dict
        )  # by rule and by job
        self._rules: dict[str, RuleEstimates] = {}
        self._outdated: set[str] = set()
        self._running: dict[str, list[Observation]] = {}
        self._by_runtime: set[str] = set()
        self._scales: deque[float] = deque(maxlen=100)  # real seconds for each declared minute
        self._scale = 60.0

    def learn(self, job: Outcome, run: RunStart) -> None:
        if job.seconds is None or not (job.succeeded or job.peak_mib or job.out_of_memory):
            return
        observation = Observation.of(job, run)
        own = self._observations[job.rule].setdefault(observation.label, [])
        own.append(observation)
        if len(own) > _KEPT_OF_A_JOB:
            # Those that a newer one repeats go first, so that we remember what other steps were like.
            kinds = [(old.job.succeeded, old.step) for old in own]
            del own[next((n for n, kind in enumerate(kinds) if kind in kinds[n + 1 :]), 0)]
        self._outdated.add(job.rule)
        if job.succeeded and job.runtime:
            self._scales.append(job.seconds / job.runtime)

    def learn_run(self, jobs: Iterable[Outcome], run: RunStart) -> None:
        for job in jobs:
            self.learn(job, run)

    def update(self, running: Iterable[Observation] = (), to_come: Iterable[Described] = ()) -> None:
        self._outdated.update(self._running)
        self._running = {}
        runtimes = dict[str, float]()
        for observation in running:
            self._running.setdefault(observation.job.rule, []).append(observation)
        for job in to_come:
            if job.runtime and runtimes.setdefault(job.rule, job.runtime) != job.runtime:
                self._outdated.update({job.rule} - self._by_runtime)
                self._by_runtime.add(job.rule)
        for rule in self._outdated.union(self._running):
            self._rules.pop(rule, None)
        self._outdated = set()
        self._scale = median(self._scales or [60])

    def of(self, rule: str) -> RuleEstimates:
        if rule not in self._rules:
            observations = [observation for own in self._observations[rule].values() for observation in own]
            observations.sort(key=attrgetter("run", "job.started"))
            self._rules[rule] = RuleEstimates(
                observations, self._running.get(rule, ()), rule in self._by_runtime
            )
        return self._rules[rule]

    def seconds(self, job: Described) -> float | None:
        """What to expect on average. Until a job of its rule has ended, that is `runtime`, to scale."""
        if times := self.of(job.rule).times:
            return times.seconds(job)
        return job.runtime and seconds_of(math.log(job.runtime * self._scale or 1e-3))

    def knows_size(self, rule: str) -> bool:
        """Whether `seconds` tells the rule's large jobs from its small ones, as far as that can be done."""
        return rule in self._by_runtime or bool((times := self.of(rule).times) and times.has_sizes)

    def request(
        self, job: Job, request: Request, sizes: Mapping[str, int | None], most_to_try: float = math.inf
    ) -> Request:
        """A share for a job that declared none, or a whole GPU while we can't tell. `sizes` are the GPUs'."""
        rule = self.of(job.rule)
        if (peak := rule.peaks.most(job)) is None:
            return request
        gpus = tuple(uuid for uuid in request.gpus if (sizes[uuid] or math.inf) >= peak) or request.gpus
        if (together := rule.sharing.jobs_per_gpu(job, most_to_try)) == 1:
            return request
        # Slots stand for compute here.
        return replace(
            request, gpus=gpus, share=Fraction(1, together), memory_mib=with_headroom(peak), guessed=True
        )
