"""Prints a digest of every start on 50 seeds. A change that is only meant to tidy must leave them alone."""

import hashlib

from snakemake_executor_plugin_gpuslots.estimates.estimator import Estimates

from ..scenarios import SCENARIOS, SHARING, make, tangle
from . import checks
from .workflows import play

SEEDS = range(50)


def starts(works):
    return [(work.started and round(work.started, 6), work.uuids) for work in works]


def of_workflow(steps, **options):
    """With declared times, then twice with none. The time left is part of it."""
    learnt = Estimates()
    runs = [play(steps, **options)]
    runs += [play(steps, declared=False, estimates=learnt, **options) for _ in range(2)]
    return [(starts(run.works.values()), run.error and round(run.error, 6)) for run in runs]


def of_shared_machine(seed):
    world, _ = checks.machine(seed)
    world.run(20 * checks.LONGEST)
    return starts(work for _, work in world.starts)


def show(name, schedules):
    print(f"{name:24}{hashlib.sha256(repr(schedules).encode()).hexdigest()[:16]}", flush=True)


if __name__ == "__main__":
    for name, scenario in (SCENARIOS | {"random": tangle}).items():
        show(name, [of_workflow(make(scenario, seed)) for seed in SEEDS])
    for name, scenario in SHARING.items():
        show(
            f"auto, {name}",
            [of_workflow(make(scenario, seed), gpus=2, cores=16, auto=True) for seed in SEEDS],
        )
    show("several users", [of_shared_machine(seed) for seed in SEEDS])
