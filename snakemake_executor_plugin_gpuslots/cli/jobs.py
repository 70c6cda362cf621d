"""`gpuslots jobs`: the user's submitted jobs."""

import json
import os
import textwrap
import time
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress

from ..model.arguments import among, assignment, harmless
from ..model.state import State
from ..model.text import counted, duration, plain, shortened
from ..plain_jobs.selection import select
from ..plain_jobs.store import Store, run_id
from ..plain_jobs.submission import NO_RUNNER, Submitted
from ..plain_jobs.user_queue import UserQueue
from ..settings.table import Options
from . import terminal_width
from .failures import by_error

_SHOWN = 15  # Without --all, we show this many of the jobs that have ended, and of those that wait.
_MOST_COMPARED = 50  # We compare the variables of at most this many jobs.
_MOST_VARIABLES = 3  # Two terminals differ in many variables that say nothing of a job.
_CHANGE_BY_THEMSELVES = {"_", "OLDPWD", "PWD", "SHLVL"}


def main(arguments: Namespace, options: Options) -> int:
    queue = UserQueue(options)
    queue.fold_in_ends()
    is_narrowed = arguments.job or arguments.failed
    directory = os.getcwd() if is_narrowed else None
    jobs, elsewhere = (
        select(queue.store, arguments.job, directory, arguments.failed) if queue.exists else ([], [])
    )
    shown = jobs if arguments.all or arguments.json else _most_recent(jobs)
    reasons = reasons_of(shown, queue)
    if arguments.json:
        print(json.dumps({"version": 1, "jobs": [_as_json(job, queue.store, reasons) for job in jobs]}))
        return 0
    width = terminal_width()
    lines = _table(shown, queue.store, reasons, width) if shown else []
    notes = [*by_error(jobs), *_summary(jobs, len(shown), queue, is_narrowed)]
    if elsewhere:
        notes.append(f"{counted(len(elsewhere), 'more job')} in other directories would match.")
    for note in notes:
        lines += textwrap.wrap(note, width, subsequent_indent="  ")
    print("\n".join([*lines, *(shortened(line, width) for line in _other_runs(queue, options))]))
    return 0


def reasons_of(jobs: list[Submitted], queue: UserQueue) -> dict[int, str]:
    """Say why each of those that wait does, by id."""
    waiting = [job for job in jobs if job.state is State.WAITING]
    has_followers = any(job.submission.after for job in waiting)
    unfinished = {job.id for job in queue.store.unfinished()} if has_followers else set()
    runner = queue.runners_notes()
    reasons = {}
    for job in waiting:
        if awaited := unfinished.intersection(job.submission.after):
            why = f"it runs after job {min(awaited)}"
        elif runner:
            why = runner.trouble or runner.reasons.get(
                job.submission.kind, "the runner has yet to look at it"
            )
        else:
            why = NO_RUNNER
        reasons[job.id] = f"{why}; {job.reason}" if job.reason else why
    return reasons


def _as_json(job: Submitted, store: Store, reasons: Mapping[int, str]) -> dict[str, object]:
    return {
        "id": job.id,
        "label": job.submission.name,
        "state": job.state,
        "command": job.submission.command,
        "directory": job.submission.directory,
        "gpus": job.gpus.split(",") if job.gpus and job.state is not State.WAITING else [],
        "exit_code": job.exit_code,
        "seconds": _seconds(job),
        "submitted": job.submitted,
        "started": job.started,
        "ended": job.ended,
        "after": job.submission.after,
        "attempts": job.attempts,
        "log": store.log(job.id, job.submission),
        "reason": reasons.get(job.id, job.reason),
    }


def _seconds(job: Submitted) -> float | None:
    if job.state is State.RUNNING and job.started:
        return round(max(0, time.time() - job.started), 1)
    return job.seconds


def _most_recent(jobs: list[Submitted]) -> list[Submitted]:
    """Return the last that ended, the last that failed, those that run and those that go next."""
    ended = [job for job in jobs if job.state.is_final]
    failed = [job for job in ended if job.has_failed]
    running = [job for job in jobs if job.state is State.RUNNING]
    waiting = sorted((job for job in jobs if job.state is State.WAITING), key=lambda job: -job.priority)
    shown = [*ended[-_SHOWN:], *failed[-_SHOWN:], *running, *waiting[:_SHOWN]]
    return sorted({job.id: job for job in shown}.values(), key=lambda job: job.id)


