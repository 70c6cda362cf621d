"""What gpuslots itself costs, beside the local executor."""

import argparse
import os
import shutil
from statistics import median

from tests.made_up import write_history

from .bench import LOCAL, OURS, machine, seconds

EMPTY = """
rule all:
    input: expand("out/{{i}}", i=range({jobs}))
rule empty:
    output: touch("out/{{i}}")
    resources: gpu=1
    shell: "true"
"""

# Counts the processor time spent on choosing jobs, which is where a long queue could make us slow.
TIMED = """
import atexit, sys, time
import snakemake.cli
from snakemake_executor_plugin_gpuslots import Executor
spent = 0
def timed(method):
    def wrapper(*arguments):
        global spent
        began = time.thread_time()
        try:
            return method(*arguments)
        finally:
            spent += time.thread_time() - began
    return wrapper
Executor.select_jobs, Executor.__post_init__ = timed(Executor.select_jobs), timed(Executor.__post_init__)
atexit.register(lambda: print("spent", spent))
snakemake.cli.main(sys.argv[1:])
"""


def fresh(lab, jobs):
    for name in ("out", ".snakemake"):
        shutil.rmtree(lab.work / name, ignore_errors=True)
    lab.write("Snakefile", EMPTY.format(jobs=jobs))
    return lab


def compare(what, ours, peer, rounds):
    pairs = [(ours(), peer()) for _ in range(rounds)]
    ours, peer = map(median, zip(*pairs, strict=True))
    print(
        f"{what}: {ours:.2f} s against {peer:.2f} s, ratio {median(a / b for a, b in pairs):.2f}", flush=True
    )


def empty_jobs(lab, jobs, rounds, *flags):
    compare(
        f"{jobs} empty jobs, against the local executor {' '.join(flags)}",
        lambda: seconds(fresh(lab, jobs), *OURS, "-j", 8),
        lambda: seconds(fresh(lab, jobs), *LOCAL, "-j", 8, *flags),
        rounds,
    )


def peak_mb(process):
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, process.output[-2000:]
    return usage.ru_maxrss / 1024


def growth(lab):
    for jobs in (1000, 10_000):
        run = fresh(lab, jobs).start("python", "-c", TIMED, *OURS[1:], "-j", 8)
        ours = peak_mb(run)
        spent = float(run.output.rpartition("spent")[2])
        # With no limit on `gpu`, its rounds are fewer, and this takes minutes instead of an hour.
        peer = peak_mb(fresh(lab, jobs).start("snakemake", "-j", 64, "--scheduler", "greedy"))
        print(
            f"{jobs} jobs: we spend {1000 * spent / jobs:.2f} ms on each; {ours:.0f} MB against the local "
            f"executor's {peer:.0f} MB, ratio {ours / peer:.2f}",
            flush=True,
        )


def start_up(lab):
    compare(
        "gpuslots run -- true, against snakemake --version",
        lambda: seconds(lab, "gpuslots", "run", "--", "true"),
        lambda: seconds(lab, "snakemake", "--version"),
        rounds=11,
    )


def report(lab):
    write_history(fresh(lab, 10_000).work, 10_000)
    compare(
        "gpuslots report --html of 10,000 jobs, against their dry run",
        lambda: seconds(lab, "gpuslots", "report", "--html", "page.html"),
        lambda: seconds(lab, "snakemake", "-n", "--quiet"),
        rounds=3,
    )


PARTS = {
    "200": lambda lab: empty_jobs(lab, 200, 5),
    "1000": lambda lab: empty_jobs(lab, 1000, 3, "--scheduler", "greedy"),
    "2000": lambda lab: empty_jobs(lab, 2000, 4),
    "growth": growth,
    "start": start_up,
    "report": report,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    for part in parser.parse_args().parts:
        with machine() as lab:
            PARTS[part](lab)
