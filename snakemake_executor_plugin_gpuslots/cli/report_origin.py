"""`gpuslots report FILE` and `gpuslots report JOB`: tell how a result was made."""

import json
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict, replace

from ..history.file import FOLDER, History, PastRun, histories_in
from ..history.origins import stamp_of, words_in
from ..model.errors import Refusal
from ..model.job import Outcome
from ..model.origin import Origin
from ..model.steering import Selection
from ..model.text import duration, megabytes, plain, size
from ..plain_jobs.queue_history import QueueHistory
from ..plain_jobs.selection import select
from ..plain_jobs.submission import Submitted
from ..plain_jobs.user_queue import UserQueue
from ..processes.orphan import runs_with_their_ends
from ..report import versions, words
from ..report.summary import result
from ..settings.table import Options
from . import messages

_LEEWAY_SECONDS = 2  # A file's time may lie this far outside its job's, as when Snakemake touches it.
_UNKNOWN = Origin("")  # Version 0.3 recorded no origins.


class Made(NamedTuple):
    """A job's last attempt."""

    label: str
    state: str
    job: Outcome
    directory: str  # The paths of its outputs and its log start here.
    host: str | None = None

    @property
    def origin(self) -> Origin:
        return self.job.origin or _UNKNOWN


def report(wanted: list[str], as_json: bool, options: Options) -> int:
    """A word like train.py may be both a file and a label. It means the file only if a job has made that."""
    runs_with_their_ends(Path.cwd(), messages)
    queue = UserQueue(options)
    queue.fold_in_ends()
    path = " ".join(wanted)
    maker = _maker_of(path, queue)
    found = [maker] if maker else _named(wanted, queue)
    if not found:
        raise _nothing_known(path)
    doubt = _doubt_of(path, maker) if maker else None
    if as_json:
        fields = {"version": 1, "jobs": list(map(_as_json, found)), "changed_since": bool(doubt)}
        print(json.dumps(fields, indent=2))
        if doubt:
            messages.warn(doubt)
    else:
        print("\n\n".join([*filter(None, [doubt]), *("\n".join(_lines(made)) for made in found)]))
    return 0


def _nothing_known(path: str) -> Refusal:
    if os.path.lexists(path):
        return Refusal(
            f"{plain(path)} was not made by a job that we have a record of. We know the outputs of "
            "workflows and batches, and the files that a job's command names."
        )
    return Refusal(
        f"'{plain(path)}' is neither a file nor a job that has run here. Give an output's path, a submitted "
        "job's id, or a label like `train seed=3`."
    )


# Finding the job


def _named(wanted: list[str], queue: UserQueue) -> list[Made]:
    selection = Selection.of(wanted)
    found = _of_directory(Path.cwd(), lambda job: bool(selection.among([job])))
    exact = [made for made in found if made.label == selection.text]
    latest = {made.label: made for made in exact or found}
    rows, _ = select(queue.store, wanted, os.getcwd()) if queue.exists else ([], [])
    if rows and all(word.strip("0123456789,-") == "" for word in wanted):
        return _of_queue(queue, rows)
    return [*latest.values(), *_of_queue(queue, rows)]


def _maker_of(path: str, queue: UserQueue) -> Made | None:
    """Look in this directory's histories, in those above the file, and in the queue's."""
    real = Path(os.path.realpath(path))
    names = {own.name for form in (Path(path).absolute(), real) for own in (form, *form.parents)}

    def may_have_made(job: Outcome) -> bool:
        return any(os.path.basename(own) in names for own in _files_of(job)) or real.name in (
            job.command or ""
        )

    directories = {Path.cwd(), *(own for own in real.parents if (own / FOLDER).is_dir())}
    candidates = [made for directory in directories for made in _of_directory(directory, may_have_made)]
    if queue.exists:
        candidates += _of_queue(queue, queue.store.all(), may_have_made)
    makers = [made for made in candidates if _output_with(real, made) or _has_written(real, made)]
    return max(makers, key=lambda made: made.job.started, default=None)


def _of_directory(directory: Path, is_wanted: Callable[[Outcome], bool]) -> list[Made]:
    found = [
        Made(job.label, _state(job, run), job, str(directory), run.begin.host)
        for history in histories_in(directory, messages)
        for run in _runs(history, is_wanted)
        for job in run.jobs
    ]
    return sorted(found, key=lambda made: made.job.started)


def _of_queue(
    queue: UserQueue, rows: Iterable[Submitted], is_wanted: Callable[[Outcome], bool] | None = None
) -> list[Made]:
    """Without `is_wanted`, a job that has no attempt in the history is told of by its row."""
    by_id: dict[int | None, Submitted] = {row.id: row for row in rows}
    history = QueueHistory(queue.folder, messages)
    runs = (
        _runs(history, lambda job: job.job_id in by_id and (not is_wanted or is_wanted(job))) if by_id else []
    )
    attempts = sorted(
        (job for run in runs for job in run.jobs), key=lambda job: (job.started, job.seconds or 0)
    )
    latest = {} if is_wanted else {row.id: _outcome_of(row, queue) for row in by_id.values()}
    latest |= {job.job_id: job for job in attempts if job.job_id}
    pairs = ((by_id[number], job) for number, job in latest.items())
    return [Made(row.submission.name, row.state, job, row.submission.directory) for row, job in pairs]


