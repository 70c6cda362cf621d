"""Has a release write its fixtures: `python -m tests.released.record VERSION`."""

import json
import os
import shutil
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.bench import machine

from ..lab import alive, until
from . import FIXTURES, install
from .batches import BATCHES, PROGRAM
from .interface import observe

VERSION = sys.argv[1]
FOLDER = FIXTURES / VERSION


def save(name, value):
    (FOLDER / name).write_text(json.dumps(value, indent=1) + "\n")


def history(lab):
    """Two runs, with shares, waits, a retry, a failure and CPU jobs."""
    oom = "; echo CUDA out of memory; exit 1"
    lab.rules(
        train=(5, "gpu=1, runtime=2", "mib=5000 util=10 sleep=0.7"),
        pair=(1, "gpu=2", "mib=900 util=90 sleep=0.5"),
        grow=(1, "gpu=lambda wildcards, attempt: attempt", "exit=$((2 - GPUSLOTS_COUNT))", "retries: 1"),
        big=(1, 'gpu_mem="8GB"', oom),
        other=(2, "", ""),
    )
    lab.snakemake("--keep-going", "--gpuslots-max-gpus", 2).fails()
    lab.snakemake("--keep-going", "--forceall", "--gpuslots-jobs-per-gpu", "auto").fails()
    shutil.copy(lab.work / ".snakemake/gpuslots/history.jsonl", FOLDER)
    save("report.json", lab.report())


def ledger(lab):
    """A whole GPU, two kinds of share, a nested lease, and a ticket."""
    lab.hold("whole", "--gpus", 2, "--devices", "0,1")
    lab.hold("half", "--jobs-per-gpu", 2, "--devices", 2)
    lab.gpuslots("run", "--label", "outer", "--gpu-mem", "8GB", "--devices", 2, "--",
                 "gpuslots", "run", "--label", "inner", "--", lab.job_script, "inner", "hold")  # fmt: skip
    lab.started("inner")
    lab.rules(train=(1, "gpu=1, runtime=5, gpu_devices=3", "hold", "priority: 1"), wide=(2, "gpu=3", ""))
    lab.snakemake("--gpuslots-max-gpus", 4)
    lab.started("train")
    save("status.json", until(lambda: (found := lab.status())["waiting"] and found))
    shutil.copytree(lab.ledger, FOLDER / "ledger")


def interface(lab):
    save("interface.json", observe(lab, VERSION))


def usage(lab):
    lab.configure(f'usage-dir = "{lab.root}/usage"')
    lab.run("two", "--gpus", 2, job="sleep=1").succeeds()
    lab.run("half", "--jobs-per-gpu", 2, job="sleep=1 mib=100 util=50").succeeds()
    shutil.copy(lab.root / f"usage/{os.geteuid()}.jsonl", FOLDER / "usage.jsonl")
    save("usage.json", json.loads(lab.stdout("usage", "--since", "all", "--json")))


def half_done_batch(lab, kind):
    """Job a is done, b has failed, c was killed half way, and d never started."""
    name, text, more = BATCHES[kind]
    lab.write(name, text)
    lab.write("program", PROGRAM)
    run = lab.gpuslots("batch", name, "--max-gpus", 1, *more, env={"b": "exit=1", "c": "hold"})
    job = lab.started("c")
    os.killpg(run.pid, signal.SIGKILL)
    until(lambda: not alive(job.pid) and not list(lab.ledger.glob("*.lease")))
    files = (path for path in sorted(lab.work.rglob("*")) if path.is_file() and "log" not in path.parts)
    save(f"batch-{kind}.json", {str(path.relative_to(lab.work)): path.read_text() for path in files})


def main():
    steps = [history, ledger, interface]
    if VERSION != "0.1":
        steps += [usage, *(partial(half_done_batch, kind=kind) for kind in BATCHES)]
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        release = install(Path(folder), VERSION)
        for step in steps:
            with machine(4) as lab:
                lab.env |= release
                step(lab)


if __name__ == "__main__":
    main()
