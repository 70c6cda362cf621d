"""The estimator alone, and in the simulator."""

import math
from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.scenarios import SCENARIOS, SHARING, like_jobs, lower_bound, make, models
from benchmarks.simulator.workflows import play
from snakemake_executor_plugin_gpuslots.estimates.estimator import Estimates
from snakemake_executor_plugin_gpuslots.estimates.observations import Observation
from snakemake_executor_plugin_gpuslots.history.file import PastRun
from snakemake_executor_plugin_gpuslots.model.job import GpuInfo, Job, Outcome, RunStart, Spec
from snakemake_executor_plugin_gpuslots.model.request import Request
from snakemake_executor_plugin_gpuslots.report.summary import summarise

GPUS = (GpuInfo("0", "fast", 24576), GpuInfo("1", "slow", 24576))
GB = 10**9


def past(seconds=100, gpu="0", size=None, mib=None, facts=None, **wildcards):
    wildcards = {name: str(value) for name, value in wildcards.items()}
    facts = {"exit_code": 0, "utilisation": 10, "input_bytes": size} | (facts or {})
    return Outcome("r", wildcards, 0, [gpu], seconds=seconds, peak_mib=mib, **facts)


def job(size=None, runtime=None, **wildcards):
    return Job("r", {name: str(v) for name, v in wildcards.items()}, Spec(input_bytes=size, runtime=runtime))


def taught(*runs, running=(), to_come=()):
    estimates = Estimates()
    for number, jobs in enumerate(runs):
        estimates.learn_run(jobs, start := RunStart(number, 1, gpus=GPUS))
    estimates.update([Observation.of(unfinished(own), start) for own in running], to_come)
    return estimates


def unfinished(outcome):
    outcome.exit_code = None
    return outcome


def near(value, part=0.1):
    return pytest.approx(value, rel=part)


def test_with_no_past_there_is_only_the_runtime_scaled_as_other_rules_proved_to_be():
    assert (Estimates().seconds(job()), Estimates().seconds(job(runtime=2))) == (None, near(120, 1e-9))
    estimates = taught([past(30, i=1, facts={"runtime": 10}), past(1, i=2, facts={"exit_code": 1})])
    assert estimates.seconds(Job("other", spec=Spec(runtime=20))) == near(60, 1e-9)
    assert estimates.seconds(job(i=1)) == near(30) and estimates.seconds(job(i=2)) == near(30)


def test_runtimes_that_differ_tell_jobs_apart_until_they_have_run():
    to_come = [job(i=1, runtime=500), job(i=2, runtime=20)]
    estimates = taught([past(30, i=1, facts={"runtime": 10})], to_come=to_come)
    assert estimates.seconds(to_come[1]) == near(60)


def test_a_setting_is_learnt_from_another_seed():
    jobs = [past(10, model="a", seed=0), past(11, model="a", seed=1), past(200, model="b", seed=0)]
    assert taught(jobs).seconds(job(model="b", seed=1)) == near(210, 0.15)
    assert taught(jobs).seconds(job(model="a", seed=2)) == near(10.5, 0.15)


@pytest.mark.parametrize(("power", "expected"), [(1, 100), (0, 100), (-1, 100), (0.5, 100)])
def test_it_finds_out_what_size_says_of_time(power, expected):
    jobs = [past(100 * n**power * (1.03 if n % 2 else 0.97), size=n * GB, i=n) for n in range(2, 14)]
    assert taught(jobs).seconds(job(GB, i="new")) == near(expected, 0.15)


def test_a_job_that_still_runs_is_a_lower_bound_for_its_like():
    jobs, running = [past(10, model="a", seed=n) for n in range(3)], [past(300, model="b", seed=0)]
    assert taught(jobs).seconds(job(model="b", seed=1)) < 15
    assert taught(jobs, running=running).seconds(job(model="b", seed=1)) > 280


def test_a_slow_gpu_is_not_put_down_to_the_job():
    times = {"a": 100, "b": 150, "c": 200, "d": 50}
    jobs = [past(times[m] * (1 + 2 * gpu), str(gpu), model=m, seed=gpu) for m in "abd" for gpu in (0, 1)]
    jobs += [past(times[m], model=m, seed=seed) for m in "abd" for seed in (1, 2)]
    estimates = taught([*jobs, past(200, "0", model="c", seed=2), past(3 * 120, "1", model="e", seed=2)])
    assert estimates.seconds(job(model="c", seed=3)) / estimates.seconds(job(model="e", seed=3)) == near(
        200 / 120, 0.2
    )


def test_it_follows_a_rule_that_has_become_slower_or_whose_input_has_grown():
    before = [past(10 * n, size=n * GB, i=n) for n in range(1, 25)]
    assert taught(before).seconds(job(10 * GB, i=5)) == near(100)
    after = [past(30 * n, size=n * GB, i=n) for n in range(21, 25)]
    assert taught(before, after).seconds(job(5 * GB, i=5)) == near(150)