def _runs(history: History, is_wanted: Callable[[Outcome], bool]) -> list[PastRun]:
    return history.runs(time.time(), of_all_time=is_wanted)


def _outcome_of(row: Submitted, queue: UserQueue) -> Outcome:
    outcome = Outcome("", {}, row.started or 0, list(filter(None, row.gpus.split(","))), job_id=row.id)
    log = row.submission.log or queue.store.own_log(row.id)
    return replace(outcome, seconds=row.seconds, command=row.submission.shown, log=log)


def _state(job: Outcome, run: PastRun) -> str:
    if job.seconds is not None:
        return result(job)
    return "running" if run.state == "running" else "unfinished"


# Telling whether the file is still its result


def _files_of(job: Outcome) -> list[str]:
    return [*(job.origin or _UNKNOWN).outputs, *filter(None, [job.log])]


def _output_with(real: Path, made: Made) -> str | None:
    """Return the job's output that is this file, or a directory above it."""
    for output in _files_of(made.job):
        if real.is_relative_to(os.path.realpath(os.path.join(made.directory, output))):
            return output
    return None


def _has_written(real: Path, made: Made) -> bool:
    """A plain command declares no outputs. It has made a file that it names, and that dates from its time."""
    named = (word for word in words_in(made.job.command or "") if word not in made.origin.scripts)
    if not any(os.path.realpath(os.path.join(made.directory, word)) == str(real) for word in named):
        return False
    return real.exists() and made.job.started <= real.stat().st_mtime <= _latest_time(made)


def _latest_time(made: Made) -> float:
    seconds = made.job.seconds
    return (time.time() if seconds is None else made.job.started + seconds) + _LEEWAY_SECONDS


def _doubt_of(path: str, made: Made) -> str | None:
    if not os.path.exists(path):
        return f"{plain(path)} no longer exists. This job had made it."
    output = _output_with(Path(os.path.realpath(path)), made) or ""
    stamp = made.origin.outputs.get(output)
    is_the_output = stamp and os.path.samefile(path, os.path.join(made.directory, output))
    has_changed = stamp_of(path) != stamp if is_the_output else os.path.getmtime(path) > _latest_time(made)
    if not has_changed:
        return None
    when = words.moment(os.path.getmtime(path))
    return f"{plain(path)} has changed since this job made it, and is now dated {when}."


# The answer


def _as_json(made: Made) -> dict[str, object]:
    job = made.job
    origin = made.origin
    return {
        "label": made.label,
        "id": job.job_id,
        "command": job.command or origin.command,
        "state": made.state,
        "host": origin.host or made.host,
        "started": job.started or None,
        "seconds": job.seconds,
        "gpus": list(map(asdict, origin.gpus)) or list(map(_gpu_by_label, job.gpus)),
        "driver": origin.driver,
        **versions.checkout_as_json(origin.checkout),
        "scripts": origin.scripts,
        "peak_memory_mb": job.peak_mib and megabytes(job.peak_mib),
        "peak_ram_mb": job.peak_ram_mib and megabytes(job.peak_ram_mib),
        "log": job.log,
    }


def _gpu_by_label(label: str) -> dict[str, object]:
    index = label.partition(":")[0]
    return {"index": int(index) if index.isdecimal() else None, "uuid": None, "name": None}


def _lines(made: Made) -> list[str]:
    job = made.job
    origin = made.origin
    took = "" if job.seconds is None else f", and ran for {duration(job.seconds)}"
    checkout = origin.checkout
    facts = [
        ("Command", job.command or origin.command),
        ("Started", job.started and f"{words.moment(job.started)}{took}"),
        ("Host", origin.host or made.host),
        *(("GPU", f"{gpu.index}, {gpu.name}, {gpu.uuid}") for gpu in origin.gpus),
        ("GPU", not origin.gpus and ", ".join(job.gpus)),
        ("Driver", origin.driver),
        ("Commit", job.started and (checkout.commit if checkout else "unknown")),
        (
            "Changes",
            checkout and (f"uncommitted, digest {checkout.uncommitted}" if checkout.uncommitted else "none"),
        ),
        *(("Script", f"{name}, digest {digest}") for name, digest in origin.scripts.items()),
        ("Memory", job.peak_mib and f"{size(job.peak_mib)} of a GPU at most"),
        ("RAM", job.peak_ram_mib and f"{size(job.peak_ram_mib)} at most"),
        ("Log", job.log),
    ]
    title = f"job {job.job_id} ({made.label})" if job.job_id else made.label
    return [
        f"{plain(title)}: {made.state}",
        *(f"  {name:8} {plain(str(text))}" for name, text in facts if text),
    ]
