"""How long jobs wait on the simulator. Each scenario goes wrong without one of the planner's rules."""

import cProfile
import math
import pstats
import random
from collections import Counter
from fractions import Fraction

import pytest

from benchmarks.simulator import backlog
from benchmarks.simulator.world import Run, Work, World
from snakemake_executor_plugin_gpuslots.planning.plan import Plan

HOUR = 3600


def stream(user, seconds=100, arrives=0, cores=64, **shape):
    """Return a run that always has six jobs waiting, each of about this length."""
    rng = random.Random(user)

    def more():
        return Work(seconds * rng.uniform(0.5, 1.5), **shape)

    return Run(user, [more() for _ in range(6)], arrives, cores, more)


def notebook(user, **shape):
    return Run(user, [Work(math.inf, only=(0,), **shape)])


def in_a_fixed_order(world):
    """Let the runs look in the order of their arrival, as when the first always hears of an end first."""
    world.rng.shuffle = lambda runs: None
    return world


def starts_before(world, job):
    return [work for _, work in world.starts].index(job)


# Overdue jobs


def test_the_longest_wait_of_three_busy_users_is_close_to_easy_backfills():
    used, longest, _ = backlog.ours(seed=0, error=0, horizon=72 * HOUR)
    _, longest_under_easy, _ = backlog.classic(seed=0, backfill=True, horizon=72 * HOUR)
    assert longest <= 1.25 * longest_under_easy
    assert used >= 0.97


def test_a_short_job_is_overdue_after_two_starts_for_each_job_that_waits_in_its_run():
    short = Work(1, estimate=1)
    run = stream("a", estimate=100)
    run.work.append(short)
    assert starts_before(World([run], gpus=1).run(HOUR), short) == 12


def test_a_run_that_has_the_machine_to_itself_starts_its_longest_jobs_first():
    jobs = [Work(seconds, estimate=seconds, rule=f"rule {seconds // 10}") for seconds in range(1, 50)]
    world = World([Run("a", jobs)], gpus=1).run()
    assert [work for _, work in world.starts] == jobs[::-1]


def test_a_job_that_gave_way_keeps_its_place_before_overdue_jobs():
    jobs = [Work(HOUR, stops_in=1, saves_every=1) for _ in range(3)]
    quick = Run("b", [Work(1) for _ in range(20)], arrives=10)
    world = World([Run("a", jobs), quick], gpus=1).run()
    ours = [work for run, work in world.starts if run is not quick]
    assert ours[-2:] == jobs[1:]


def test_a_user_with_a_notebook_gets_another_gpu_after_one_pass_for_each_gpu():
    job = Work(100)
    world = World([notebook("a"), stream("b"), stream("c"), Run("a", [job], arrives=1)], gpus=2).run(HOUR)
    assert starts_before(world, job) == 2 + 2


def test_many_kinds_of_job_gain_a_user_no_turns():
    kinds = Run("a", [Work(100, rule=f"rule {number // 30}") for number in range(240)])
    world = World([kinds, stream("b")], gpus=1).run(200 * 100)
    starts = Counter(run.user for run, _ in world.starts)
    assert abs(starts["a"] - starts["b"]) <= 1


def test_a_runs_turns_on_one_gpu_do_not_count_for_its_job_that_needs_another():
    job = Work(100, only=(1,))
    run = Run("a", [*(Work(100, only=(0,)) for _ in range(50)), job], arrives=1)
    World([stream("b", only=(1,)), run], gpus=2).run(HOUR)
    assert job.started < 5 * 150


def test_no_gpu_idles_for_an_overdue_job_that_is_behind_one_of_higher_priority():
    def watch(world):
        assert len(world.leases) == 2
        if not urgent.arrived and any(lane.overdue for lane in run.queue.gpu_lanes):
            run.enqueue(urgent, world)

    urgent = Work(100, priority=1)
    run = Run("a", [Work(100)], arrives=1)
    World([notebook("a"), run, stream("b"), stream("c")], gpus=2, watch=watch).run(HOUR)
    assert urgent.started < run.work[0].started


# Reservations


def test_a_large_job_gets_its_gpus_from_a_stream_that_always_looks_first():
    wide = Work(100, gpus=4)
    world = in_a_fixed_order(World([stream("a"), Run("b", [wide], arrives=1)]))
    assert starts_before(world.run(HOUR), wide) == 4


def test_a_large_job_outwaits_jobs_of_unknown_length_that_take_much_longer_than_its_first_try():
    wide = Work(100, gpus=4)
    World([stream("a", 8 * HOUR), Run("b", [wide], arrives=1)]).run(100 * HOUR)
    assert wide.started < 36 * HOUR