def test_the_latest_run_decides_the_order_of_settings():
    def run(a, b):
        return [past(seconds, model=m, seed=n) for m, seconds in (("a", a), ("b", b)) for n in range(3)]

    estimates = taught(run(10, 100), run(100, 10))
    assert estimates.seconds(job(model="a", seed=0)) > 2 * estimates.seconds(job(model="b", seed=0))


SMALL = [past(mib=1600, model="small", seed=n) for n in range(3)]


@pytest.mark.parametrize(
    ("jobs", "asked", "mib"),
    [
        (SMALL, job(model="small", seed=9), 1600),
        (SMALL[:2], job(model="small", seed=9), None),
        (SMALL, job(model="large", seed=0), None),
        ([*SMALL, past(mib=20000, model="large", seed=0)], job(model="large", seed=7), 20000),
        ([*SMALL, past(mib=20000, model="large", seed=0)], job(model="small", seed=7), 1600),
        ([SMALL[0], past(mib=20000, model="large", seed=1)], job(model="large", seed=0), None),
        ([past(mib=3000, model=name) for name in ("tiny", "small", "base")], job(model="huge"), None),
        ([past(mib=3000, sample=name) for name in "abcde"], job(sample="f"), 3000),
        ([past(mib=n * 100, batch=n) for n in (16, 32, 64)], job(batch=128), None),
        ([past(mib=n * 100, batch=n) for n in (16, 32, 64)], job(batch=32), 3200),
        ([past(mib=2000 + 37 * n % 2000, sample=n) for n in range(100)], job(sample=100), 3998),
        ([past(mib=1000 * n, size=n * GB, i=n) for n in range(5, 15)], job(GB, i=1), 7000),
        ([past(mib=1000 * n, size=n * GB, i=n) for n in range(5, 15)], job(30 * GB, i=30), None),
        ([past(mib=1000, size=GB, i=1)], job(3 * GB, i=1), None),
    ],
)
def test_memory_is_that_of_like_jobs_or_unknown(jobs, asked, mib):
    assert taught(jobs).of("r").peaks.most(asked) == mib


def test_a_running_job_that_takes_more_than_its_like_makes_us_wary():
    jobs = [past(mib=2000, i=n) for n in range(3)]
    assert taught(jobs, running=[past(mib=500, i=3)]).of("r").peaks.most(job(i=4)) == 2000
    assert taught(jobs, running=[past(mib=9000, i=3)]).of("r").peaks.most(job(i=4)) is None


@pytest.mark.parametrize(("before", "after"), [(2000, 20000), (20000, 2000)])
def test_memory_of_earlier_runs_is_forgotten_once_the_rule_has_changed(before, after):
    old = [past(mib=before, i=n) for n in range(10)]
    assert taught(old, [past(mib=after, i=0)]).of("r").peaks.most(job(i=5)) is None
    assert taught(old, [past(mib=after, i=n) for n in range(3)]).of("r").peaks.most(job(i=5)) == after


def simulated(steps, **options):
    return play(steps, **{"declared": False} | options)


@pytest.mark.parametrize("name", ["samples", "wrong-sizes", "settings", "shuffled"])
def test_a_first_run_with_nothing_declared_comes_close_to_the_bound(name):
    cases = [make(SCENARIOS[name], seed) for seed in range(10)]
    assert fmean(simulated(steps).makespan / lower_bound(steps) for steps in cases) < 1.05


def test_the_first_wave_tries_a_different_model_on_each_gpu():
    run = simulated(make(SCENARIOS["settings"], 1))
    first = [step.wildcards for step, work in run.works.items() if work.started == 0]
    assert len({job["model"] for job in first}) == 4 and len({job["seed"] for job in first}) == 3


def test_a_job_that_runs_late_lengthens_the_running_jobs_with_its_setting():
    done = [past(seconds, model=m, seed=n) for m, seconds in (("a", 80), ("b", 120)) for n in range(3)]
    young = past(10, model="c", seed=1)
    times = taught(done, running=[past(600, model="c", seed=0), young]).of("r").times
    assert times.left(Observation.of(young, RunStart(0, 1, gpus=GPUS))) > 500


def test_jobs_with_one_setting_that_all_run_late_are_expected_to_take_equally_long():
    done = [past(seconds, model=m, seed=n) for m, seconds in (("a", 80), ("b", 120)) for n in range(3)]
    running = [past(seconds, model="c", seed=n) for n, seconds in enumerate((600, 400, 250))]
    times = taught(done, running=running).of("r").times
    totals = [own.seconds + times.left(Observation.of(own, RunStart(0, 1, gpus=GPUS))) for own in running]
    assert totals == [near(totals[0])] * 3


