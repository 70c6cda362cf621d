"""Seeded workflows of sleeping jobs, and the least time that any schedule could take."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    rule: str
    number: int
    seconds: float
    gpus: int = 0
    after: tuple["Job", ...] = ()

    def __hash__(self):
        return hash(self.name)

    @property
    def name(self):
        return f"{self.rule}.{self.number}"

    @property
    def runtime(self):
        """In minutes, and so wrong by a common factor, as users' estimates often are."""
        return max(1, round(10 * self.seconds))


def sweep(rng):
    weights = [rng.lognormvariate(0, 1) for _ in range(24)]
    return [Job("train", i, 40 * weight / sum(weights), 1) for i, weight in enumerate(weights)]


def pipeline(rng):
    jobs = [Job("other", i, rng.uniform(0.8, 1.2)) for i in range(16)]
    for i in range(12):
        prepare = Job("prepare", i, rng.uniform(0.8, 1.2))
        train = Job("train", i, rng.uniform(1, 5), 1, (prepare,))
        jobs += [prepare, train, Job("evaluate", i, 0.5, 0, (train,))]
    return jobs


def widths(rng):
    wide = Job("four", 0, 2, 4)
    jobs = [Job("one", i, rng.uniform(0.5, 2), 1) for i in range(16)]
    jobs += [Job("two", i, rng.uniform(0.5, 2), 2) for i in range(4)]
    return [*jobs, wide, Job("analyse", 0, 6, 0, (wide,))]


def tangle(rng, gpus=4):
    """A random layered DAG of mixed widths, for the simulator."""
    jobs = []
    for layer in range(rng.randint(2, 4)):
        count, scale, earlier = rng.choice([0, 1, 1, 1, 2]), rng.uniform(0.5, 3), list(jobs)
        for i in range(rng.randint(gpus, 6 * gpus)):
            after = tuple(rng.sample(earlier, min(len(earlier), rng.randint(0, 2))))
            jobs.append(Job(f"layer{layer}", i, scale * rng.lognormvariate(0, 0.6), count, after))
    return jobs


SCENARIOS = {"sweep": sweep, "pipeline": pipeline, "widths": widths}


def make(scenario, seed, **options):
    return scenario(random.Random(seed), **options)


def lower_bound(jobs, gpus=4, cores=8):
    """The largest of: the longest chain; the cores' load; the GPUs' load plus the least lead-in and tail."""
    lead, tail = {}, dict.fromkeys(jobs, 0)
    for job in jobs:  # each comes after those that it needs
        lead[job] = max((lead[before] + before.seconds for before in job.after), default=0)
    for job in reversed(jobs):
        for before in job.after:
            tail[before] = max(tail[before], job.seconds + tail[job])
    on_gpus = [job for job in jobs if job.gpus]
    gpu_load = sum(job.seconds * job.gpus for job in on_gpus) / gpus
    return max(
        max(lead[job] + job.seconds for job in jobs),
        sum(job.seconds for job in jobs) / cores,
        gpu_load + min(map(lead.get, on_gpus), default=0) + min(map(tail.get, on_gpus), default=0),
    )
