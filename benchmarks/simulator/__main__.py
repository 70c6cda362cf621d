"""The simulator's figures. Use it to try a change of policy in a few minutes."""

import argparse
from functools import partial
from itertools import chain
from statistics import fmean, median

from snakemake_executor_plugin_gpuslots.estimates.estimator import Estimates

from ..scenarios import SCENARIOS, SHARING, lower_bound, make, tangle
from . import backlog, giving_way, ram
from .workflows import play


def means(rows):
    return "".join(f"{fmean(column):10.3f}" for column in zip(*rows, strict=True))


def workflows():
    print(f"{'makespan / lower bound':24}{'DAGs':>6}  declared   unknown   2nd run  error of the time left")
    cases = [(name, scenario, {}, 200) for name, scenario in SCENARIOS.items()]
    cases += [(f"random, {n} GPUs", tangle, {"gpus": n}, seeds) for n, seeds in ((2, 100), (8, 50), (64, 3))]
    for name, scenario, options, seeds in cases:
        gpus, rows, errors = options.get("gpus", 4), [], []
        for steps in (make(scenario, seed, **options) for seed in range(seeds)):
            unknown = {"declared": False, "estimates": Estimates()}
            runs = [play(steps, gpus, 2 * gpus, **given) for given in ({}, unknown, unknown)]
            rows.append([run.makespan / lower_bound(steps, gpus, 2 * gpus) for run in runs])
            errors += [] if runs[1].error is None else [abs(runs[1].error)]
        print(f"{name:24}{seeds:6}{means(rows)}{fmean(errors or [0]):10.0%} of {len(errors)}", flush=True)


def sharing():
    print(f"{'auto / no sharing':24}   1st run   2nd run   3rd run  jobs beyond their share")
    for name, scenario in SHARING.items():
        rows, beyond = [], 0
        for steps in (make(scenario, seed) for seed in range(50)):
            learnt, apart = Estimates(), play(steps, 2, 16, declared=False).makespan
            runs = [play(steps, 2, 16, declared=False, estimates=learnt, auto=True) for _ in range(3)]
            rows.append([run.makespan / apart for run in runs])
            beyond += sum(run.overbooked for run in runs)
        print(f"{name:24}{means(rows)}{beyond:6}", flush=True)


def turns():
    print(f"{'standing backlog':36}GPU time used  longest wait  users' shares")
    for name, policy in {
        "gpuslots, true durations": partial(backlog.ours, error=0),
        "gpuslots, estimates off by 30%": partial(backlog.ours, error=0.3),
        "gpuslots, no estimates": partial(backlog.ours, error=None),
        "first come, first served": partial(backlog.classic, backfill=False),
        "EASY backfill, true durations": partial(backlog.classic, backfill=True),
    }.items():
        used, longest, shares = zip(*map(policy, range(5)), strict=True)
        shares = " ".join(f"{fmean(column):.1%}" for column in zip(*shares, strict=True))
        print(f"{name:36}{fmean(used):13.1%}{max(longest) / 3600:12.1f} h  {shares}", flush=True)


def fairness():
    print(f"{'20 runs against 1':36}the second user's share")
    for name, policy in {"gpuslots": backlog.ours, "first come, first served": backlog.classic}.items():
        more = {"error": 0} if policy is backlog.ours else {"backfill": False}
        shares = [policy(seed, runs={"a": 20, "b": 1}, horizon=2 * 86400, **more)[2][1] for seed in range(3)]
        print(f"{name:36}{fmean(shares):.1%}", flush=True)


def preemption():
    print(f"{'colleagues behind 8-hour jobs':32}median wait  longest  longest with no GPU  useful GPU time")
    for name, policy in {"turns": {}, "a cap of 3": {"cap": 3}, "preemptible": {"preemptible": True}}.items():
        waits, alone, useful = zip(*(giving_way.lab(seed, **policy) for seed in range(5)), strict=True)
        waits, alone = (list(chain(*own)) for own in (waits, alone))
        print(
            f"{name:32}{median(waits):9.0f} s{max(waits):7.0f} s{max(alone):19.0f} s{fmean(useful):17.1%}",
            flush=True,
        )


def memory():
    print(f"{'36 trainings, short of RAM':32}GPU time used  jobs killed")
    rows = []
    for trainings in map(ram.sweep, range(20)):
        learnt = Estimates()
        rows.append(
            {
                "RAM not counted": ram.play(trainings, Estimates(), counts_ram=False),
                "exact declarations": ram.play(trainings, Estimates(), declared=True),
                "nothing declared, first run": ram.play(trainings, learnt),
                "nothing declared, second run": ram.play(trainings, learnt),
            }
        )
    for name in rows[0]:
        used, kills = zip(*(row[name] for row in rows), strict=True)
        print(f"{name:32}{fmean(used):13.1%}{fmean(kills):13.1f}", flush=True)


PARTS = {part.__name__: part for part in (workflows, sharing, turns, fairness, preemption, memory)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
for part in parser.parse_args().parts:
    PARTS[part]()
