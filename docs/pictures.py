"""Redraws the README's pictures from real runs on stand-in GPUs: `make pictures`. It needs root."""

import io
import shutil
from pathlib import Path

from rich.console import Console
from rich.text import Text

from benchmarks.bench import machine
from tests.browser import chromium
from tests.lab import REPO, until
from tests.users import ALICE, BOB, open_to_users, shared_python

DOCS = Path(__file__).parent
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
    lab.outside(3, 11_000, program=shutil.copy(shutil.which("sleep"), lab.root / "jupyter-lab"))
    by = open_to_users(lab, shared_python(lab.root))
    script = lab.write("finetune.sh", "umask 022; exec $JOB finetune hold mib=21300 util=97")
    script.chmod(0o755)
    by(BOB, "submit", "--runtime", "6h", "--preemptible", script).succeeds()
    lab.started("finetune")
    sweep = lab.write("sweep/Snakefile", SWEEP).parent
    sweep.chmod(0o777)
    by(ALICE, "--executor", "gpuslots", "-j", 8, module="snakemake", cwd=sweep)
    until(lambda: any(waiter["seconds"] > 12 for waiter in lab.status()["waiting"]))

    screen = _screen_with_names(lab)
    console = Console(record=True, width=80, file=io.StringIO())
    console.print(Text.from_ansi(screen.rstrip()))
    html = console.export_html(inline_styles=True).replace("<pre ", "<pre id=s ")
    page = lab.write("status.html", html + FONT)
    chromium(page, 760, 30 + 19 * len(screen.splitlines()), f"--screenshot={DOCS / 'status.png'}")


def _screen_with_names(lab):
    """The two users have no accounts, so this one command gets a list of its own."""
    accounts = "".join(f"user{n}:x:{uid}:{uid}::/:/bin/sh\n" for n, uid in enumerate([ALICE, BOB, 0], 1))
    command = f"mount --bind {lab.write('passwd', accounts)} /etc/passwd && gpuslots status"
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}
    return lab.start("unshare", "--mount", "sh", "-c", command, env=terminal).succeeds()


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
