"""A run's jobs that have yet to end, with what we expect of each."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from itertools import chain
from statistics import fmean, median

from ..model.gpu import Gpu
from ..model.job import Job
from ..model.request import Request
from .effects import BETWEEN
from .estimator import Estimates
from .graph import Node, look_ahead, play_out
from .observations import Observation, log_size
from .times import seconds_of

# Jobs that are listed in an order keep to it, unless one is longer by this factor and by some seconds.
_CLEARLY_LONGER = 1.5
_SMALL_SECONDS = 5
_SLOWED_BY_A_TRIAL = 1.5  # A job that `auto` tries with more neighbours may take this much longer.
_CURIOSITY = 3  # The first job with a setting counts as so many deviations longer.

_Setting = tuple[str, str, str]  # A setting is a rule, a wildcard and its value.


class Forecast:
    """From the estimates and the graph, it tells each job's weight, its request and the time left."""

    def __init__(self, estimates: Estimates) -> None:
        self.estimates = estimates
        self.jobs: dict[Job, None] = {}  # They are in the order in which they were listed.
        self.graph: dict[Job, Node] = {}  # Each job comes after its followers.
        self.host_parts: dict[str, float] = {}  # A job of each rule takes this part of the run's cores.
        self.gpu_work = 0.0  # All GPU jobs together need so many seconds of each GPU.
        self._unshared_work = 0.0  # They would need so many if none shared a GPU.
        self._sizes: dict[str, int | None] = {}  # These are the GPUs' sizes, by UUID.
        self._usual_size: dict[str, float] = {}  # Each rule's inputs usually have this size.
        self._usual_seconds: dict[str, float] = {}  # Each rule's jobs usually take this long.
        self._typical_seconds = 1.0  # With no time known, a path is a count of jobs.
        self._requests: dict[Job, Request] = {}

    def lay_out(self, followers: Mapping[Job, Sequence[Job]]) -> None:
        self.jobs = dict.fromkeys(followers)
        self.graph = {job: Node(followers[job]) for job in TopologicalSorter(followers).static_order()}

    def add(self, job: Job, followers: Sequence[Job]) -> None:
        self.jobs[job] = None
        self.graph[job] = Node(followers)

    def remove(self, job: Job) -> None:
        self.jobs.pop(job, None)
        self.graph.pop(job, None)
        self._requests.pop(job, None)

    def refresh(self, running: Mapping[Job, Observation], pool: Sequence[Gpu], gpus: int) -> None:
        """Estimate all jobs anew, for a run that may hold `gpus` of `pool`. The cost grows with the jobs."""
        self.estimates.update(running.values(), self.jobs)
        self._sizes = {gpu.uuid: gpu.memory_mib for gpu in pool}
        for job in self.jobs:
            self._estimate(job, running.get(job))
        self._find_what_is_usual()
        on_gpus = (self.graph[job].seconds or 0 for job in self.jobs if job.spec.request)
        self._unshared_work = sum(on_gpus) / max(gpus, 1)
        for job in self.jobs:
            self._choose_request(job)
            self._weigh(job)
        self.gpu_work = sum(node.weight * node.gpus for node in self.graph.values()) / max(gpus, 1)
        self._favour_new_settings()
        look_ahead(self.graph)

    def add_ready(self, jobs: Sequence[Job], host_part: float) -> None:
        """Take in jobs that start together, whose inputs and resources are known only now."""
        for job in jobs:
            self.jobs[job] = None
            self.graph.setdefault(job, Node(()))
            self.host_parts[job.rule] = host_part / len(jobs)

    def estimate(self, job: Job) -> None:
        """Estimate just one job that has become ready, when there is no time to `refresh`."""
        self._estimate(job, None)
        self._choose_request(job)
        self._weigh(job)

    def request_of(self, job: Job) -> Request:
        return self._requests[job]

    def expected(self, running: Observation) -> float | None:
        """Return a running job's whole time. It stays put if the job overruns, so nobody waits on for it."""
        times = self.estimates.of(running.job.rule).times
        return seconds_of(times.usual(running).mean) if times else self.estimates.seconds(running.job)

    def time_left(self, gpus: int) -> tuple[float | None, list[str]]:
        """Return the time left on so many GPUs, and the rules of unknown time. CPU rules may be left out."""
        untimed = [job for job in self.jobs if self.graph[job].seconds is None and not job.spec.runs_nothing]
        rules = sorted({job.rule for job in untimed})
        work = self._work_by_gpus()
        if any(job.spec.request for job in untimed) or (untimed and not work) or (work and not gpus):
            return None, rules
        # Jobs that may use only some GPUs can take longer than the whole run's schedule suggests.
        bounds = (seconds / len(uuids) for uuids, seconds in work.items())
        return max([play_out(self.graph, gpus), *bounds]), rules

    def _work_by_gpus(self) -> dict[tuple[str, ...], float]:
        work: defaultdict[tuple[str, ...], float] = defaultdict(float)
        for job in self.jobs:
            if request := job.spec.request:
                work[request.gpus] += (self.graph[job].seconds or 0) * self.graph[job].gpus
        return work

    def _estimate(self, job: Job, running: Observation | None) -> None:
        node = self.graph[job]
        node.running = running is not None
        node.host = self.host_parts.get(job.rule, 0)
        node.seconds = 0 if job.spec.runs_nothing else self.estimates.seconds(job)
        if not running or not node.seconds:
            return
        if times := self.estimates.of(job.rule).times:
            node.seconds = times.left(running)
        else:
            left = node.seconds - (running.job.seconds or 0)
            node.seconds = left if left > 0 else None

    def _find_what_is_usual(self) -> None:
        sizes = defaultdict(list)
        seconds = defaultdict(list)
        for job in self.jobs:
            node = self.graph[job]
            if (size := log_size(job)) is not None:
                sizes[job.rule].append(size)
            if node.seconds and not node.running:
                seconds[job.rule].append(node.seconds)
        self._usual_size = {rule: fmean(own) for rule, own in sizes.items()}
        self._usual_seconds = {rule: median(own) for rule, own in seconds.items()}
        self._typical_seconds = median(list(chain(*seconds.values())) or [1.0])

    def _choose_request(self, job: Job) -> None:
        node = self.graph[job]
        request = job.spec.request
        if not request:
            return
        if node.running and job.grant:
            parts = job.grant.lease.parts
            node.gpus = sum(self._part(part.uuid, float(part.share), part.memory_mib) for part in parts)
            return
        if job.spec.auto:
            request = self.estimates.request(job, request, self._sizes, self._most_to_try(job))
        self._requests[job] = request
        node.gpus = request.count * self._part(request.gpus[0], float(request.share), request.memory_mib)

    def _most_to_try(self, job: Job) -> float:
        """Tell how many jobs may try to share with this one. A long job could hold up the whole run."""
        seconds = self.graph[job].seconds
        if not seconds or seconds <= _CLEARLY_LONGER * self._usual_seconds.get(job.rule, math.inf):
            return math.inf
        return self._unshared_work / (_SLOWED_BY_A_TRIAL * seconds)

    def _part(self, uuid: str, share: float, mib: int | None) -> float:
        """Return a job's part of a GPU, counting the room that is left when the GPU is full of such jobs."""
        by_memory = mib / (self._sizes.get(uuid) or mib) if mib else 0
        jobs_that_fit = math.floor(1 / max(share, by_memory) + 1e-6)
        return 1 / max(1, jobs_that_fit)

    def _weigh(self, job: Job) -> None:
        node = self.graph[job]
        node.weight = self._typical_seconds if node.seconds is None else node.seconds
        if job.spec.in_order and not node.running:
            usual = self._usual_seconds.get(job.rule, node.weight) + _SMALL_SECONDS
            steps = round(math.log((node.weight + _SMALL_SECONDS) / usual, _CLEARLY_LONGER))
            node.weight = usual * _CLEARLY_LONGER**steps
        size = log_size(job)
        if size is not None and not self.estimates.knows_size(job.rule):
            node.weight *= math.exp(size - self._usual_size.setdefault(job.rule, size))

    def _favour_new_settings(self) -> None:
        """The first job with a wildcard's value tells us of all the others that have it."""
        waiting = [job for job in self.jobs if self._may_explore(job)]
        untried = self._untried_settings(waiting)
        if not untried:
            return
        waiting.sort(key=lambda job: -self.graph[job].weight)
        # Jobs with several new values choose first, so that one wave tries as many values as it can.
        for at_least in (2, 1):
            for job in waiting:
                own = [setting for setting in _settings_of(job) if setting in untried]
                if len(own) >= at_least:
                    for setting in own:
                        self.graph[job].weight *= self._worth_of_trying(setting, untried.pop(setting))

    def _may_explore(self, job: Job) -> bool:
        return (
            bool(job.spec.request and job.wildcards) and not job.spec.in_order and not self.graph[job].running
        )

    def _untried_settings(self, jobs: Sequence[Job]) -> dict[_Setting, int]:
        """Return the untried settings that several jobs have, each with the number of those jobs."""
        counts = Counter(setting for job in jobs for setting in _settings_of(job))
        return {
            (rule, name, value): count
            for (rule, name, value), count in counts.items()
            if count > 1 and (name, value) not in self.estimates.of(rule).seen
        }

    def _worth_of_trying(self, setting: _Setting, jobs: int) -> float:
        rule, name, _ = setting
        times = self.estimates.of(rule).times
        doubt = min(times.doubt(name), 1) if times else BETWEEN
        return math.exp(_CURIOSITY * math.sqrt(doubt) * (1 - 1 / jobs))


def _settings_of(job: Job) -> list[_Setting]:
    return [(job.rule, name, value) for name, value in job.wildcards.items()]
