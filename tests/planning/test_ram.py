"""RAM on the planner's board. Each check of a promise is also shown to fail."""

import random

import pytest

from benchmarks.simulator import checks, ram
from benchmarks.simulator.world import Run, Work, World
from snakemake_executor_plugin_gpuslots.estimates.estimator import Estimates
from snakemake_executor_plugin_gpuslots.model.lease import Booking, Lease, RamBound, Ticket
from snakemake_executor_plugin_gpuslots.planning.ram import Ram

SEEDS = range(60)


def check(seed):
    def watch(world):
        for promise in (checks.safety, ram.safety, ram.no_waste):
            promise(world)

    world, job = ram.machine(seed, watch)
    checks.progress(world, job)
    world.run(world.now + 3 * checks.LONGEST)


@pytest.mark.parametrize("seed", SEEDS)
def test_ram_is_never_booked_twice_and_every_job_runs(seed):
    check(seed)


@pytest.mark.parametrize(
    ("name", "broken", "text"),
    [
        ("booked_mib", 0, "overbooked"),
        ("excluding", lambda *_: [], "does not run alone"),
        ("in_the_way", lambda *_: [], "starves"),
    ],
)
def test_the_checks_can_fail(monkeypatch, name, broken, text):
    monkeypatch.setattr(Ram, name, broken)
    with pytest.raises(AssertionError, match=text):
        list(map(check, SEEDS))


def test_users_take_turns_at_the_ram():
    rng = random.Random(0)

    def work():
        return Work(rng.uniform(90, 110), gpus=0, declared_ram=500)

    runs = [Run(user, [work(), work()], arrives, more=work) for arrives, user in enumerate("aaab")]
    users = [run.user for run, _ in World(runs, ram_mib=1000).run(5000).starts]
    assert users.count("b") / len(users) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("gpus", [0, 1])
def test_only_as_many_preemptible_jobs_give_up_their_ram_as_needed(gpus):
    background = [Work(1000, gpus=0, declared_ram=300, stops_in=5, saves_every=10) for _ in range(3)]
    urgent = Work(10, gpus=gpus, declared_ram=600)
    world = World([Run("a", background), Run("b", [urgent], arrives=100)], ram_mib=1000).run()
    assert (urgent.started, len(world.stops)) == (105, 2)
    assert all(work.left == 0 for work in background)


def test_a_second_run_has_learnt_enough_to_lose_no_job():
    learnt = Estimates()
    kills = [ram.play(ram.sweep(0), learnt)[1] for _ in range(2)]
    assert kills[0] > 0
    assert kills[1] == 0


def lease(mib, **more):
    return Lease((), "theirs", "job", 1, 0, ram_mib=mib, **more)


ME = Ticket("ours", 1)


def test_a_job_counts_with_what_it_takes_beyond_its_booking():
    state = Ram().plus(lease(100, used_ram_mib=700), lease(0, used_ram_mib=200))
    assert state.room_for(Booking(1, 1000), ME) == 300


def test_outside_processes_count_against_the_machine_but_never_stop_the_only_job():
    empty = Ram(machine_mib=10_000, outside_mib=8000)
    assert empty.fits(Booking(9000, 10_000), ME)
    assert empty.plus(lease(500)).room_for(Booking(1, 10_000), ME) == 1500
    assert empty.plus(lease(500)).room_for(Booking(1, 1800), ME) == 1300


def test_the_runs_in_one_cgroup_share_its_limit():
    inside = Ticket("ours", 1, ram_bound=RamBound(1000, "cgroup 7"))
    state = Ram().plus(lease(600, ram_bound="cgroup 7"), lease(5000, ram_bound="cgroup 8"))
    assert state.room_for(Booking(1, 10_000), inside) == 400
