"""The scheduler's promises, on the simulator's random machines. Each check is also shown to fail."""

import math

import pytest

from benchmarks.simulator import checks
from snakemake_executor_plugin_gpuslots.planning import backoff, occupancy, plan, turns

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


@pytest.mark.parametrize(("gpus", "users"), [(1, 2), (1, 5), (4, 2), (4, 3), (2, 3)])
def test_users_get_equal_time_however_many_runs_they_start(gpus, users):
    checks.fairness(gpus, users)


def test_safety_fails_if_leases_memory_is_not_counted(monkeypatch):
    monkeypatch.setattr(occupancy.GpuState, "_taken", property(lambda self: (0, 0)))
    breaks("overbooked", checks.safety)


def test_progress_fails_if_nothing_is_kept(monkeypatch):
    monkeypatch.setattr(occupancy.GpuState, "has_room", False)
    breaks("starves")


def test_progress_fails_if_nothing_ages(monkeypatch):
    monkeypatch.setattr(plan, "PASSES", math.inf)
    breaks("starves")


def test_no_waste_fails_if_gpus_are_kept_for_ever(monkeypatch):
    bounded = backoff.BackOff.wait_for
    monkeypatch.setattr(
        backoff.BackOff, "wait_for", lambda self, a, b, c, _, *rest: bounded(self, a, b, c, 1e9, *rest)
    )
    breaks("keeps for too long", checks.no_waste)


def test_fairness_fails_if_runs_take_turns_instead_of_users(monkeypatch):
    def by_run(self):
        waiting = [self._me, *(self._rivals[run] for run, wants in self._ordinary.items() if wants)]
        return min(waiting, key=lambda t: (self._held[t.user], self._served[t.run], t.run))

    monkeypatch.setattr(turns.Turns, "_first", by_run)
    monkeypatch.setattr(plan, "PASSES", math.inf)
    with pytest.raises(AssertionError):
        checks.fairness(1, 2)
