"""Preemptible jobs: the promises that they must keep, and what they gain over turns and caps."""

import math
import random
from itertools import combinations

from .checks import KEEP_FOR, LONGEST, SHAPES, running, safety, sound
from .world import Run, Work, World

HOUR = 3600
GPUS, DAYS, GRACE = 4, 10, 10


def machine(seed):
    """Long preemptible jobs, and a finite number of ordinary ones that arrive meanwhile."""
    rng = random.Random(seed)
    shapes = [shape for shape in SHAPES if shape.get("gpus", 1)]

    def work(seconds, **more):
        shape = rng.choice(shapes)
        return Work(seconds, rule=str(shape), estimate=rng.choice([None, seconds]), **shape, **more)

    def long():
        return work(rng.uniform(5, 20) * LONGEST, stops_in=rng.uniform(0, 10), saves_every=LONGEST / 2)

    runs = [Run(rng.choice("ab"), [long() for _ in range(8)], rng.uniform(0, 9)) for _ in range(2)]
    for _ in range(12):
        jobs = [work(rng.uniform(0.2, 1) * LONGEST) for _ in range(rng.randint(1, 3))]
        arrives = rng.uniform(10, 15 * LONGEST)
        runs.append(
            Run(rng.choice("abcd"), jobs, arrives, rng.choice([4, 16]), max_gpus=rng.choice([None, 2]))
        )
    return World(runs, rng.randint(2, 5), KEEP_FOR, seed=seed, watch=_watch)


def _watch(world):
    safety(world)
    for stop in world.stops:
        if stop.moment == world.now:
            _is_needed(world, stop)


def _is_needed(world, stop):
    assert stop.victim.stops_in is not None, "an ordinary job is stopped"
    assert stop.waiter.stops_in is None, "a job gives way to a preemptible one"
    gone = set(stop.all_named) - {stop.victim}
    staying = [(job, uuids) for job, uuids in stop.placed if job not in gone]
    for uuids in combinations(stop.gpus, stop.waiter.gpus * stop.waiter.piped):
        assert not sound(world, [*staying, (stop.waiter, uuids)]), "more are stopped than needed"


def check(seed):
    """Returns how many jobs gave way."""
    world = machine(seed).run()
    assert not running(world) and all(work.left == 0 for run in world.runs for work in run.work), (
        "one is left"
    )
    for stop in world.stops:
        slowest = max(job.stops_in for job in stop.all_named)
        assert stop.waiter.started <= stop.moment + slowest + 0.01, "another job takes the room"
    return len(world.stops)


def lab(seed, preemptible=False, cap=None):
    """One user has a backlog of 8-hour jobs. Two colleagues bring one of 20 minutes every two hours or so.

    Returns the colleagues' waits, those of them with no GPU at the time, and the useful part of all GPU time.
    """
    rng = random.Random(seed)
    horizon = DAYS * 24 * HOUR
    stops_in = GRACE if preemptible else None
    backlog = [Work(8 * HOUR, stops_in=stops_in, saves_every=900) for _ in range(GPUS * DAYS * 4)]
    runs = [Run("owner", backlog)]
    for user in ("first", "second"):
        moment = 0
        while (moment := moment + rng.expovariate(1 / (2 * HOUR))) < horizon:
            runs.append(Run(user, [Work(1200)], moment))
    world = World(runs, GPUS, seed=seed, user_max_gpus=cap).run(horizon)
    world.now = horizon
    visits = [(run.user, run.work[0]) for run in runs[1:]]
    waits = [_start(work, horizon) - work.arrived for _, work in visits]
    alone = [wait for wait, visit in zip(waits, visits, strict=True) if _holds_none(visit, visits)]
    done = sum(work.seconds - work.left for run in runs for work in run.work)
    under_way = sum(horizon - work.started for _, work in running(world))
    return waits, alone, (done + under_way) / (GPUS * horizon)


def _start(work, otherwise=math.inf):
    return otherwise if work.started is None else work.started


def _holds_none(visit, visits):
    user, work = visit
    earlier = (other for name, other in visits if name == user and other.arrived < work.arrived)
    return all(_start(other) + other.seconds <= work.arrived for other in earlier)
