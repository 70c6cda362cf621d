"""Refuses a script whose `#SBATCH` lines ask for more than its job would get."""

import os
import re
from collections.abc import Mapping
from itertools import takewhile

from ..model.errors import Refusal
from ..model.text import plain
from ..plain_jobs.submission import Submission
from ..processes.procfs import SHELLS

_TASK_ID = "SLURM_ARRAY_TASK_ID"
_GPUS = (
    r"\s(?:--gres[= ]\S*?gpu:|--gpus(?:-per-node|-per-task)?[= ]\s*|-G\s*)(?:[\w.-]+:)?([0-9]+)(?![\w.:-])"
)


def check_script(asked: Submission, files: Mapping[str, bytes], data: bytes | None, names_gpus: bool) -> None:
    """The `files` are those that the job names, and `data` is its stdin, which a shell may run."""
    script = asked.program
    if os.path.basename(script) in SHELLS:
        script = next((word for word in asked.command[1:] if not word.startswith("-")), "")
    code = files.get(os.path.abspath(script)) if script else data
    if not code or b"#SBATCH" not in code:
        return
    # Slurm reads no further than the first command.
    head = takewhile(lambda line: line.strip()[:1] in ("", "#"), os.fsdecode(code).splitlines())
    options = " ".join(line.split("#")[1] for line in head if line.startswith("#SBATCH"))
    name = plain(script or "the script")
    if re.search(r"\s(--array|-a\s*[0-9])", options) and not {**os.environ, **asked.assignments}.get(
        _TASK_ID
    ):
        raise Refusal(
            f"{name} is for a job array, and would run once with no task id. Submit each task instead:\n"
            f"    for task in 0 1 2; do {_TASK_ID}=$task gpuslots submit {plain(asked.shown)}; done"
        )
    count = max(map(int, re.findall(_GPUS, options)), default=1)
    if count > 1 and not names_gpus:
        raise Refusal(
            f"{name} asks Slurm for {count} GPUs, and would get one here. Say how many it gets: "
            f"gpuslots submit --gpus {count} {plain(asked.shown)}"
        )
