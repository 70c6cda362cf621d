"""The simulator's figures. Use it to try a change of policy in a few minutes."""

import argparse
from functools import partial
from statistics import fmean

from snakemake_executor_plugin_gpuslots.estimates.estimator import Estimates

from ..scenarios import SCENARIOS, SHARING, lower_bound, make, tangle
from . import backlog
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


PARTS = {part.__name__: part for part in (workflows, sharing, turns)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
for part in parser.parse_args().parts:
    PARTS[part]()
