"""Redraws the README's pictures from a real run of the example on stand-in GPUs: `make pictures`."""

import io
import shutil
from pathlib import Path

from rich.console import Console
from rich.text import Text

from benchmarks.bench import machine
from tests.browser import chromium
from tests.lab import REPO, until

DOCS = Path(__file__).parent


def main():
    with machine(gpus=4) as lab:
        shutil.copytree(
            REPO / "example_workflow",
            lab.work,
            dirs_exist_ok=True,
            ignore=shutil.ignore_patterns(".*", "results"),
        )
        lab.outside(3, 11_000, program=shutil.copy(shutil.which("sleep"), lab.root / "jupyter-lab"))
        run = lab.snakemake("--gpuslots-jobs-per-gpu", 2)
        until(lambda: any(waiter["seconds"] > 2 for waiter in lab.status()["waiting"]))
        screen = lab.stdout("status", env={"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"})
        console = Console(record=True, width=80, file=io.StringIO())
        console.print(Text.from_ansi(screen.rstrip()))
        run.succeeds()
        page = lab.write(
            "status.html", console.export_html(inline_styles=True).replace("<pre ", "<pre id=s ")
        )
        page.write_text(
            page.read_text()
            + "<style>#s, #s code { font: 15px/1.25 'DejaVu Sans Mono', monospace !important }</style>"
        )
        chromium(page, 760, 30 + 19 * len(screen.splitlines()), f"--screenshot={DOCS / 'status.png'}")

        lab.gpuslots("report", "--html", "report.html").succeeds()
        chromium(lab.work / "report.html", 900, 535, f"--screenshot={DOCS / 'timeline.png'}")


if __name__ == "__main__":
    main()
