"""Seeded workflows of sleeping jobs, and the least time that any schedule could take."""

import random
from dataclasses import dataclass, replace
from functools import partial


@dataclass(frozen=True)
class Job:
    rule: str
    number: int
    seconds: float
    gpus: int = 0
    after: tuple["Job", ...] = ()
    settings: tuple[tuple[str, str], ...] = ()  # wildcards, in place of the number
    input_bytes: int | None = None
    mib: int | None = None
    percent: int | None = None  # the utilisation that it shows
    contention: float = 0  # how much longer each neighbour makes it take

    def __hash__(self):
        return hash((self.rule, self.number))

    @property
    def name(self):
        return ".".join([self.rule, *self.wildcards.values()])

    @property
    def wildcards(self):
        return dict(self.settings) or {"i": str(self.number)}

    def slowdown(self, together):
        return 1 + self.contention * (together - 1)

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


def samples(rng, power=1):
    """Time goes with the input's size to this power, give or take a fifth. With 0, size says nothing."""
    sizes = [rng.lognormvariate(0, 0.8) for _ in range(24)]
    weights = [size**power * rng.lognormvariate(0, 0.2 if power else 0.8) for size in sizes]
    return [
        Job("align", i, 40 * weight / sum(weights), 1, input_bytes=round(1e8 * size))
        for i, (size, weight) in enumerate(zip(sizes, weights, strict=True))
    ]


def settings(rng, shuffled=False):
    """8 settings with 3 seeds each, from the shortest to the longest."""
    weights = sorted(rng.lognormvariate(0, 0.8) for _ in range(8))
    names = rng.sample("abcdefgh", 8)
    jobs = [
        Job(
            "train",
            0,
            40 / 3 * w / sum(weights) * rng.uniform(0.95, 1.05),
            1,
            settings=(("model", name), ("seed", seed)),
        )
        for name, w in zip(names, weights, strict=True)
        for seed in "012"
    ]
    return _numbered(rng.sample(jobs, len(jobs)) if shuffled else jobs)


def like_jobs(rng, contention=0):
    return [
        Job("train", i, 2.5 * rng.uniform(0.97, 1.03), 1, mib=5000, percent=10, contention=contention)
        for i in range(18)
    ]


def models(rng):
    """One rule, with three models of 3 GB and one of 18 GB."""
    sizes = {"a": 2861, "b": 2861, "c": 2861, "large": 17166}
    return _numbered(
        Job(
            "train",
            0,
            2 * rng.uniform(0.9, 1.1),
            1,
            (),
            (("model", name), ("seed", str(seed))),
            None,
            sizes[name],
            10,
        )
        for name in rng.sample(list(sizes), 4)
        for seed in range(6)
    )


def _numbered(jobs):
    return [replace(job, number=number) for number, job in enumerate(jobs)]


def tangle(rng, gpus=4):
    """A random layered DAG of mixed widths, for the simulator."""
    jobs = []
    for layer in range(rng.randint(2, 4)):
        count, scale, earlier = rng.choice([0, 1, 1, 1, 2]), rng.uniform(0.5, 3), list(jobs)
        for i in range(rng.randint(gpus, 6 * gpus)):
            after = tuple(rng.sample(earlier, min(len(earlier), rng.randint(0, 2))))
            jobs.append(Job(f"layer{layer}", i, scale * rng.lognormvariate(0, 0.6), count, after))
    return jobs


SCENARIOS = {
    "sweep": sweep,
    "pipeline": pipeline,
    "widths": widths,
    "samples": samples,
    "idle-sizes": partial(samples, power=0),
    "wrong-sizes": partial(samples, power=-1),
    "settings": settings,
    "shuffled": partial(settings, shuffled=True),
}
SHARING = {"like-jobs": like_jobs, "models": models, "contending": partial(like_jobs, contention=2)}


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
