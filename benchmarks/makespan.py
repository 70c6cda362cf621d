"""Sleeping jobs under real Snakemake on 4 stand-in GPUs with -j 8, against the lower bound."""

import argparse
import os
from collections import defaultdict
from statistics import fmean

from .bench import LOCAL, OURS, machine, seconds
from .scenarios import SCENARIOS, lower_bound, make

CLOCK = "echo $EPOCHREALTIME >> times"


def prepare(lab, jobs, declared=False):
    table = {}
    for job in jobs:
        inputs, command = [before.name for before in job.after], f"sleep {job.seconds}"
        if job.input_bytes:
            os.truncate(lab.write(f"{job.name}.in", ""), job.input_bytes)
            inputs.append(f"{job.name}.in")
        if job.mib:
            facts = f"mib={job.mib} util={job.percent} contention={job.contention}"
            command = f"$JOB {job.name} {facts} work={1000 * job.seconds:.0f}"
        table[job.name] = command, job.runtime, inputs
    text = f"JOBS = {table}\nrule all:\n    input: list(JOBS)\n"
    text += "wildcard_constraints:\n    i='[0-9]+', seed='[0-9]+'\n"
    for rule, example in {job.rule: job for job in jobs}.items():
        job = f"lambda wildcards: JOBS['.'.join(['{rule}', *wildcards])]"
        output = ".".join([rule, *(f"{{{name}}}" for name in example.wildcards)])
        resources = [f"gpu={example.gpus}"] * bool(example.gpus) + [f"runtime={job}[1]"] * declared
        text += f"rule {rule}:\n    input: {job}[2]\n    output: touch('{output}')\n    params: {job}[0]\n"
        text += f"    resources: {', '.join(resources)}\n" * bool(resources)
        text += f"    shell: '{CLOCK}; {{params}}; {CLOCK}'\n"
    lab.write("Snakefile", text)


def first_start_to_last_end(lab, *command):
    lab.write("times", "")
    seconds(lab, *command)
    times = [float(line.replace(",", ".")) for line in (lab.work / "times").read_text().split()]
    return max(times) - min(times)


def measure(name, jobs):
    for label, command in (("local executor", LOCAL), ("gpuslots, runtimes declared", OURS)):
        with machine() as lab:
            prepare(lab, jobs, declared=True)
            yield label, first_start_to_last_end(lab, *command, "-j", 8)
    with machine() as lab:
        prepare(lab, jobs)
        yield "gpuslots, nothing declared", first_start_to_last_end(lab, *OURS, "-j", 8)
        yield "gpuslots, its second run", first_start_to_last_end(lab, *OURS, "-j", 8, "--forceall")
        if name == "sweep":
            command = ["parallel", "--will-cite", "-j", 4, f"{CLOCK}; sleep {{}}; {CLOCK}", ":::"]
            lab.env["PARALLEL_SHELL"] = "/bin/bash"
            yield "GNU parallel", first_start_to_last_end(lab, *command, *(job.seconds for job in jobs))


def plot(results, path):
    from matplotlib.figure import Figure  # here, since the bundle for a real GPU lacks it

    figure = Figure(figsize=(7, 0.5 + 1.15 * len(results)), layout="constrained")
    heights = [len(ratios) for ratios in results.values()]
    panels = figure.subplots(len(results), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, ratios) in zip(panels, results.items(), strict=True):
        for label, values in ratios.items():
            axes.barh(label, fmean(values) - 1, left=1, color="#56b4e9" if "gpuslots" in label else "#bbbbbb")
            axes.plot(values, [label] * len(values), "k.", markersize=4)
        axes.invert_yaxis()
        axes.set_title(name, loc="left", fontsize=10)
    panels[-1].set_xlabel("time / lower bound (bars: mean, dots: seeds)")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    results = {name: defaultdict(list) for name in args.scenarios}
    for name, ratios in results.items():
        for jobs in (make(SCENARIOS[name], seed) for seed in args.seeds):
            for label, took in measure(name, jobs):
                ratios[label].append(took / lower_bound(jobs))
        for label, values in ratios.items():
            print(
                f"{name:13}{label:30}{fmean(values):.3f}  ({min(values):.3f} to {max(values):.3f})",
                flush=True,
            )
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
