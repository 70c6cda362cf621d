"""Random machines, and the promises that must hold on them, written out apart from the product."""

import math
import random
from collections import Counter
from fractions import Fraction
from itertools import combinations

from .world import GPU_MIB, Run, Work, World

LONGEST, KEEP_FOR = 100, 20  # seconds: of a job that ends, and the setting
SHAPES = [
    *[{}] * 3,
    {"gpus": 2},
    {"gpus": 2, "share": Fraction(1, 2)},
    {"share": Fraction(1, 2)},
    {"share": Fraction(1, 3)},
    {"share": Fraction(0), "mib": 7000},
    {"share": Fraction(0), "mib": 15000},
    {"threads": 3},
    {"piped": 2, "threads": 2},
    {"piped": 2, "threads": 2, "share": Fraction(1, 2)},
    {"only": (1,)},
    {"gpus": 0},
]


def work(rng, estimates, **shape):
    seconds = rng.uniform(0.2, 1) * LONGEST
    estimate = {"true": seconds, "wrong": min(LONGEST, seconds * rng.uniform(0.3, 2)), "none": None}[
        estimates
    ]
    if shape.get("mib"):
        shape["mib"] += rng.randrange(-3000, 3000)
    return Work(seconds, estimate=estimate, rule=str(sorted(shape.keys() - {"mib"})), **shape)


def machine(seed, watch=None):
    """Endless streams, perhaps a notebook or an outside process, and one job whose start we wait for."""
    rng = random.Random(seed)
    sizes = [GPU_MIB] * rng.randint(2, 4)
    sizes[-1] *= rng.choice([1, 2])
    users, runs, outsiders = "abc"[: rng.randint(1, 3)], [], []
    never_free = len(sizes) > 2 and rng.choice([None, "notebook", "notebook", "outsider"])
    if never_free == "notebook":
        runs.append(Run(rng.choice(users), [Work(math.inf, only=(0,), **rng.choice([{}, SHAPES[7]]))]))
    outsiders += [(0, 0, math.inf)] * (never_free == "outsider") + [(1, 150, 250)] * (rng.random() < 0.2)
    for _ in range(rng.randint(1, 4)):
        shapes, estimates = (
            rng.sample([*SHAPES, {"gpus": len(sizes)}], 2),
            rng.choice(["true", "wrong", "none"]),
        )

        def more(shapes=shapes, estimates=estimates):
            return work(rng, estimates, **rng.choice(shapes))

        runs.append(
            Run(rng.choice(users), [more() for _ in range(6)], rng.uniform(1, 100), rng.choice([4, 16]), more)
        )
    if rng.random() < 0.2:
        inside = tuple(Work(LONGEST / 4, gpus=rng.randint(1, 2)) for _ in range(3))
        runs.append(Run(rng.choice(users), [Work(0, gpus=2, nested=inside)], rng.uniform(1, 100)))

    shape = rng.choice([*SHAPES[:-1], {"gpus": len(sizes) - bool(never_free), "threads": 4}])
    subject = work(rng, rng.choice(["true", "none"]), **shape)
    subject.rule = "subject"
    if rng.random() < 0.5 and (streams := [run for run in runs if run.more]):
        rng.choice(streams).work.append(subject)
    else:
        runs.append(Run(rng.choice(users), [subject], rng.uniform(1, 200)))
    return World(runs, sizes, KEEP_FOR, outsiders, seed, watch), subject


def running(world):
    return [(run, task.handle) for run in world.places for task in run.queue.running]


def sound(world, placed):
    """`placed` has jobs with their GPUs."""
    for uuid, gpu in world.gpus.items():
        here = [job for job, uuids in placed for other in uuids if other == uuid]
        if len(here) > 1 and any(job.share == 1 for job in here):
            return False
        if (
            sum(job.share for job in here) > 1
            or sum(job.mib or int(gpu.memory_mib * job.share) for job in here) > gpu.memory_mib
        ):
            return False
    return True


