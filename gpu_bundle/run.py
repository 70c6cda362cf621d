"""Tries gpuslots on this machine's first GPU, which should be idle: `python3 run.py [RESULTS_FILE]`.

It needs Python 3.12 with PyTorch, and no network. It installs into a temporary folder, goes on after a step
that fails, and ends within eight minutes.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).resolve().parent
MOST_SECONDS = 460
_STOP_SECONDS = 5

SNAKEFILE = f"""
rule all:
    input: expand("trained.{{seed}}", seed=range(6))
rule train:
    output: touch("trained.{{seed}}")
    resources: gpu_mem="4GB"
    shell: "{sys.executable} {HERE}/benchmarks/torch_job.py small 500"
"""


class Trial:
    def __init__(self, folder, results):
        self.folder = folder
        self.outcomes = {}
        self._results = results
        self._deadline = time.monotonic() + MOST_SECONDS
        site = folder / "site"
        self._environment = os.environ | {
            "PYTHONPATH": ":".join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
            "PATH": f"{site}/bin:{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "XDG_CACHE_HOME": str(folder / "cache"),
        }

    def step(self, name, most_seconds, *command, cwd=HERE):
        began = time.monotonic()
        self._write(f"\n===== {name}")
        try:
            outcome = self._run(list(map(str, command)), cwd, min(most_seconds, self._deadline - began))
        except OSError as error:
            outcome = f"FAILED to start: {error}"
        self.outcomes[name] = f"{outcome}, after {time.monotonic() - began:.0f} s"
        print(f"{name}: {self.outcomes[name]}", flush=True)

    def sum_up(self):
        self._write("\n===== summary")
        for name, outcome in self.outcomes.items():
            self._write(f"{name}: {outcome}")

    def _run(self, command, cwd, seconds):
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=self._results,
            stderr=self._results,
            start_new_session=True,
        )
        with suppress(subprocess.TimeoutExpired):
            return (
                "ok" if process.wait(max(0, seconds)) == 0 else f"FAILED with exit code {process.returncode}"
            )
        for number in (signal.SIGINT, signal.SIGKILL):  # the first lets it end its jobs
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_STOP_SECONDS)
        return "FAILED: it ran out of time"

    def _write(self, line):
        print(line, file=self._results, flush=True)


def try_all(trial):
    python = sys.executable
    (pip,) = HERE.glob("wheels/pip-*.whl")
    wheels = sorted(set(HERE.glob("wheels/*.whl")) - {pip})
    offline = ("--isolated", "install", "--quiet", "--no-index", "--no-deps", "--no-compile")
    trial.step("install", 90, python, pip / "pip", *offline, "--target", trial.folder / "site", *wheels)
    trial.step("the driver's raw answers", 45, python, "-m", "benchmarks.driver_answers")
    trial.step("doctor", 60, "gpuslots", "doctor")
    trial.step("a rule that declares no GPU", 45, python, "trials.py", "undeclared")
    trial.step("a program that chooses its GPU late", 45, python, "trials.py", "late_choice")
    tests = ("-v", "-m", "gpu", "--timeout=150", "-p", "no:cacheprovider", "tests/gpus/test_real_gpu.py")
    trial.step("the gpu tests", 240, python, "-m", "pytest", *tests)
    sweep = trial.folder / "sweep"
    sweep.mkdir()
    (sweep / "Snakefile").write_text(SNAKEFILE)
    trial.step("a sweep of training jobs", 60, "snakemake", "--executor", "gpuslots", "-j", 8, cwd=sweep)
    trial.step("its report", 10, "gpuslots", "report", cwd=sweep)
    trial.step("benchmarks.real_gpu", MOST_SECONDS, python, "-m", "benchmarks.real_gpu", "--short")
    trial.sum_up()


def main():
    path = Path(sys.argv[1] if sys.argv[1:] else "gpu-results.txt").resolve()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, open(path, "w") as results:
        trial = Trial(Path(folder), results)
        try_all(trial)
    print(f"The results are in {path}.")
    sys.exit(any("FAILED" in outcome for outcome in trial.outcomes.values()))


if __name__ == "__main__":
    main()
