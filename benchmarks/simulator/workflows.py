"""One run of a DAG, with the plugin's own forecast. Jobs that share a GPU slow each other."""

import math
from collections import Counter
from dataclasses import replace
from itertools import count

from snakemake_executor_plugin_gpuslots.estimates.estimator import Estimates
from snakemake_executor_plugin_gpuslots.estimates.forecast import Forecast
from snakemake_executor_plugin_gpuslots.estimates.observations import Observation
from snakemake_executor_plugin_gpuslots.model.job import GpuInfo, Job, RunStart, Spec
from snakemake_executor_plugin_gpuslots.planning.queue import CORES, Rank, Task
from snakemake_executor_plugin_gpuslots.planning.ranking import appraise

from .world import Run, Work, World

_RUNS = count()


class Workflow(Run):
    def __init__(self, steps, cores, declared=True, estimates=None, auto=False):
        super().__init__("user", [], cores=cores)
        self.declared, self.auto, self.forecast = declared, auto, Forecast(estimates or Estimates())
        self.works = {step: Work(step.seconds, step.gpus) for step in steps}
        self.steps = {work: step for step, work in self.works.items()}
        self.serials = {step: -number for number, step in enumerate(steps)}
        self.company = Counter()  # each step's neighbours, times seconds
        self.forecasts = []  # after each job: the time, and the time left
        self.overbooked = 0

    def begin(self, world):
        gpus = tuple(GpuInfo(gpu.label, gpu.name) for gpu in world.gpus.values())
        self.start, followers = RunStart(next(_RUNS), 1, gpus=gpus), {step: [] for step in self.works}
        for step in self.works:
            for before in step.after:
                followers[before].append(step)
        self.jobs = {}
        for step, work in self.works.items():
            spec = Spec(world.request(work), auto=self.auto, runtime=step.runtime * self.declared or None)
            self.jobs[step] = Job(step.rule, step.wildcards, spec, handle=step)
            self.forecast.host_parts[step.rule] = 1 / self.cores
        self.forecast.lay_out(
            {job: [self.jobs[after] for after in followers[step]] for step, job in self.jobs.items()}
        )
        self._go_on([step for step in self.works if not step.after], world)

    def finished(self, task, world):
        (job,), step = task.jobs, self.steps[task.handle]
        outcome = self._so_far(task, world)
        outcome.exit_code, followers = 0, [after.handle for after in self.forecast.graph[job].followers]
        self.overbooked += (outcome.booked_mib or math.inf) < (step.mib or 0)
        self.forecast.estimates.learn(outcome, self.start)
        self.forecast.remove(job)
        self._go_on(
            [f for f in followers if not any(self.jobs[b] in self.forecast.jobs for b in f.after)], world
        )

    def _so_far(self, task, world):
        (job,), step, work = task.jobs, self.steps[task.handle], task.handle
        outcome = job.outcome(work.started, job.grant)
        outcome.seconds, outcome.peak_mib, outcome.utilisation = (
            world.now - work.started,
            step.mib,
            step.percent,
        )
        outcome.neighbours = self.company[step] / (outcome.seconds or 1)
        return outcome

    def _go_on(self, ready, world):
        forecast = self.forecast
        for step in ready:
            self.jobs[step].spec = replace(self.jobs[step].spec, input_bytes=step.input_bytes)
        running = {t.jobs[0]: Observation.of(self._so_far(t, world), self.start) for t in self.queue.running}
        forecast.refresh(running, list(world.gpus.values()), len(world.gpus))
        self.queue.update(self._appraise, world.now)
        for task in self.queue.running:
            task.seconds = forecast.expected(running[task.jobs[0]])
            for lease in task.leases:
                lease.ends = task.ends
        for step in ready:
            rank = Rank(serial=self.serials[step])
            task = Task([self.jobs[step]], ((CORES, 1),), rank=rank, handle=self.works[step])
            self._appraise(task)
            self.queue.add(task, world.now)
        self.forecasts.append((world.now, forecast.time_left(len(world.gpus))[0]))

    def _appraise(self, task):
        task.requests = appraise(task, self.forecast)


class SharedWorld(World):
    """A job's end moves whenever a neighbour comes or goes. `speeds` are the GPUs'."""

    def __init__(self, run, gpus, speeds=None):
        super().__init__([run], gpus, names=speeds and [f"GPU of speed {speed}" for speed in speeds])
        self._run, self._speeds = run, speeds or [1] * len(self.gpus)
        self._left, self._paces, self._paced = {}, {}, 0  # work in seconds alone; (speed, neighbours)

    def schedule_end(self, run, task):
        self._left[task] = task.handle.seconds
        self._pace()

    def _pace(self, ended=None):
        for task, (speed, neighbours, _) in self._paces.items():
            self._left[task] -= speed * (self.now - self._paced)
            self._run.company[task.jobs[0].handle] += neighbours * (self.now - self._paced)
        self._left.pop(ended, None)
        crowds, before = Counter(uuid for task in self._left for uuid in task.handle.uuids), self._paces
        self._paces, self._paced = {}, self.now
        for task, left in self._left.items():
            uuids = task.handle.uuids
            together = max((crowds[uuid] for uuid in uuids), default=1)
            speed = min((self._speeds[int(uuid)] for uuid in uuids), default=1)
            speed /= task.jobs[0].handle.slowdown(together)
            end = before[task][2] if before.get(task, [0])[0] == speed else self.now + max(0, left) / speed
            if task not in before or before[task][2] != end:
                self.at(end, lambda task=task, end=end: self._end(task, end))
            self._paces[task] = speed, together - 1, end

    def _end(self, task, end):
        if task in self._paces and self._paces[task][2] == end:
            self._pace(ended=task)
            self.last_end = self.now
            self.finish(self._run, task)


def play(steps, gpus=4, cores=8, speeds=None, **options):
    """The run, with its `makespan`, and the `error` of the time left a third of the way through."""
    run = Workflow(steps, cores, **options)
    run.makespan = SharedWorld(run, gpus, speeds).run().last_end
    now, left = next(pair for pair in run.forecasts if pair[0] >= run.makespan / 3)
    run.error = left / (run.makespan - now) - 1 if left and now < run.makespan else None
    return run
