"""Machines on which the RAM runs out before the GPUs do."""

import math
import random
from collections import Counter
from itertools import count, product

from snakemake_executor_plugin_gpuslots.estimates.observations import Observation
from snakemake_executor_plugin_gpuslots.model.failure import Failure
from snakemake_executor_plugin_gpuslots.model.job import Job, RunStart, Spec
from snakemake_executor_plugin_gpuslots.planning.queue import CORES, Rank, Task
from snakemake_executor_plugin_gpuslots.planning.ram import book

from . import checks
from .world import Run, Work, World

RAM_MIB = 64 * 1024
_MODELS = {"small": 6_000, "medium": 14_000, "large": 30_000}  # Each takes about this many MiB.
_LOADING = 0.1  # A job has all of its RAM after this part of its time, and a tenth of it until then.
_RUNS = count()


def sweep(seed):
    """Return the seconds and the MiB of 36 trainings by their wildcards, in a random order."""
    rng = random.Random(seed)
    trainings = {}
    for model, number in rng.sample(list(product(_MODELS, range(12))), 36):
        mib = int(_MODELS[model] * rng.uniform(0.95, 1.05))
        trainings[("model", model), ("seed", str(number))] = rng.uniform(1800, 5400), mib
    return trainings


class Sweep(Run):
    """One run of a sweep. When the RAM is full, the kernel kills the largest job, which then runs again."""

    def __init__(self, trainings, estimates, declared=False):
        super().__init__("user", [])
        self.trainings = trainings
        self.estimates = estimates
        self.declared = declared
        self.start = RunStart(next(_RUNS), 1)
        self.kills = 0
        self.ended = 0
        self._taken = {}  # This has the MiB of each running task.

    def begin(self, world):
        for number, (wildcards, (seconds, mib)) in enumerate(self.trainings.items()):
            work = Work(seconds, ram=mib)
            spec = Spec(world.request(work), ram_mib=mib if self.declared else None)
            job = Job("train", dict(wildcards), spec)
            self.queue.add(Task([job], ((CORES, 1),), rank=Rank(serial=-number), handle=work), world.now)
        self._reconsider(world)

    def play(self, task, world):
        work = task.handle
        grant = task.jobs[0].grant

        def unless_killed(step):
            return lambda: task.jobs[0].grant is grant and step(task, world)

        self._take(task, work.ram // 10)
        world.at(world.now + _LOADING * work.seconds, unless_killed(self._load))
        world.at(world.now + work.seconds, unless_killed(self._end))

    def _take(self, task, mib):
        self._taken[task] = mib
        task.leases[0].used_ram_mib = mib

    def _load(self, task, world):
        self._take(task, task.handle.ram)
        while sum(self._taken.values()) > RAM_MIB:
            self._kill(max(self._taken, key=lambda own: (self._taken[own], own.since)), world)
        self._reconsider(world)

    def _kill(self, task, world):
        (job,) = task.jobs
        self.kills += 1
        outcome = self._finish(task, world, exit_code=-9, cause=Failure.OUT_OF_RAM)
        if not job.setbacks.least_ram_mib:
            job.setbacks = job.setbacks.with_more_ram(outcome)
        self.queue.add(task, world.now)

    def _end(self, task, world):
        self._finish(task, world, exit_code=0)
        self.ended = world.now
        self._reconsider(world)

    def _finish(self, task, world, exit_code, cause=None):
        outcome = self._so_far(task, world)
        outcome.exit_code = exit_code
        outcome.cause = cause
        self.estimates.learn(outcome, self.start)
        world.release(self, task)
        task.jobs[0].grant = None
        del self._taken[task]
        return outcome

    def _so_far(self, task, world):
        (job,) = task.jobs
        outcome = job.outcome(task.handle.started, job.grant)
        outcome.seconds = world.now - task.handle.started
        outcome.peak_ram_mib = self._taken[task]
        outcome.booked_ram_mib = job.ram_mib or None
        return outcome

    def _reconsider(self, world):
        def appraise(task):
            estimate = self.estimates.of("train").ram_mib(task.jobs[0])
            task.ram = book(task.jobs, [estimate], world.ram_mib, world.places[self].me)

        self.estimates.update(Observation.of(self._so_far(task, world), self.start) for task in self._taken)
        self.queue.update(appraise, world.now)


class _SweepWorld(World):
    def schedule_end(self, run, task):
        run.play(task, self)


def play(trainings, estimates, declared=False, counts_ram=True, gpus=4):
    """Return the part of the GPUs' time that went into results, and the number of kills."""
    run = Sweep(trainings, estimates, declared)
    _SweepWorld([run], gpus, ram_mib=RAM_MIB if counts_ram else math.inf).run()
    return sum(seconds for seconds, _ in trainings.values()) / (gpus * run.ended), run.kills


# The promises


def machine(seed, watch=None):
    """Endless streams of jobs that declare RAM, and one large job whose start we wait for."""
    rng = random.Random(seed)

    def work(parts, estimates, **shape):
        mib = int(rng.choice(parts) * RAM_MIB / shape.get("piped", 1))
        return checks.work(rng, estimates, declared_ram=mib or None, **shape)

    runs = []
    for _ in range(rng.randint(1, 3)):
        shape = rng.choice([{}, {}, {"gpus": 0}, {"gpus": 0}, {"gpus": 2}, {"piped": 2}])
        parts = rng.sample([0, 0.05, 0.1, 0.15, 0.3, 0.45], 2)
        estimates = rng.choice(["true", "wrong", "none"])

        def more(shape=shape, parts=parts, estimates=estimates):
            return work(parts, estimates, **shape)

        runs.append(Run(rng.choice("abc"), [more() for _ in range(6)], rng.uniform(1, 100), 8, more))
    subject = work([0.3, 0.6, 0.9, 1, 2], rng.choice(["true", "none"]), gpus=rng.randint(0, 2))
    subject.rule = "subject"
    subject.estimate = subject.estimate and checks.LONGEST
    if rng.random() < 0.5 and subject.gpus:
        rng.choice(runs).work.append(subject)
    else:
        runs.append(Run(rng.choice("abc"), [subject], rng.uniform(1, 200)))
    return World(runs, 4, checks.KEEP_FOR, seed=seed, watch=watch, ram_mib=RAM_MIB), subject


def _declared(work):
    return (work.declared_ram or 0) * work.piped


def safety(world):
    running = checks.running(world)
    assert sum(_declared(job) for _, job in running if _declared(job) <= RAM_MIB) <= RAM_MIB, (
        "RAM is overbooked"
    )
    booking = Counter(run for run, job in running if _declared(job))
    assert all(booking[run] == 1 for run, job in running if _declared(job) > RAM_MIB), "it does not run alone"


def no_waste(world):
    """A CPU job that fits waits only behind a reservation."""
    if any(lane.reservation for run in world.places for lane in run.queue.lanes.values()):
        return
    running = checks.running(world)
    free = RAM_MIB - sum(_declared(job) for _, job in running if _declared(job) <= RAM_MIB)
    for run in world.places:
        has_oversize = any(own is run and _declared(job) > RAM_MIB for own, job in running)
        for job in (task.handle for task in run.queue if not task.requests and not has_oversize):
            assert _declared(job) > free or job.threads > world.free_cores(run), (
                f"{job} waits beside free RAM"
            )