def test_a_job_that_fills_the_gap_does_not_end_the_reservation():
    wide = Work(100, gpus=3)
    long = Run("a", [Work(10 * HOUR, estimate=10 * HOUR)])
    later = Run("c", [Work(HOUR), Work(20 * HOUR, estimate=20 * HOUR)], arrives=2)
    World([long, Run("b", [wide], arrives=1), later], gpus=3).run()
    assert wide.started == 10 * HOUR


def test_estimates_that_come_after_a_reservation_let_no_stream_fill_its_gap():
    def learn():
        for lease in world.leases.values():
            lease.ends = 150

    wide = Work(100, gpus=4)
    first = Run("a", [Work(seconds) for seconds in (100, 110, 120, 130)])
    runs = [first, Run("b", [Work(200, estimate=200)], arrives=105), Run("c", [wide], arrives=1)]
    world = World(runs)
    world.rng.shuffle = list.reverse  # The newcomer looks before the large job does.
    world.at(105, learn)
    world.run()
    assert wide.started == 130


def test_gpus_stay_reserved_while_the_gap_is_full():
    wide = Run("b", [Work(100, gpus=2)], arrives=1)
    runs = [Run("a", [Work(HOUR, estimate=HOUR)]), wide, Run("c", [Work(100, estimate=100)], arrives=2)]
    (reservation,) = World(runs, gpus=2).run(until=3).tickets[wide].reservations
    assert len(reservation.gpus) == 2


def test_a_share_waits_only_for_the_neighbours_that_are_in_its_way():
    large = Work(100, share=Fraction(0), mib=15000)
    long = Run("a", [Work(10 * HOUR, estimate=10 * HOUR, share=Fraction(0), mib=4000)])
    small = stream("a", estimate=150, share=Fraction(0), mib=6000)
    World([long, small, Run("b", [large], arrives=1)], gpus=1).run(HOUR)
    assert large.started < 300


def test_a_job_keeps_to_the_gpu_that_it_has_begun_to_drain():
    whole = Work(100)
    World([stream("a", share=Fraction(1, 8)), Run("b", [whole], arrives=1000)]).run(HOUR)
    assert whole.started <= 1000 + 2 * 150


def test_a_job_of_many_threads_gets_its_cores_and_a_gpu_at_once_though_streams_take_both():
    job = Work(100, threads=4, rule="train")
    run = stream("a", cores=4, gpus=0, estimate=1000)
    world = in_a_fixed_order(World([stream("b"), run], gpus=1))
    world.at(10, lambda: run.enqueue(job, world))
    world.run(HOUR)
    assert job.started < 1000


def test_a_job_asks_for_a_gpu_if_the_job_that_it_waits_for_will_free_its_cores_too():
    run = Run("a", [Work(100), Work(100)], cores=1)
    world = World([run, Run("b", [Work(100)], arrives=1)], gpus=1).run(until=2)
    assert len(world.tickets[run].wants) == 1


# Preemption


def test_one_large_job_gives_way_rather_than_two_small_ones():
    large = Work(HOUR, stops_in=1, saves_every=1)
    halves = [Work(HOUR, share=Fraction(1, 2), stops_in=1, saves_every=1) for _ in range(2)]
    runs = [Run("a", [large]), Run("a", halves, arrives=1), Run("b", [Work(100)], arrives=2)]
    assert [stop.victim for stop in World(runs, gpus=2).run().stops] == [large]


# The cost of a round


LANES = {
    "alike": lambda number: Work(100),
    "of many sizes": lambda number: Work(100, share=Fraction(0), mib=24000 - number),
    "on two GPUs": lambda number: Work(100, gpus=2),
    "on no GPU": lambda number: Work(100, gpus=0),
}


@pytest.mark.parametrize("cap", [None, 3])
@pytest.mark.parametrize("jobs", LANES)
def test_a_round_costs_about_the_same_with_ten_thousand_jobs_waiting_as_with_ten(jobs, cap):
    def calls(waiting):
        run = Run("a", list(map(LANES[jobs], range(waiting))), cores=6, max_gpus=cap)
        world = World([run]).run(until=1)
        world.at(2)
        with cProfile.Profile() as profile:
            world.run(until=2)
        return pstats.Stats(profile).total_calls

    assert calls(10_000) < 1.5 * calls(10)


def test_a_gap_that_a_cap_keeps_jobs_from_is_tried_by_only_one_of_them(monkeypatch):
    def counted(self, task):
        tried.append(task)
        return find(self, task)

    tried = []
    find = Plan._find
    pairs = Run("c", [Work(100, gpus=2, estimate=100) for _ in range(1000)], arrives=2, max_gpus=3)
    world = World([Run("a", [Work(HOUR, estimate=HOUR)]), Run("b", [Work(1, gpus=8)], 1), pairs], gpus=8)
    world.run(until=3).at(4)
    monkeypatch.setattr(Plan, "_find", counted)
    world.run(until=4)
    assert len(tried) < 10
