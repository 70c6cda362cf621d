"""Records two things that only a real driver can tell: `python3 trials.py undeclared|late_choice`."""

import sys
import time
from contextlib import suppress

import psutil

from benchmarks.bench import machine
from snakemake_executor_plugin_gpuslots.gpus.machine import computing_pids
from snakemake_executor_plugin_gpuslots.gpus.owners import Proof
from tests.gpus.test_real_gpu import CUDA

SNAKEFILE = f"""
rule all:
    input: "out.0", "out.1"
rule train:
    output: "out.{{i}}"
    shell: "{sys.executable} cuda_job.py 1000 6 > {{output}}"
"""

# Hiding every GPU shows on a machine that has only one whether the variable still counts.
LATE_CHOICE = """
import os, torch
{before}
os.environ["CUDA_VISIBLE_DEVICES"] = {value!r}
try:
    torch.ones(8, 8, device="cuda")
    print("it got a GPU")
except (RuntimeError, AssertionError) as error:
    print("it got no GPU:", error)
"""


def undeclared(lab):
    """We act on a job only if `Proof` is sure of its PID, so record whether it is."""
    lab.write("cuda_job.py", CUDA)
    lab.write("Snakefile", SNAKEFILE)
    run = lab.snakemake()
    proof = Proof()
    sure = {}
    ours = set()
    for pids in computing_pids():
        proof.note(pids)
        sure |= {pid: sure.get(pid) or proof.is_sure_of(pid) for pid in pids}
        with suppress(psutil.NoSuchProcess):
            ours |= {child.pid for child in psutil.Process(run.pid).children(recursive=True)}
        if run.poll() is not None:
            break
        time.sleep(0.2)
    run.wait()
    print(run.output)
    for pid, is_sure in sure.items():
        print(f"The driver listed PID {pid}. Below Snakemake: {pid in ours}. Proof.is_sure_of: {is_sure}.")
    was_noticed = "declares no GPU, but uses" in run.output
    print(f"The run noticed its jobs on the GPU: {was_noticed}.")
    assert run.returncode == 0 and sure
    assert was_noticed == any(sure.get(pid) for pid in ours)


def late_choice(lab):
    for name, before, value in (
        ("leaves CUDA_VISIBLE_DEVICES as it is", "", "0"),
        ("empties it after `import torch`", "", ""),
        ("empties it after `torch.cuda.is_available()`", "torch.cuda.is_available()", ""),
    ):
        program = LATE_CHOICE.format(before=before, value=value)
        print(f"A program that {name}: {lab.start(sys.executable, '-c', program).succeeds().strip()}")


if __name__ == "__main__":
    with machine() as lab:
        lab.use_real_gpu()
        {"undeclared": undeclared, "late_choice": late_choice}[sys.argv[1]](lab)
