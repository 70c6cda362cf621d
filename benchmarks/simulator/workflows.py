"""One run of a DAG, ranked and estimated as the plugin does it."""

from snakemake_executor_plugin_gpuslots.model.job import Job, Outcome
from snakemake_executor_plugin_gpuslots.scheduling.estimates import Estimates
from snakemake_executor_plugin_gpuslots.scheduling.ordering import Node, Rank, outlooks
from snakemake_executor_plugin_gpuslots.scheduling.queue import CORES, Task

from .world import Run, Work, World


class Workflow(Run):
    def __init__(self, steps, cores, declared=True, estimates=None):
        super().__init__("user", [], cores=cores)
        self.declared, self.estimates = declared, estimates or Estimates()
        self.left = {step: [] for step in steps}  # with their followers
        for step in steps:
            for before in step.after:
                self.left[before].append(step)
        self.works = {step: Work(step.seconds, step.gpus) for step in steps}
        self.steps = {work: step for step, work in self.works.items()}

    def begin(self, world):
        self.jobs = {
            step: Job(
                step.rule,
                {"i": str(step.number)},
                world.request(work),
                runtime=step.runtime * self.declared or None,
            )
            for step, work in self.works.items()
        }
        self._look_ahead(world)
        for step in [step for step in self.left if not step.after]:
            self._enqueue(step, world)

    def finished(self, task, world):
        step = self.steps[task.handle]
        job, followers = self.jobs[step], self.left.pop(step)
        self.estimates.learn(
            Outcome(job.rule, job.wildcards, 0, runtime=job.runtime, seconds=step.seconds, exit_code=0)
        )
        if self.estimates.has_news():
            self._look_ahead(world)
        for follower in followers:
            if not any(before in self.left for before in follower.after):
                self._enqueue(follower, world)

    def appraise(self, task):
        step = self.steps[task.handle]
        urgency, path, _ = self.outlooks[step]
        task.rank, task.seconds = (
            Rank(0, False, urgency, path, -step.number),
            self.estimates.seconds(self.jobs[step]),
        )

    def _look_ahead(self, world):
        nodes = {
            s: Node(self.estimates.seconds(self.jobs[s]), s.gpus, after) for s, after in self.left.items()
        }
        self.outlooks = outlooks(nodes, len(world.gpus))
        self.queue.update(self.appraise, world.now)
        for task in self.queue.running:
            self.appraise(task)
            for job in task.gpu_jobs:
                job.lease.ends = task.ends

    def _enqueue(self, step, world):
        feeds = not step.gpus and self.outlooks[step].feeds
        task = Task([self.jobs[step]], ((CORES, 1),), feeds, handle=self.works[step])
        self.appraise(task)
        self.queue.add(task, world.now)


def makespan(steps, gpus=4, cores=8, declared=True, estimates=None):
    run = Workflow(steps, cores, declared, estimates)
    World([run], gpus).run()
    return max(work.started + work.seconds for work in run.works.values())
