"""Drives the real policy on a simulated clock, to try hundreds of DAGs in seconds."""

import heapq
import time
from statistics import fmean

from snakemake_executor_plugin_gpuslots.model.gpu import Gpu
from snakemake_executor_plugin_gpuslots.model.job import Job, Outcome
from snakemake_executor_plugin_gpuslots.model.lease import Ticket
from snakemake_executor_plugin_gpuslots.model.request import Request
from snakemake_executor_plugin_gpuslots.scheduling.estimates import Estimates
from snakemake_executor_plugin_gpuslots.scheduling.occupancy import GpuState
from snakemake_executor_plugin_gpuslots.scheduling.ordering import Node, Rank, outlooks
from snakemake_executor_plugin_gpuslots.scheduling.plan import Plan, RoundInput
from snakemake_executor_plugin_gpuslots.scheduling.queue import Queue, Task

from .scenarios import SCENARIOS, lower_bound, make, tangle

ME = Ticket("run", 1, 0, (), ())


class Simulation:
    def __init__(self, jobs, gpus=4, cores=8, declared=True, estimates=None):
        self.devices = {str(i): Gpu(i, str(i), "GPU", 24576) for i in range(gpus)}
        self.cores, self.declared, self.estimates = cores, declared, estimates or Estimates()
        self.left = {job: [] for job in jobs}  # with their followers
        for job in jobs:
            for before in job.after:
                self.left[before].append(job)
        self.now, self.queue, self.running = 0.0, Queue(), []
        self.schedule = {}  # job -> its start, and its GPUs

    def run(self):
        """Returns the time at which the last job ends."""
        self._look_ahead()
        for job in [job for job in self.left if not job.after]:
            self._enqueue(job)
        while self.left:
            for task, leases in Plan(self.queue, self._round()).starts.items():
                job = task.handle
                self.queue.start(task, self.now)
                self.schedule[job] = self.now, tuple(part.uuid for lease in leases for part in lease.parts)
                heapq.heappush(self.running, (self.now + job.seconds, job.name, job, leases))
            self.now, _, job, _ = heapq.heappop(self.running)
            self._finish(job)
        return self.now

    def _round(self):
        held = []
        for _, _, job, leases in self.running:
            for lease in leases:
                lease.ends = (seconds := self._seconds(job)) and lease.since + seconds
                held.append(lease)
        gpus = {uuid: GpuState(gpu).plus(*held) for uuid, gpu in self.devices.items()}
        return RoundInput(self.now, gpus, ME, {"cores": self.cores - len(self.running)})

    def _finish(self, job):
        followers = self.left.pop(job)
        runtime = job.runtime if self.declared else None
        self.estimates.learn(
            Outcome(job.rule, {"i": job.number}, 0, runtime=runtime, seconds=job.seconds, exit_code=0)
        )
        if self.estimates.has_news():
            self._look_ahead()
        for follower in followers:
            if not any(before in self.left for before in follower.after):
                self._enqueue(follower)

    def _seconds(self, job):
        return self.estimates.seconds(self._as_ours(job))

    def _as_ours(self, job):
        request = Request(job.gpus, tuple(self.devices)) if job.gpus else None
        return Job(job.rule, {"i": job.number}, request, runtime=job.runtime if self.declared else None)

    def _look_ahead(self):
        nodes = {job: Node(self._seconds(job), job.gpus, followers) for job, followers in self.left.items()}
        self.outlooks = outlooks(nodes, len(self.devices))
        self.queue.rerank(self._appraise)

    def _appraise(self, task):
        urgency, path, _ = self.outlooks[task.handle]
        task.rank, task.seconds = (
            Rank(0, False, urgency, path, -task.handle.number),
            self._seconds(task.handle),
        )

    def _enqueue(self, job):
        feeds = not job.gpus and self.outlooks[job].feeds
        task = Task([self._as_ours(job)], (("cores", 1),), feeds, handle=job)
        self._appraise(task)
        self.queue.add(task, self.now)


def main():
    print(f"{'makespan / lower bound':24}{'DAGs':>6}  declared   unknown   2nd run   seconds")
    cases = [(name, scenario, {}, 200) for name, scenario in SCENARIOS.items()]
    cases += [(f"random, {n} GPUs", tangle, {"gpus": n}, seeds) for n, seeds in ((2, 100), (8, 50), (64, 3))]
    for name, scenario, options, seeds in cases:
        began, gpus, rows = time.monotonic(), options.get("gpus", 4), []
        for jobs in (make(scenario, seed, **options) for seed in range(seeds)):
            learnt = Estimates()
            runs = [(True, None), (False, learnt), (False, learnt)]
            bound = lower_bound(jobs, gpus, 2 * gpus)
            rows.append([Simulation(jobs, gpus, 2 * gpus, *run).run() / bound for run in runs])
        means = "".join(f"{fmean(column):10.3f}" for column in zip(*rows, strict=True))
        print(f"{name:24}{seeds:6}{means}{time.monotonic() - began:10.1f}")


if __name__ == "__main__":
    main()
