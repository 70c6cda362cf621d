"""Has the installed gpuslots write a release's fixtures: `python -m tests.released.record VERSION`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import psutil

from benchmarks.bench import machine

from ..lab import PACKAGE, alive, until
from . import FIXTURES
from .inputs import BATCHES, PROGRAM, RECIPE_FILES, RECIPES, recipe_flags
from .interface import names_in_reference, observe

VERSION = sys.argv[1]
FOLDER = FIXTURES / VERSION


def save(name, value):
    (FOLDER / name).write_text(json.dumps(value, indent=1) + "\n")


def save_files(name, lab):
    files = (path for path in sorted(lab.work.rglob("*")) if path.is_file() and "log" not in path.parts)
    texts = {str(path.relative_to(lab.work)): path.read_text() for path in files}
    save(name, {path: text.replace(sys.executable, "python") for path, text in texts.items()})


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


def lease(lab):
    lab.hold("half", "--jobs-per-gpu", 2, "--devices", 0)
    shutil.copy(next(lab.ledger.glob("*.lease")), FOLDER / "half-of-gpu-0.lease")


def interface(lab):
    save("interface.json", observe(lab, VERSION))
    save("reference.json", sorted(names_in_reference()))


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
    save_files(f"batch-{kind}.json", lab)


def finished_recipe(lab, name):
    for path, text in RECIPE_FILES.items():
        lab.write(path, text)
    lab.write("Snakefile", lab.stdout("recipe", name))
    lab.snakemake(*recipe_flags(name)).succeeds()
    shutil.rmtree(lab.work / ".snakemake/gpuslots")
    save_files(f"recipe-{name}.json", lab)


def queue(lab):
    """A queue whose runner was killed. Each job's label says what became of it."""
    # The store keeps a job's variables, so it gets only those that `submit` needs.
    needed = ("STANDIN", "LD_LIBRARY_PATH", "SNAKEMAKE_GPUSLOTS_LOCK_DIR", "XDG_STATE_HOME", "EVENTS")
    env = {name: lab.env[name] for name in needed} | {"PATH": "/usr/bin:/bin", "WORD": "kept"}

    def submit(label, script, *flags):
        command = ["submit", "--label", label, *flags, "sh", "-c", f"echo started $WORD; {script}"]
        subprocess.run([sys.executable, "-m", PACKAGE, *command], env=env, cwd="/", check=True)

    def states():
        return [job["state"] for job in lab.submitted()]

    hold = '[ $GPUSLOTS_ATTEMPT != 1 ] || until [ -e "$EVENTS/go" ]; do sleep 0.05; done'
    lab.gpus.show(6)
    submit("done", "true")
    submit("failed", "exit 3")
    lab.gpuslots("wait", 1, 2).fails()
    submit("done unseen", hold)
    submit("failed unseen", f"{hold}; exit 4")
    submit("to retry", f"{hold}; [ $GPUSLOTS_ATTEMPT != 1 ]", "--retries", "1")
    submit("cancelled unseen", hold)
    submit("killed whole", hold)
    submit("requeued unseen", hold)
    submit("cancelled", "true")
    submit("waiting", "true", "--gpu-mem", "8GB", "--time-limit", "1h")
    submit("prioritized", "true")
    until(lambda: states().count("running") == 6)
    for order in ("cancel 9", "prioritize 11", "limit 1"):
        lab.stdout(*order.split())
    leases = {lease["label"]: lease for gpu in lab.status()["devices"] for lease in gpu["leases"]}
    runner = psutil.Process(leases["killed whole"]["owner_pid"])
    runner.suspend()
    lab.stdout("requeue", 8)
    lab.stdout("cancel", 6)
    runner.kill()
    job = psutil.Process(leases["killed whole"]["pid"])
    for process in (job.parent(), job):
        process.kill()
    lab.release()
    until(lambda: "running" not in states())
    save("jobs.json", json.loads(lab.stdout("jobs", "--json").replace(str(lab.root), "ROOT")))
    shutil.copytree(next(lab.root.glob("state/gpuslots/*")), FOLDER / "queue")
    (FOLDER / "queue/runner.log").unlink()


def main():
    steps = [history, lease, interface, usage, queue]
    steps += [partial(half_done_batch, kind=kind) for kind in BATCHES]
    steps += [partial(finished_recipe, name=name) for name in RECIPES]
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    for step in steps:
        with machine(4) as lab:
            step(lab)


if __name__ == "__main__":
    main()
