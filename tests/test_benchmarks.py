"""The short form of the soak, and the simulator's schedules. Nothing here is timed."""

import sys

import pytest

from benchmarks.scenarios import Job, lower_bound, make, tangle
from benchmarks.simulator import Simulation

from .lab import REPO, require
from .users import shared_python


@pytest.mark.parametrize(
    ("flags", "code", "text"),
    [("--leases 80", 0, "\n0 faults"), ("--leases 20 --without-locks", 1, "overbooked")],
)
def test_the_soak_passes_with_locks_and_fails_without(lab, public, flags, code, text):
    require(shared_python(public), "root, and a Python of this version that other users can run")
    soak = lab.start(sys.executable, "-m", "benchmarks.soak", *flags.split(), cwd=REPO)
    assert soak.wait() == code and text in soak.output


@pytest.mark.parametrize("seed", range(10))
def test_simulated_schedules_keep_to_the_dag_the_gpus_and_the_cores(seed):
    jobs = make(tangle, seed)
    simulation = Simulation(jobs, cores=6, declared=seed % 2)
    assert simulation.run() >= lower_bound(jobs, cores=6) - 1e-9
    for job, (start, gpus) in simulation.schedule.items():
        assert len(gpus) == job.gpus
        assert all(simulation.schedule[before][0] + before.seconds <= start for before in job.after)
        beside = [
            held
            for other, (began, held) in simulation.schedule.items()
            if began <= start < began + other.seconds
        ]
        assert len(beside) <= 6 and len(sum(beside, ())) == len(set(sum(beside, ())))


def test_the_lower_bound_is_the_largest_of_its_three_terms():
    first = Job("prepare", 0, 1)
    assert lower_bound([first, Job("train", 0, 9, 1, (first,))]) == 10
    assert lower_bound([Job("other", i, 1) for i in range(24)]) == 3
    assert lower_bound([first, *(Job("train", i, 2, 2, (first,)) for i in range(6))]) == 7
