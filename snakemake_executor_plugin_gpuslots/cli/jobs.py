"""`gpuslots jobs`: the user's submitted jobs."""

import json
import os
import shutil
import textwrap
import time
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress

from ..model.arguments import among
from ..model.errors import Refusal
from ..model.job import State
from ..model.text import duration, plain, shortened
from ..plain_jobs.submission import Submitted
from ..report.words import progress
from ..settings.table import Options
from .steer import Runs, described, own
from .submitted import OwnQueue, in_state

_SHOWN = 15  # without --all: of the jobs that have ended, and of those that wait
_MOST_COMPARED = 50  # jobs whose variables we compare
_CHANGE_BY_THEMSELVES = {"_", "OLDPWD", "PWD", "SHLVL"}


def main(arguments: Namespace, options: Options) -> int:
    queue = OwnQueue(options)
    jobs = queue.jobs()
    reasons = queue.reasons(jobs)
    if arguments.json:
        listed = [_as_json(job, queue, reasons) for job in jobs]
        print(json.dumps({"version": 1, "jobs": listed}))
        return 0
    width = shutil.get_terminal_size().columns
    lines = _table(jobs if arguments.all else _most_recent(jobs), queue, reasons, width)
    for note in [*_summary(jobs, queue, arguments.all), *_other_runs(options)]:
        lines += textwrap.wrap(note, width, subsequent_indent="  ")
    print("\n".join(lines))
    return 0


def _as_json(job: Submitted, queue: OwnQueue, reasons: Mapping[int, str]) -> dict[str, object]:
    return {
        "id": job.id,
        "state": job.state,
        "command": job.submission.command,
        "directory": job.submission.directory,
        "gpus": [] if job.state is State.WAITING else job.gpus,
        "exit_code": job.exit_code,
        "seconds": _seconds(job),
        "attempts": job.attempts,
        "log": queue.store.log(job.id, job.submission),
        "reason": reasons.get(job.id, job.reason),
    }


def _seconds(job: Submitted) -> float | None:
    if job.state is State.RUNNING and job.started:
        return round(max(0, time.time() - job.started), 1)
    return job.seconds


def _most_recent(jobs: list[Submitted]) -> list[Submitted]:
    """And those that go next. Of those that have ended, failures matter most."""
    ended = [job for job in jobs if job.state.is_final]
    waiting = sorted(in_state(jobs, State.WAITING), key=lambda job: -job.priority)
    failed = in_state(ended, State.FAILED)
    shown = [*ended[-_SHOWN:], *failed[-_SHOWN:], *in_state(jobs, State.RUNNING), *waiting[:_SHOWN]]
    return sorted({job.id: job for job in shown}.values(), key=lambda job: job.id)


def _table(jobs: list[Submitted], queue: OwnQueue, reasons: Mapping[int, str], width: int) -> list[str]:
    if not jobs:
        return []
    rows = [("ID", "State", "GPUs", "Time"), *map(_figures, jobs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    fronts = [
        f"{number:>{widths[0]}}  {state:{widths[1]}}  {gpus:{widths[2]}}  {seconds:>{widths[3]}}  "
        for number, state, gpus, seconds in rows
    ]
    room = max(20, width - len(fronts[0]))
    descriptions = _descriptions(jobs, queue, room)
    indent = " " * (widths[0] + 2)
    lines = [f"{fronts[0]}Job"]
    last_reason = None
    for job, front in zip(jobs, fronts[1:], strict=True):
        lines.append(front + shortened(descriptions[job.id], room))
        reason = reasons.get(job.id, job.reason)
        if reason and (job.state.is_final or reason != last_reason):
            lines += textwrap.wrap(plain(reason), width, initial_indent=indent, subsequent_indent=indent)
        last_reason = reason
    return [*lines, ""]


def _figures(job: Submitted) -> tuple[str, str, str, str]:
    seconds = _seconds(job)
    gpus = "" if job.state is State.WAITING else ",".join(job.gpus)
    state = "stopping" if job.wish and job.state is State.RUNNING else job.state.value
    return str(job.id), state, shortened(gpus or "-", 15), "-" if seconds is None else duration(seconds)


def _descriptions(jobs: list[Submitted], queue: OwnQueue, room: int) -> dict[int, str]:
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
            _traits(job, queue, with_variables=not are_distinct and len(jobs) <= _MOST_COMPARED)
            for job in group
        ]
        differing = _differing(traits)
        for job, its in zip(group, traits, strict=True):
            words = [f"{key}={value}" for key, value in among(its, differing).items()]
            plainly = name if job.submission.label else job.submission.as_typed
            descriptions[job.id] = " ".join([name, *words]) if words else plainly
    return descriptions


def _traits(job: Submitted, queue: OwnQueue, with_variables: bool) -> dict[str, str]:
    traits = job.submission.options | {"in": os.path.basename(job.submission.directory)}
    if with_variables:  # as in `SEED=1 gpuslots submit ...`
        variables = queue.store.environment(job).items()
        traits |= {name: value for name, value in variables if name not in _CHANGE_BY_THEMSELVES}
    return traits


def _differing(traits: list[dict[str, str]]) -> dict[str, None]:
    counts = Counter(pair for own in traits for pair in own.items())
    return {name: None for (name, _), count in counts.items() if count < len(traits)}


def _summary(jobs: list[Submitted], queue: OwnQueue, shows_all: bool) -> list[str]:
    if not jobs:
        notes = ["You have no submitted jobs. `gpuslots submit COMMAND` queues one."]
    else:
        counts = Counter(job.state for job in jobs)
        notes = [", ".join(f"{counts[state]} {state}" for state in State if counts[state]) + "."]
        if not shows_all and len(_most_recent(jobs)) < len(jobs):
            notes[0] += " `gpuslots jobs --all` lists them all."
    if any(not job.state.is_final for job in jobs) and not queue.runner:
        notes.append("No runner is serving the queue. `gpuslots wait` or `gpuslots submit` starts one.")
    if queue.exists and (limit := queue.store.limit) is not None:
        notes.append(f"The queue's limit on GPUs is {limit}, until `gpuslots limit all --run queue`.")
    return notes


def _other_runs(options: Options) -> list[str]:
    width = shutil.get_terminal_size().columns
    with suppress(Refusal):  # a broken ledger must not hide the jobs
        runs = Runs(options)
        lines = [f"Also {described(run)}: {progress(run)}" for run in own(runs.workflows)]
        lines += [
            f"Also `gpuslots run` with PID {run.pid}: {plain(run.name)}" for run in own(runs.commands())
        ]
        return [shortened(line, width) for line in lines]
    return []
