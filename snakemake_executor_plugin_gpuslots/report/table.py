"""A row for each job, for a spreadsheet and for the page."""

import csv
import re
from collections import Counter
from typing import IO, Any

from ..history.file import PastRun
from ..model.text import megabytes, plain
from .summary import result
from .words import moment


def job_rows(run: PastRun) -> list[dict[str, Any]]:
    """A job that ran several times shows its last attempt."""
    attempts = Counter(job.label for job in run.jobs)
    names = list(dict.fromkeys(name for job in run.last_attempts for name in job.wildcards))
    return [
        {
            "job": job.label,
            "rule": job.rule,
            **{f"wildcards.{name}": job.wildcards.get(name) for name in names},
            "result": result(job),
            "cause": job.failure,
            "exit_code": job.exit_code,
            "attempts": attempts[job.label],
            "gpus": " ".join(job.gpus),  # A spreadsheet would read 0,1 as a number.
            "started": moment(job.started) if attempts[job.label] else None,
            "wait_seconds": round(sum(job.waits.values()), 3),
            "seconds": job.seconds,
            "peak_memory_mb": job.peak_mib and megabytes(job.peak_mib),
            "utilisation": job.utilisation,
            "log": job.log,
            "command": job.command,
            "peak_ram_mb": job.peak_ram_mib and megabytes(job.peak_ram_mib),
        }
        for job in sorted(run.last_attempts, key=lambda job: job.started)
    ]


def write_csv(run: PastRun, file: IO[str]) -> None:
    rows = job_rows(run)
    csv.writer(file, lineterminator="\n").writerows(
        map(_as_text, row) for row in [rows[0], *map(dict.values, rows)]
    )


def _as_text(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula. One that splits at `;` finds more cells."""
    if not isinstance(value, str) or re.fullmatch(r"-?[0-9.]+(e[-+]?[0-9]+)?", value):
        return value
    return re.sub(r"""(^|;)(?=[ "]*[-+=@])""", r"\1'", plain(value))