def test_a_seed_gets_no_blame_while_each_model_has_run_only_once():
    times = {"a": 63, "b": 63, "c": 74, "d": 82, "e": 101, "f": 170}
    jobs = [past(times[model], model=model, seed=seed) for model, seed in zip(times, "012002", strict=True)]
    estimates = taught(jobs)
    assert estimates.seconds(job(model="f", seed=1)) == near(170)
    assert estimates.seconds(job(model="a", seed=2)) == near(63)


def test_a_few_jobs_of_much_the_same_size_cannot_show_that_size_says_nothing():
    sizes = {19: 248, 22: 287, 23: 258, 15: 238, 16: 267}
    jobs = [past(seconds, size=size * GB, i=size) for size, seconds in sizes.items()]
    assert taught(jobs).seconds(job(4 * GB, i=4)) < 100


def test_one_job_is_taken_at_its_word():
    assert taught([past(100, size=GB, i=0)]).seconds(job(2 * GB, i=1)) == near(200, 0.01)


@pytest.mark.parametrize("name", ["samples", "settings", "shuffled", "wrong-sizes"])
def test_the_time_left_is_close_a_third_of_the_way_through(name):
    assert fmean(abs(simulated(make(SCENARIOS[name], seed)).error) for seed in range(20)) < 0.15


@pytest.mark.parametrize(("name", "first", "second"), [("models", 0.8, 0.5), ("contending", 1.2, 1.05)])
@pytest.mark.parametrize("seed", range(3))
def test_auto_beside_no_sharing(name, first, second, seed):
    steps, learnt = make(SHARING[name], seed), Estimates()
    apart = simulated(steps, gpus=2).makespan
    for limit in (first, second):
        run = simulated(steps, gpus=2, estimates=learnt, auto=True)
        assert run.makespan <= limit * apart and not run.overbooked


def test_sharing_is_judged_for_each_setting():
    steps = [
        replace(step, mib=2861, contention=2 * (step.wildcards["model"] == "large"))
        for step in make(models, 0)
    ]
    learnt = Estimates()
    for _ in range(2):
        simulated(steps, gpus=2, estimates=learnt, auto=True)
    sharing = learnt.of("train").sharing
    assert (
        sharing.jobs_per_gpu(job(model="large", seed=0)) == 1 < sharing.jobs_per_gpu(job(model="a", seed=0))
    )


def test_unknown_utilisation_is_neither_idle_nor_busy():
    steps = [replace(step, percent=None, mib=1000) for step in make(like_jobs, 0, contention=1)]
    run = simulated(steps, gpus=1, auto=True)
    assert max(run.company[step] / step.seconds for step in steps) == near(2)  # a pair, and no more


odd = st.sampled_from([0, 1e-3, 1, 7, 1e4, 2**39])
outcomes = st.builds(
    Outcome,
    rule=st.just("r"),
    wildcards=st.dictionaries(st.sampled_from("abc"), st.sampled_from(["", "1", "2", "x"])),
    started=odd,
    gpus=st.lists(st.sampled_from("012"), max_size=2),
    **dict.fromkeys(("runtime", "seconds", "utilisation", "neighbours"), st.none() | odd),
    **dict.fromkeys(("peak_mib", "booked_mib", "input_bytes"), st.none() | odd.map(int)),
    exit_code=st.sampled_from([0, 0, 0, 1]),
    shared=st.booleans(),
    out_of_memory=st.booleans(),
)


@given(
    st.lists(st.lists(outcomes, max_size=8), min_size=1, max_size=3), st.lists(outcomes, max_size=2), outcomes
)
def test_no_history_breaks_it(runs, running, asked):
    estimates = taught(*runs, running=running, to_come=[asked, *running])
    seconds, request = estimates.seconds(asked), estimates.request(asked, Request(1, ("a",)), {"a": 24576})
    assert (seconds is None or 0 <= seconds < math.inf) and 0 < request.share <= 1
    if times := estimates.of("r").times:
        assert all(times.left(Observation.of(own, RunStart(9, 1))) >= 0 for own in running)
    *earlier, last = (PastRun(RunStart(n, 1, gpus=GPUS), jobs, [], 9, "ended") for n, jobs in enumerate(runs))
    assert len(summarise(last, earlier).rules) == bool(last.jobs)


@pytest.mark.parametrize("cause", ["requeued", "interrupted", "time_limit"])
def test_an_attempt_that_was_cut_short_or_that_resumed_teaches_no_time(cause):
    stopped = past(900, seed=1, facts={"exit_code": 0, "cause": cause})
    estimates = taught([past(1000, seed=0), stopped], [past(100, seed=1)])
    assert estimates.seconds(job(seed=1)) == estimates.seconds(job(seed=2)) == near(1000)
