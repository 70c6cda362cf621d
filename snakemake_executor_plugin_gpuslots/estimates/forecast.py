"""A run's jobs that have yet to end, with what we expect of each. A job's key is its `handle`."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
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

_CLEARLY = 1.5
_SMALL_SECONDS = 5
_CURIOSITY = 3  # how many deviations longer a job counts if it is the first with its setting


class Forecast:
    def __init__(self, estimates: Estimates) -> None:
        self.estimates = estimates
        self.jobs: dict[Hashable, Job] = {}  # in the order in which they were listed
        self.host_parts: dict[str, float] = {}  # by rule
        self.graph: dict[Hashable, Node] = {}
        self._sizes: dict[str, int | None] = {}  # of the GPUs
        self._usual_size: dict[str, float] = {}  # of each rule's inputs
        self._usual_seconds: dict[str, float] = {}
        self._requests: dict[Hashable, Request] = {}
        self._typical = 1.0
        self.gpu_work = 0.0
        self._unshared_work = 0.0

    def lay_out(self, jobs: Iterable[Job], followers: Mapping[Hashable, Sequence[Hashable]]) -> None:
        self.jobs = {job.handle: job for job in jobs}
        self.graph = {key: Node(followers[key]) for key in TopologicalSorter(followers).static_order()}

    def remove(self, key: Hashable) -> None:
        self.graph.pop(key, None)
        self._requests.pop(key, None)
        self.jobs.pop(key, None)

    def refresh(self, running: Mapping[Hashable, Observation], pool: Sequence[Gpu], gpus: int) -> None:
        """Costs as much as there are jobs left. The run may hold `gpus` of `pool`."""
        self.estimates.update(running.values(), self.jobs.values())
        self._sizes = {gpu.uuid: gpu.memory_mib for gpu in pool}
        sizes = defaultdict(list)
        seconds = defaultdict(list)
        for key, job in self.jobs.items():
            self._estimate(job, running.get(key))
            if job.input_bytes is not None:
                sizes[job.rule].append(log_size(job) or 0)
            if (node := self.graph[key]).seconds and not node.running:
                seconds[job.rule].append(node.seconds)
        self._usual_size = {rule: fmean(own) for rule, own in sizes.items()}
        self._usual_seconds = {rule: median(own) for rule, own in seconds.items()}
        # With nothing known, a path is a count of jobs.
        self._typical = median(list(chain(*seconds.values())) or [1.0])
        on_gpus = (self.graph[key].seconds or 0 for key, job in self.jobs.items() if job.request)
        self._unshared_work = sum(on_gpus) / max(gpus, 1)
        for job in self.jobs.values():
            self._choose_request(job)
            self._weigh(job)
        self.gpu_work = sum(node.weight * node.gpus for node in self.graph.values()) / max(gpus, 1)
        self._favour_new_settings()
        look_ahead(self.graph)

    def add_ready(self, jobs: Sequence[Job], host_part: float) -> None:
        """Their inputs, and so their resources, are known only now. They start together."""
        for job in jobs:
            self.graph.setdefault(job.handle, Node(()))
            self.jobs[job.handle] = job
            self.host_parts[job.rule] = host_part / len(jobs)

    def estimate(self, job: Job) -> None:
        """For a job that has become ready, when there is no time to `refresh`."""
        self._estimate(job, None)
        self._choose_request(job)
        self._weigh(job)

    def request_of(self, job: Job) -> Request:
        return self._requests[job.handle]

    def expected(self, running: Observation) -> float | None:
        """A running job's whole time. It stays put when the job overruns, so that nobody waits on for it."""
        times = self.estimates.of(running.job.rule).times
        return seconds_of(times.usual(running).mean) if times else self.estimates.seconds(running.job)

    def time_left(self, gpus: int) -> tuple[float | None, list[str]]:
        """With so many GPUs. Also the rules of unknown time: CPU rules among them are left out of the sum."""
        pairs = [(job, self.graph[key]) for key, job in self.jobs.items() if not job.runs_nothing]
        unknown = {job.rule: bool(job.request) for job, node in pairs if node.seconds is None}
        work = defaultdict[tuple[str, ...], float](float)  # by the GPUs that it can use
        for job, node in pairs:
            if job.request:
                work[job.request.gpus] += (node.seconds or 0) * node.gpus
        if any(unknown.values()) or (unknown and not work) or (work and not gpus):
            return None, sorted(unknown)
        return max([play_out(self.graph, gpus), *(s / len(own) for own, s in work.items())]), sorted(unknown)

    def _estimate(self, job: Job, running: Observation | None) -> None:
        node = self.graph[job.handle]
        node.running = running is not None
        node.host = self.host_parts.get(job.rule, 0)
        node.seconds = 0 if job.runs_nothing else self.estimates.seconds(job)
        if running and node.seconds:
            times = self.estimates.of(job.rule).times
            so_far = running.job.seconds or 0
            node.seconds = (
                times.left(running) if times else node.seconds - so_far if node.seconds > so_far else None
            )

    def _choose_request(self, job: Job) -> None:
        node = self.graph[job.handle]
        request = job.request
        if request and node.running and job.lease:
            node.gpus = sum(self._part(p.uuid, float(p.share), p.memory_mib) for p in job.lease.parts)
        elif request:
            if job.auto:
                # A trial of more neighbours may go badly. A long job would then hold up the whole run.
                long = node.seconds and node.seconds > 1.5 * self._usual_seconds.get(job.rule, math.inf)
                most = self._unshared_work / (1.5 * node.seconds) if node.seconds and long else math.inf
                request = self.estimates.request(job, request, self._sizes, most)
            self._requests[job.handle] = request
            node.gpus = request.count * self._part(request.gpus[0], float(request.share), request.memory_mib)

    def _part(self, uuid: str, share: float, mib: int | None) -> float:
        """Of a GPU, counting the room that is left over when it is full of such jobs."""
        part = max(share, mib / (self._sizes.get(uuid) or mib) if mib else 0)
        return 1 / max(1, math.floor(1 / part + 1e-6))

    def _weigh(self, job: Job) -> None:
        node = self.graph[job.handle]
        node.weight = self._typical if node.seconds is None else node.seconds
        if job.in_order and not node.running:  # only a clear difference counts
            usual = self._usual_seconds.get(job.rule, node.weight) + _SMALL_SECONDS
            node.weight = usual * _CLEARLY ** round(
                math.log((node.weight + _SMALL_SECONDS) / usual, _CLEARLY)
            )
        if job.input_bytes is not None and not self.estimates.knows_size(job.rule):
            size = log_size(job) or 0
            node.weight *= math.exp(size - self._usual_size.setdefault(job.rule, size))

    def _favour_new_settings(self) -> None:
        """The first job with a wildcard's value tells us of all the others that have it."""
        waiting = [
            job
            for key, job in self.jobs.items()
            if job.request and job.wildcards and not (job.in_order or self.graph[key].running)
        ]
        counts = Counter((job.rule, pair) for job in waiting for pair in job.wildcards.items())
        new = {key: n for key, n in counts.items() if n > 1 and key[1] not in self.estimates.of(key[0]).seen}
        waiting.sort(key=lambda job: -self.graph[job.handle].weight)
        # Jobs with several new values choose first, so that one wave tries as many values as it can.
        for at_least in (2, 1) if new else ():
            for job in waiting:
                own = [pair for pair in job.wildcards.items() if (job.rule, pair) in new]
                for pair in own if len(own) >= at_least else ():
                    times = self.estimates.of(job.rule).times
                    sharing = new.pop((job.rule, pair))
                    doubt = min(times.doubt(pair[0]), 1) if times else BETWEEN
                    self.graph[job.handle].weight *= math.exp(
                        _CURIOSITY * math.sqrt(doubt) * (1 - 1 / sharing)
                    )
