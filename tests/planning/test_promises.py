"""The scheduler's promises, on the simulator's random machines. Each check is also shown to fail."""

import math

import pytest

from benchmarks.simulator import checks, giving_way
from snakemake_executor_plugin_gpuslots.model.lease import Lease, Part
from snakemake_executor_plugin_gpuslots.planning import backoff, occupancy, plan, preemption, queue, turns

SEEDS = range(60)


def check(seed, *watches):
    world, job = checks.machine(seed, lambda world: [watch(world) for watch in watches])
    checks.progress(world, job)
    world.run(world.now + 3 * checks.LONGEST)


def breaks(text, *watches):
    with pytest.raises(AssertionError, match=text):
        for seed in SEEDS:
            check(seed, *watches)


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_overbooked_wasted_or_starved(seed):
    check(seed, checks.safety, checks.no_waste, checks.never_passed)


def test_a_job_that_gives_up_its_try_costs_no_other_job_of_its_run_a_reservation():
    check(198, checks.never_passed)


@pytest.mark.parametrize(("gpus", "users"), [(1, 2), (1, 5), (4, 2), (4, 3), (2, 3)])
def test_users_get_equal_time_however_many_runs_they_start(gpus, users):
    checks.fairness(gpus, users)


def test_safety_fails_if_leases_memory_is_not_counted(monkeypatch):
    monkeypatch.setattr(occupancy.GpuState, "_taken", property(lambda self: (0, 0)))
    breaks("overbooked", checks.safety)


def test_progress_fails_if_nothing_is_kept(monkeypatch):
    monkeypatch.setattr(occupancy.GpuState, "has_room", False)
    breaks("starves")


def test_progress_fails_if_no_job_is_ever_overdue(monkeypatch):
    monkeypatch.setattr(queue, "PASSES", math.inf)
    monkeypatch.setattr(queue, "LEAST_RIVAL_PASSES", math.inf)
    breaks("starves")


def test_no_waste_fails_if_gpus_are_kept_for_ever(monkeypatch):
    bounded = backoff.BackOff.wait_for
    monkeypatch.setattr(
        backoff.BackOff, "wait_for", lambda self, a, b, c, _, *rest: bounded(self, a, b, c, 1e9, *rest)
    )
    breaks("keeps for too long", checks.no_waste)


def test_fairness_fails_if_runs_take_turns_instead_of_users(monkeypatch):
    def by_run(self, ours):
        waiting = [self._me, *(rival for rival in self._rivals if self._wants[rival.run])]
        return min(waiting, key=lambda t: (self._held[t.user], self._served[t.run], t.run))

    monkeypatch.setattr(turns.Turns, "_first", by_run)
    with pytest.raises(AssertionError):
        checks.fairness(1, 2)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 100), marks=pytest.mark.slow)])
def test_jobs_give_way_only_as_needed_and_finish_in_the_end(seeds):
    assert sum(map(giving_way.check, seeds)) > 30


@pytest.mark.parametrize("seed", [99, 154])
def test_a_waiter_keeps_its_room_when_another_gpu_comes_free(seed):
    assert giving_way.check(seed)


def test_giving_way_fails_if_all_candidates_are_stopped(monkeypatch):
    monkeypatch.setattr(preemption.Preemption, "_choices", lambda self, candidates, coming: [candidates])
    monkeypatch.setattr(preemption.Preemption, "_only_those_needed", lambda self, leases, *_: leases)
    with pytest.raises(AssertionError, match="more are stopped than needed"):
        list(map(giving_way.check, SEEDS))


def test_giving_way_fails_if_the_room_is_not_reserved(monkeypatch):
    monkeypatch.setattr(plan.Plan, "_reserve_what_is_being_vacated", lambda self: None)
    with pytest.raises(AssertionError, match="another job takes the room"):
        list(map(giving_way.check, SEEDS))


def test_time_behind_an_idle_holder_does_not_lengthen_the_next_try():
    def next_try(idle_since):
        notebook = Lease((Part("a"),), "", "", 1, 0, id="notebook", sampled=0.1, idle_since=idle_since)
        back_off = backoff.BackOff()
        first = back_off.wait_for([notebook], "wide", "ab", 1, now=1, before=None)
        assert not back_off.wait_for([notebook], "wide", "ab", 1, now=2, before=first)
        back_off.note_ends([notebook], now=13)
        back_off.note_ends([], now=13)
        return back_off.next_try_seconds

    assert (next_try({}), next_try({"a": 0.1})) == (24, pytest.approx(0))
