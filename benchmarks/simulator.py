"""Drives the real policy on a simulated clock, to try hundreds of DAGs in seconds."""

import heapq
import time
from statistics import fmean

from snakemake_executor_plugin_gpuslots.policy.card import Card, Party
from snakemake_executor_plugin_gpuslots.policy.device import Device
from snakemake_executor_plugin_gpuslots.policy.estimates import Estimates
from snakemake_executor_plugin_gpuslots.policy.ordering import Node, Rank, outlooks
from snakemake_executor_plugin_gpuslots.policy.outcome import Outcome
from snakemake_executor_plugin_gpuslots.policy.plan import Scene, plan
from snakemake_executor_plugin_gpuslots.policy.queue import Kind, Queue, Task
from snakemake_executor_plugin_gpuslots.policy.request import Request
from snakemake_executor_plugin_gpuslots.policy.text import job_label

from .scenarios import SCENARIOS, lower_bound, make, tangle

ME = Party("run", "user")


class Simulation:
    def __init__(self, jobs, cards=4, cores=8, declared=True, estimates=None):
        self.devices = {str(i): Device(i, str(i), "card", 24576) for i in range(cards)}
        self.cores, self.declared, self.estimates = cores, declared, estimates or Estimates()
        self.left = {job: [] for job in jobs}  # with their followers
        for job in jobs:
            for before in job.after:
                self.left[before].append(job)
        self.now, self.queue, self.running = 0.0, Queue(), []
        self.schedule = {}  # job -> its start, and its cards

    def run(self):
        """Returns the time at which the last job ends."""
        self._look_ahead()
        for job in [job for job in self.left if not job.after]:
            self._enqueue(job)
        while self.left:
            for start in plan(self.queue, self._scene()).starts:
                job = start.task.job
                self.queue.start(start.task, self.now)
                self.schedule[job] = self.now, sum(start.placement, ())
                heapq.heappush(self.running, (self.now + job.seconds, job.name, start))
            self.now, _, start = heapq.heappop(self.running)
            self._finish(start.task.job)
        return self.now

    def _scene(self):
        cards = {uuid: Card(device) for uuid, device in self.devices.items()}
        for _, _, start in self.running:
            began, uuids = self.schedule[start.task.job]
            seconds = self._seconds(start.task.job)
            for uuid in uuids:
                cards[uuid] = cards[uuid].book(
                    start.requests[0], ME, seconds and began + seconds, start.filler
                )
        return Scene(self.now, cards, ME, {"cores": self.cores - len(self.running)})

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
        label = job_label(job.rule, {"i": job.number})
        return self.estimates.seconds(job.rule, label, job.runtime if self.declared else None)

    def _look_ahead(self):
        nodes = {job: Node(self._seconds(job), job.gpus, followers) for job, followers in self.left.items()}
        self.outlooks = outlooks(nodes, len(self.devices))
        self.queue.rerank(self._appraise)

    def _appraise(self, task):
        urgency, path, _ = self.outlooks[task.job]
        task.rank, task.seconds = Rank(0, False, urgency, path, -task.job.number), self._seconds(task.job)

    def _enqueue(self, job):
        requests = (Request(job.gpus, tuple(self.devices)),) if job.gpus else ()
        task = Task(
            job, Kind(job.rule, requests, (("cores", 1),), not job.gpus and self.outlooks[job].feeds), ()
        )
        self._appraise(task)
        self.queue.add(task, self.now)


def main():
    print(f"{'makespan / lower bound':24}{'DAGs':>6}  declared   unknown   2nd run   seconds")
    cases = [(name, scenario, {}, 200) for name, scenario in SCENARIOS.items()]
    cases += [
        (f"random, {n} cards", tangle, {"cards": n}, seeds) for n, seeds in ((2, 100), (8, 50), (64, 3))
    ]
    for name, scenario, options, seeds in cases:
        began, cards, rows = time.monotonic(), options.get("cards", 4), []
        for jobs in (make(scenario, seed, **options) for seed in range(seeds)):
            learnt = Estimates()
            runs = [(True, None), (False, learnt), (False, learnt)]
            bound = lower_bound(jobs, cards, 2 * cards)
            rows.append([Simulation(jobs, cards, 2 * cards, *run).run() / bound for run in runs])
        means = "".join(f"{fmean(column):10.3f}" for column in zip(*rows, strict=True))
        print(f"{name:24}{seeds:6}{means}{time.monotonic() - began:10.1f}")


if __name__ == "__main__":
    main()
