"""`gpuslots jobs`: the user's submitted jobs."""

import json
import os
import shutil
import textwrap
import time
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Mapping

from ..model.arguments import among, harmless
from ..model.job import State
from ..model.run import Kind
from ..model.steering import Order
from ..model.text import counted, duration, plain, shortened
from ..plain_jobs.selection import select
from ..plain_jobs.store import Store
from ..plain_jobs.submission import NO_RUNNER, Submitted
from ..report.words import progress
from ..settings.table import Options
from .failures import by_error
from .runs import Runs, described

_SHOWN = 15  # without --all: of the jobs that have ended, and of those that wait
_MOST_COMPARED = 50  # jobs whose variables we compare
_CHANGE_BY_THEMSELVES = {"_", "OLDPWD", "PWD", "SHLVL"}


def main(arguments: Namespace, options: Options) -> int:
    runs = Runs(options)
    runs.fold_in_ends()
    is_narrowed = arguments.job or arguments.failed
    order = Order("jobs", arguments.job, arguments.failed, os.getcwd() if is_narrowed else None)
    jobs, elsewhere = select(runs.store, order, ended_too=True) if runs.has_queue else ([], [])
    reasons = reasons_of(jobs, runs)
    if arguments.json:
        print(json.dumps({"version": 1, "jobs": [_as_json(job, runs.store, reasons) for job in jobs]}))
        return 0
    width = shutil.get_terminal_size().columns
    shown = jobs if arguments.all else _most_recent(jobs)
    lines = _table(shown, runs.store, reasons, width) if shown else []
    notes = [*by_error(jobs), *_summary(jobs, len(shown), runs, is_narrowed)]
    if elsewhere:
        notes.append(f"{counted(len(elsewhere), 'more job')} in other directories would match.")
    for note in notes:
        lines += textwrap.wrap(note, width, subsequent_indent="  ")
    print("\n".join([*lines, *(shortened(line, width) for line in _other_runs(runs))]))
    return 0


def reasons_of(jobs: list[Submitted], runs: Runs) -> dict[int, str]:
    """Say why each of those that wait does, by id."""
    waiting = {job.id: job for job in jobs if job.state is State.WAITING}
    unfinished = {job.id for job in jobs if not job.state.is_final}
    known = runs.runner.reasons if runs.runner else {}
    otherwise = known.get("", "the runner has yet to look at it" if runs.is_served else NO_RUNNER)
    reasons = {}
    for job in waiting.values():
        awaited = min(unfinished.intersection(job.submission.after), default=None)
        why = f"it runs after job {awaited}" if awaited else known.get(job.submission.kind, otherwise)
        reasons[job.id] = f"{why}; {job.reason}" if job.reason else why
    return reasons


def _as_json(job: Submitted, store: Store, reasons: Mapping[int, str]) -> dict[str, object]:
    return {
        "id": job.id,
        "label": job.submission.name,
        "state": job.state,
        "command": job.submission.command,
        "directory": job.submission.directory,
        "gpus": [] if job.state is State.WAITING else job.gpus,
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
    gpus = "" if job.state is State.WAITING else ",".join(job.gpus)
    return str(job.id), job.state, shortened(gpus or "-", 15), "-" if seconds is None else duration(seconds)


def _descriptions(jobs: list[Submitted], store: Store, room: int) -> dict[int, str]:
    """Its command if that fits and tells it apart, or else just what does."""
    alike = defaultdict(list)
    for job in jobs:
        alike[job.submission.name].append(job)
    descriptions: dict[int, str] = {}
    for name, group in alike.items():
        commands = [job.submission.as_typed for job in group]
        are_distinct = len(set(commands)) == len(group)
        if are_distinct and max(map(len, commands)) <= room and not group[0].submission.label:
            descriptions |= {job.id: command for job, command in zip(group, commands, strict=True)}
            continue
        traits = [
            _traits(job, store, with_variables=not are_distinct and len(jobs) <= _MOST_COMPARED)
            for job in group
        ]
        differing = _differing(traits)
        for job, its in zip(group, traits, strict=True):
            words = [_in_words(job, key, value) for key, value in among(its, differing).items()]
            plainly = name if job.submission.label else job.submission.as_typed
            descriptions[job.id] = " ".join([name, *words]) if words else plainly
    return descriptions


def _in_words(job: Submitted, name: str, value: str) -> str:
    """A variable's value may be a secret, unless it is a short number."""
    is_variable = name in job.submission.assignments or name not in {"in", *job.submission.options}
    return name if is_variable and not harmless({name: value}) else f"{name}={value}"


def _traits(job: Submitted, store: Store, with_variables: bool) -> dict[str, str]:
    traits = job.submission.options | {"in": os.path.basename(job.submission.directory)}
    if with_variables:  # as in `SEED=1 gpuslots submit ...`
        variables = (store.environment(job) or {}).items()
        traits |= {name: value for name, value in variables if name not in _CHANGE_BY_THEMSELVES}
    return traits


def _differing(traits: list[dict[str, str]]) -> dict[str, None]:
    counts = Counter(pair for own in traits for pair in own.items())
    return {name: None for (name, _), count in counts.items() if count < len(traits)}


def _summary(jobs: list[Submitted], shown: int, runs: Runs, is_narrowed: bool) -> list[str]:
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
    if not runs.has_queue:
        return notes
    if runs.store.why_read_only:
        notes.append(runs.store.why_read_only)
    elif any(not job.state.is_final for job in jobs) and not runs.is_served:
        notes.append("No runner is serving the queue. `gpuslots wait` or `gpuslots submit` starts one.")
    if (limit := runs.store.limit) is not None:
        notes.append(f"The queue's limit on GPUs is {limit}, until `gpuslots limit all --run queue`.")
    return notes


def _other_runs(runs: Runs) -> list[str]:
    lines = [f"Also {described(run)}: {progress(run)}" for run in runs.own(Kind.WORKFLOW)]
    return lines + [
        f"Also `gpuslots run` with PID {run.pid}: {plain(run.name)}" for run in runs.own(Kind.COMMAND)
    ]
