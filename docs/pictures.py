"""Redraws the README's pictures from real runs on stand-in GPUs: `make pictures`. It needs root."""

import ctypes
import io
import shutil
import subprocess
from pathlib import Path

from rich.console import Console
from rich.text import Text

from benchmarks.bench import machine
from tests.browser import chromium
from tests.lab import REPO, until
from tests.users import ALICE, BOB, as_user, open_to_users, shared_python

DOCS = Path(__file__).parent
CLONE_NEWNS = 0x20000
SWEEP = """
    rule all:
        input: expand("trained.{seed}", seed=range(1, 9))
    rule train:
        output: touch("trained.{seed}")
        resources: gpu_mem="10GB", runtime="40m"
        shell: "umask 022; $JOB train{wildcards.seed} hold mib=$((8100 + 170 * {wildcards.seed})) util=44"
"""
FONT = "<style>#s, #s code { font: 15px/1.25 'DejaVu Sans Mono', monospace !important }</style>"


def status(lab):
    _name_the_users(lab)
    notebook = lab.start(shutil.copy(shutil.which("sleep"), lab.root / "jupyter-lab"), 600, **as_user(BOB))
    lab.gpus.add_process(3, notebook.pid, 11_000)
    by = open_to_users(lab, shared_python(lab.root))
    script = lab.write("finetune.sh", "#!/bin/sh\numask 022; exec $JOB finetune hold mib=21300 util=97")
    script.chmod(0o755)
    by(BOB, "submit", "--runtime", "6h", "--preemptible", script).succeeds()
    lab.started("finetune")
    sweep = lab.write("sweep/Snakefile", SWEEP).parent
    sweep.chmod(0o777)
    run = by(ALICE, "--executor", "gpuslots", "-j", 8, module="snakemake", cwd=sweep)
    until(lambda: any(waiter["seconds"] > 12 for waiter in lab.status()["waiting"]))

    screen = lab.stdout("status", env={"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"})
    lab.release()
    run.succeeds()
    console = Console(record=True, width=80, file=io.StringIO())
    console.print(Text.from_ansi(screen.rstrip()))
    html = console.export_html(inline_styles=True).replace("<pre ", "<pre id=s ")
    page = lab.write("status.html", html + FONT)
    chromium(page, 760, 30 + 19 * len(screen.splitlines()), f"--screenshot={DOCS / 'status.png'}")


def _name_the_users(lab):
    """They have no accounts, so we and our children get a list of our own."""
    accounts = {"root": 0, "user1": ALICE, "user2": BOB}
    lines = "".join(f"{name}:x:{uid}:{uid}::/:/bin/sh\n" for name, uid in accounts.items())
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0, "this needs root"
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", lab.write("passwd", lines), "/etc/passwd"], check=True)


def timeline(lab):
    without_results = shutil.ignore_patterns(".*", "results")
    shutil.copytree(REPO / "example_workflow", lab.work, dirs_exist_ok=True, ignore=without_results)
    lab.snakemake("--gpuslots-jobs-per-gpu", 2).succeeds()
    lab.gpuslots("report", "--html", "report.html").succeeds()
    chromium(lab.work / "report.html", 900, 535, f"--screenshot={DOCS / 'timeline.png'}")


if __name__ == "__main__":
    for draw in (status, timeline):
        with machine(gpus=4) as lab:
            draw(lab)