def _table(jobs: list[Submitted], store: Store, reasons: Mapping[int, str], width: int) -> list[str]:
    # rich would take longer to import than all the rest of this command takes to run.
    rows = [("ID", "State", "GPUs", "Time"), *map(_figures, jobs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "{{:>{}}}  {{:{}}}  {{:{}}}  {{:>{}}}".format(*widths)
    fronts = [layout.format(*row) for row in rows]
    room = max(20, width - len(fronts[0]) - 2)
    descriptions = _descriptions(jobs, store, room)
    indent = " " * (widths[0] + 2)
    lines = [f"{fronts[0]}  Job"]
    last_reason = None
    for job, front in zip(jobs, fronts[1:], strict=True):
        lines.append(f"{front}  {shortened(descriptions[job.id], room)}")
        reason = reasons.get(job.id, job.reason)
        if reason and reason != last_reason:
            lines += textwrap.wrap(plain(reason), width, initial_indent=indent, subsequent_indent=indent)
        last_reason = reason
    return [*lines, ""]


def _figures(job: Submitted) -> tuple[str, str, str, str]:
    seconds = _seconds(job)
    gpus = "" if job.state is State.WAITING else job.gpus
    return str(job.id), job.state, shortened(gpus or "-", 15), "-" if seconds is None else duration(seconds)


def _descriptions(jobs: list[Submitted], store: Store, room: int) -> dict[int, str]:
    """Describe each job by its command if that fits, and by whatever else tells it from the others."""
    by_name = defaultdict(list)
    for job in jobs:
        by_name[job.submission.name].append(job)
    by_text = defaultdict(list)
    for name, group in by_name.items():
        fits = all(len(job.submission.shown) <= room and not job.submission.label for job in group)
        differing = {} if fits else _differing([job.submission.shown_options for job in group])
        for job in group:
            asked = job.submission
            words = [f"{key}={value}" for key, value in among(asked.shown_options, differing).items()]
            by_text[" ".join([name, *words]) if words or asked.label else asked.shown].append(job)
    return {
        job.id: " ".join([text, *words])
        for text, twins in by_text.items()
        for job, words in zip(twins, _what_tells_apart(twins, store), strict=True)
    }


def _what_tells_apart(twins: list[Submitted], store: Store) -> list[list[str]]:
    """Return words for each of some jobs that read alike, as after `SEED=1 gpuslots submit ...`."""
    is_compared = 1 < len(twins) <= _MOST_COMPARED
    variables = [
        {**(store.variables(job) if is_compared else {}), **job.submission.assignments} for job in twins
    ]
    differing = _differing(variables).keys() - _CHANGE_BY_THEMSELVES
    folders = {job.submission.directory for job in twins}
    described = []
    for job, own in zip(twins, variables, strict=True):
        first = {**job.submission.assignments, **harmless(own)}
        names = sorted(differing.intersection(own), key=lambda name: (name not in first, name))
        where = [f"in={os.path.basename(job.submission.directory)}"] if len(folders) > 1 else []
        described.append([*(assignment(name, own[name]) for name in names[:_MOST_VARIABLES]), *where])
    return described


def _differing(traits: list[dict[str, str]]) -> dict[str, None]:
    counts = Counter(pair for own in traits for pair in own.items())
    return {name: None for (name, _), count in counts.items() if count < len(traits)}


def _summary(jobs: list[Submitted], shown: int, queue: UserQueue, is_narrowed: bool) -> list[str]:
    counts = Counter(job.state for job in jobs)
    notes = [", ".join(f"{counts[state]} {state}" for state in State if counts[state]) + "."]
    if not jobs:
        notes = [
            "No job matches."
            if is_narrowed
            else "You have no submitted jobs. `gpuslots submit COMMAND` queues one."
        ]
    elif shown < len(jobs):
        notes[0] += " `gpuslots jobs --all` lists them all."
    if not queue.exists:
        return notes
    if queue.store.why_read_only:
        notes.append(queue.store.why_read_only)
    elif any(not job.state.is_final for job in jobs) and not queue.runners_notes():
        notes.append("No runner is serving the queue. `gpuslots wait` or `gpuslots submit` starts one.")
    if (limit := queue.store.limit) is not None:
        notes.append(f"The queue's limit on GPUs is {limit}, until `gpuslots limit all --run queue`.")
    return notes


def _has_other_runs(queue: UserQueue, lock_dir: str) -> bool:
    """Look at the ledger's names alone, since the code that reads its files is slow to import."""
    with suppress(OSError), os.scandir(lock_dir) as entries:
        ours = run_id(queue.folder)
        others = (own for own in entries if own.name.endswith(".run") and not own.name.startswith(ours))
        return any(own.stat(follow_symlinks=False).st_uid == os.geteuid() for own in others)
    return False


def _other_runs(queue: UserQueue, options: Options) -> list[str]:
    if not _has_other_runs(queue, options.lock_dir):
        return []
    from ..model.run import Kind
    from ..report.words import progress
    from .runs import Runs, described

    runs = Runs(options)
    lines = [f"Also {described(run)}: {progress(run)}" for run in runs.own(Kind.WORKFLOW)]
    return lines + [
        f"Also `gpuslots run` with PID {run.pid}: {plain(run.name)}" for run in runs.own(Kind.COMMAND)
    ]
