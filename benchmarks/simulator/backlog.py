"""Three users who always have jobs waiting, under our policy and under two classic ones."""

import heapq
import random
from collections import Counter

from .world import Run, Work, World

RUNS = {"a": 1, "b": 1, "c": 1}  # by user
GPUS, WAITING = 4, 6  # each run has so many jobs waiting at all times
DAYS = 10


def stream(seed, error):
    """Jobs of about 20 minutes, 1 in 10 on several GPUs. `error` is None for no estimates."""
    rng = random.Random(seed)

    def more():
        seconds, gpus = (
            1200 * rng.lognormvariate(-0.125, 0.5),
            rng.choice([2, 2, 4]) if rng.random() < 0.1 else 1,
        )
        miss = rng.choice([-1, 1]) * rng.uniform(0, 2)  # so that estimates are off by `error` on average
        return Work(seconds, gpus, estimate=None if error is None else seconds * (1 + error * miss))

    return more


def ours(seed, error, horizon=DAYS * 86400, runs=RUNS):
    streams = {user: stream(f"{seed}{user}", error) for user in runs}
    runs = [
        Run(user, [more() for _ in range(WAITING)], more=more)
        for user, more in streams.items()
        for _ in range(runs[user])
    ]
    World(runs, GPUS, seed=seed).run(horizon)
    return figures([(run.user, work) for run in runs for work in run.work], horizon)


def classic(seed, backfill, horizon=DAYS * 86400, runs=RUNS):
    """First come, first served. EASY backfill lets a job pass if that cannot delay the first in the queue."""
    streams = {user: stream(f"{seed}{user}", 0) for user in runs}
    now, running, queue, everything = 0, [], [], []

    def submit(user):
        queue.append((user, work := streams[user]()))
        work.arrived = now
        everything.append(queue[-1])

    def next_to_start():
        free = GPUS - sum(gpus for _, gpus in running)
        needed = queue[0][1].gpus
        if needed <= free:
            return queue[0]
        shadow, spare = now, free - needed
        for end, gpus in sorted(running):
            if spare < 0:
                shadow, spare = end, spare + gpus
        fitting = (job for job in queue if job[1].gpus <= free and backfill)
        return next((job for job in fitting if now + job[1].seconds <= shadow or job[1].gpus <= spare), None)

    for user in list(Counter(runs).elements()) * WAITING:
        submit(user)
    while now < horizon:
        while job := next_to_start():
            queue.remove(job)
            job[1].started = now
            heapq.heappush(running, (now + job[1].seconds, job[1].gpus))
            submit(job[0])
        now, _ = heapq.heappop(running)
    return figures(everything, horizon)


def figures(jobs, horizon):
    """The part of all GPU time that was used, the longest wait, and each user's part of what was used."""
    used = Counter()
    for user, work in jobs:
        if work.started is not None:
            used[user] += work.gpus * min(work.seconds, horizon - work.started)
    longest = max((horizon if work.started is None else work.started) - work.arrived for _, work in jobs)
    return used.total() / (GPUS * horizon), longest, [used[user] / used.total() for user in sorted(used)]