def safety(world):
    assert sound(world, [(job, job.uuids) for _, job in running(world)]), "a GPU is overbooked"
    assert all(world.free_cores(run) >= 0 for run in world.places), "a run has too many threads"
    for _, job in running(world):
        assert len(job.uuids) == job.gpus * job.piped and (
            not job.only or set(map(int, job.uuids)) <= set(job.only)
        )
        assert not any(
            str(gpu) in job.uuids and start <= job.started < end for gpu, start, end in world.outsiders
        )


def no_waste(world):
    """A job that fits waits only behind a job that keeps what it needs, and that one not for ever."""
    placed = [(job, job.uuids) for _, job in running(world)]
    keeps = [keep for ticket in world.tickets.values() for keep in ticket.reservations]
    busy = {str(gpu) for gpu, start, end in world.outsiders if start <= world.now < end}
    for run in world.places:
        own = [lane for lane in run.queue.lanes.values() if lane.reservation]
        for lane in own:
            keep = lane.reservation
            limit = 2 * (KEEP_FOR + 3 * LONGEST) if lane.back_off.next_try_seconds else KEEP_FOR
            assert keep.label and world.now <= max(keep.since, keep.start) + limit + 0.01, (
                "it keeps for too long"
            )
        for task in run.queue:
            job = task.handle
            if job.threads > world.free_cores(run) or any(
                not p.reservation.admits(job.estimate, world.now + 0.001) for p in own
            ):
                continue
            closed = busy.union(
                *(keep.gpus for keep in keeps if not keep.admits(job.estimate, world.now + 0.001))
            )
            usable = [uuid for uuid in (task.requests[0].gpus if job.gpus else ()) if uuid not in closed]
            for uuids in combinations(usable, job.gpus * job.piped):
                assert not sound(world, [*placed, (job, uuids)]), f"{job} waits beside GPUs {uuids}"


def longest_wait(world, job):
    """Return the bound that docs/internals.md gives."""
    run = next(run for run in world.runs if job in run.work)
    kinds = sum(len({other.rule for other in own.work}) for own in world.runs if own.user == run.user)
    tries = 2 + math.ceil(math.log2(LONGEST / KEEP_FOR))
    return kinds * (2 * len(world.gpus) + 2 * len({run.user for run in world.runs}) * tries) * LONGEST


def progress(world, job):
    """Returns the part of the bound that the job waited."""
    bound, moment = longest_wait(world, job), 0
    while job.started is None:
        world.run(moment := moment + LONGEST)
        assert job.arrived is None or moment - job.arrived <= bound + LONGEST, f"{job} starves"
    return (job.started - job.arrived) / bound


def never_passed(world):
    """While a job keeps GPUs, no job that came later starts on them, unless it may fill the gap."""
    keeps = {keep.label: keep for ticket in world.tickets.values() for keep in ticket.reservations}
    before, world.keeps_before = getattr(world, "keeps_before", {}), keeps
    for job in (job for _, job in running(world) if job.started == world.now):
        for old, new in ((old, keeps[label]) for label, old in before.items() if label in keeps):
            if old.since == new.since < job.arrived and set(job.uuids).intersection(old.gpus, new.gpus):
                fills = old.admits(job.estimate, world.now) or new.admits(job.estimate, world.now)
                assert fills or old.until <= world.now, f"{job} passes {old}"


def fairness(gpus, users, seed=0, turns=60):
    """Users with endless one-GPU jobs of like length, and any number of runs."""
    rng = random.Random(seed)

    def more():
        return Work(rng.uniform(0.9, 1.1) * LONGEST)

    counts = [1, 10, *(rng.choice([1, 3]) for _ in range(users - 2))]
    runs = [
        Run(f"user {user}", [more(), more()], rng.uniform(0, 50), more=more)
        for user, count in enumerate(counts)
        for _ in range(count)
    ]
    used = Counter({run.user: 0 for run in runs})
    for run, job in World(runs, gpus, seed=seed).run(turns * users * LONGEST / gpus).starts:
        used[run.user] += job.seconds * (job.started > LONGEST)  # once everyone has arrived
    assert max(used.values()) <= 1.1 * min(used.values()), f"{gpus} GPUs: {used}"
    return max(used.values()) / min(used.values())
