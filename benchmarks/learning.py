"""`auto` against no sharing, and the time left against what came true, under real Snakemake."""

import argparse
import time
from statistics import fmean, median

from snakemake_executor_plugin_gpuslots.ledger.directory import Directory
from snakemake_executor_plugin_gpuslots.ledger.runs import live_runs

from .bench import OURS, machine
from .makespan import first_start_to_last_end, prepare
from .scenarios import SCENARIOS, SHARING, make

AUTO = (*OURS, "--gpuslots-jobs-per-gpu", "auto", "--forceall", "-j", 16)


def spread(values, form):
    return f"{fmean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def sharing(seeds):
    """On two GPUs. The peer is the local executor with one job on each."""
    for name, scenario in SHARING.items():
        ratios, beyond = [], 0
        for jobs in (make(scenario, seed) for seed in seeds):
            with machine(gpus=2) as lab:
                prepare(lab, jobs)
                apart = first_start_to_last_end(lab, "snakemake", "--resources", "gpu=2", "-j", 16)
                ratios.append([first_start_to_last_end(lab, *AUTO) / apart for _ in range(2)])
                needs = {job.name: job.mib * 2**20 / 1e6 for job in jobs}
                beyond += sum(
                    int(job.env.get("GPUSLOTS_MEM_MB", 10**9)) < needs[job.name] for job in lab.jobs()
                )
        first, second = (spread(column, ".2f") for column in zip(*ratios, strict=True))
        print(f"{name:12}first run {first}, second {second}; {beyond} jobs beyond their share", flush=True)


def time_left(seeds):
    """What `gpuslots status` would say a third of the way through a first run."""
    names = "samples", "settings", "shuffled", "wrong-sizes", "idle-sizes", "sweep"
    scenarios = {"like-jobs": SHARING["like-jobs"]} | {name: SCENARIOS[name] for name in names}
    for name, scenario in scenarios.items():
        errors, unknown = [], 0
        for jobs in (make(scenario, seed) for seed in seeds):
            with machine() as lab:
                prepare(lab, jobs)
                run, said = lab.start(*OURS, "-j", 8), []
                while run.poll() is None:
                    said += [
                        (time.monotonic(), own.ends) for own in live_runs(Directory(str(lab.ledger), ""))
                    ]
                    time.sleep(0.05)
            began, ended = said[0][0], said[-1][0]
            later = [pair for pair in said if pair[0] >= began + (ended - began) / 3]
            unknown += later[0][1] is None  # no job has ended yet, so the first estimate counts
            now, ends = next(pair for pair in later if pair[1])
            errors.append((ends - ended) / (ended - now))
        sizes = [abs(error) for error in errors]
        print(
            f"{name:12}the time left is off by {spread(sizes, '.1%')}, median {median(sizes):.1%}, "
            f"bias {fmean(errors):+.1%}; unknown at first in {unknown} runs",
            flush=True,
        )


PARTS = {part.__name__: part for part in (sharing, time_left)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    args = parser.parse_args()
    for part in args.parts:
        PARTS[part](args.seeds)
