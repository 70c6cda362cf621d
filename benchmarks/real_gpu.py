"""`auto` against no sharing, with PyTorch jobs on the machine's first real GPU, which must be idle."""

import argparse
import sys
from pathlib import Path

from .bench import machine
from .learning import AUTO
from .makespan import CLOCK, first_start_to_last_end

JOB = Path(__file__).with_name("torch_job.py")
SWEEPS = {"small": (16, 4000), "large": (6, 100)}  # jobs, and the steps of each
SHORT = {"small": (6, 1000), "large": (5, 15)}
SNAKEFILE = """
rule all:
    input: expand("train.{{seed}}", seed=range({jobs}))
rule train:
    output: touch("train.{{seed}}")
    resources: gpu=1
    shell: "{clock}; {command}; {clock}"
"""


def measure(name, jobs, steps):
    """The peer is the local executor with one job at a time."""
    with machine() as lab:
        lab.use_real_gpu()
        command = f"{sys.executable} {JOB} {name}"
        lab.start(*command.split(), 1).succeeds()  # so that no run pays for reading PyTorch from the disk
        lab.write("Snakefile", SNAKEFILE.format(jobs=jobs, clock=CLOCK, command=f"{command} {steps}"))
        apart = first_start_to_last_end(lab, "snakemake", "--resources", "gpu=1", "-j", 16)
        print(f"{name}: {jobs} jobs take {apart:.1f} s without sharing", flush=True)
        for run in ("first", "second"):
            took = first_start_to_last_end(lab, *AUTO)
            print(f"{name}: auto's {run} run takes {took:.1f} s, or {took / apart:.2f} of that")
            print(lab.stdout("report"), lab.stdout("report", "--csv"), sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", default=list(SWEEPS), help=", ".join(SWEEPS))
    parser.add_argument("--short", action="store_true", help="fewer and shorter jobs, for a first try")
    arguments = parser.parse_args()
    for name in arguments.sweeps:
        measure(name, *(SHORT if arguments.short else SWEEPS)[name])
