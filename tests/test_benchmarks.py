"""The short form of the soak, and the simulator's schedules. Nothing here is timed."""

import sys

import pytest

from benchmarks.scenarios import Job, lower_bound, make, tangle
from benchmarks.simulator.checks import safety
from benchmarks.simulator.workflows import SharedWorld, Workflow

from .lab import REPO, require
from .users import shared_python


@pytest.mark.parametrize(
    ("flags", "code", "text"),
    [("--leases 50", 0, "\n0 faults"), ("--leases 20 --without-locks", 1, "overbooked")],
)
def test_the_soak_passes_with_locks_and_fails_without(lab, public, flags, code, text):
    require(shared_python(public), "root, and a Python of this version that other users can run")
    soak = lab.start(sys.executable, "-m", "benchmarks.soak", *flags.split(), cwd=REPO)
    assert soak.wait() == code and text in soak.output


@pytest.mark.parametrize("seed", range(10))
def test_simulated_schedules_keep_to_the_dag_the_gpus_and_the_cores(seed):
    steps = make(tangle, seed)
    run = Workflow(steps, cores=6, declared=seed % 2)
    world = SharedWorld(run, 4)
    world.watch = safety
    assert world.run().last_end >= lower_bound(steps, cores=6) - 1e-9
    for step, work in run.works.items():
        assert all(run.works[before].started + before.seconds <= work.started for before in step.after)


def test_the_lower_bound_is_the_largest_of_its_three_terms():
    first = Job("prepare", 0, 1)
    assert lower_bound([first, Job("train", 0, 9, 1, (first,))]) == 10
    assert lower_bound([Job("other", i, 1) for i in range(24)]) == 3
    assert lower_bound([first, *(Job("train", i, 2, 2, (first,)) for i in range(6))]) == 7
