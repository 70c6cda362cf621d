"""Has the release write the fixtures: `python -m tests.released.record`."""

import json
import shutil
import tempfile
from pathlib import Path

from benchmarks.bench import machine

from ..lab import until
from . import FIXTURES, install
from .interface import observe


def save(name, value):
    (FIXTURES / name).write_text(json.dumps(value, indent=1) + "\n")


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
    shutil.copy(lab.work / ".snakemake/gpuslots/history.jsonl", FIXTURES)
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
    shutil.copytree(lab.ledger, FIXTURES / "ledger")


def main():
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        release = install(Path(folder))
        for step in (history, ledger, lambda lab: save("interface.json", observe(lab))):
            with machine(4) as lab:
                lab.env |= release
                step(lab)


if __name__ == "__main__":
    main()
