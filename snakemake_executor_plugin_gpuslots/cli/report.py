"""`gpuslots report`: show a run of this directory."""

import json
import os
import re
import sys
import time
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, replace
from operator import itemgetter
from pathlib import Path

from ..history.file import FOLDER, PastRun
from ..ledger.directory import Directory
from ..ledger.runs import live_runs
from ..model.errors import Refusal
from ..model.job import Outcome
from ..model.run import SHORT_ID
from ..model.terms import Terms
from ..model.text import duration, plain
from ..plain_jobs.queue_history import QueueHistory
from ..plain_jobs.selection import select
from ..plain_jobs.user_queue import UserQueue
from ..processes.orphan import runs_with_their_ends
from ..report import slurm, versions, words
from ..report.summary import RuleSummary, Summary, by_value, summarise, waited_for, waits_of
from ..report.table import write_csv
from ..settings.parsing import parse_count, parse_flag
from ..settings.table import Options
from . import messages, report_origin
from .terminal import plain_console, table_of

_NAMED_FAILURES = 5  # The report itself names this many.


def main(arguments: Namespace, options: Options) -> int:
    _check_combination(arguments)
    if arguments.job:
        return report_origin.report(arguments.job, arguments.json, options)
    runs = _runs_here(options)
    if not runs:
        raise Refusal(
            f"no run is recorded in {Path.cwd() / FOLDER}. Run `snakemake --executor gpuslots -j 8` first, "
            "or submit a job, and ask for the report in that working directory."
        )
    if arguments.runs:
        _list(runs, arguments.json)
    elif arguments.slurm_profile:
        _print_profile(runs)
    else:
        number = len(runs) if arguments.run is None else _number_of(arguments.run, runs)
        run = _with_progress(runs[number - 1])
        _show(run, summarise(run, runs[: number - 1]), arguments)
        is_for_people = not (arguments.json or arguments.csv or arguments.html)
        if len(runs) > 1 and is_for_people and not arguments.run:
            print(f"\nThis is the last of {len(runs)} runs here. `gpuslots report --runs` lists them.")
    return 0


def _runs_here(options: Options) -> list[PastRun]:
    """Submitted jobs count from their last start, so a workflow that one of them runs comes after them."""
    runs = [(run.begin.started, run) for run in runs_with_their_ends(Path.cwd(), messages)]
    runs += [(max(job.started for job in run.last_attempts), run) for run in _of_submitted_jobs(options)]
    return [run for _, run in sorted(runs, key=itemgetter(0))]


def _of_submitted_jobs(options: Options) -> list[PastRun]:
    queue = UserQueue(options)
    try:
        queue.fold_in_ends()
        jobs, _ = select(queue.store, [], os.getcwd()) if queue.exists else ([], [])
    except Refusal as refusal:  # A broken queue must not hide a workflow's report.
        messages.warn(str(refusal))
        return []
    return QueueHistory(queue.folder, messages).runs_of(jobs) if jobs else []


def _check_combination(arguments: Namespace) -> None:
    given = {name for name, value in vars(arguments).items() if value not in (None, False, [])}
    if "job" in given and given & {"csv", "html", "slurm_profile", "failed", "by", "runs", "run"}:
        raise Refusal("a file or a job goes only with --json. Leave the other options out.")
    if "runs" in given and given & {"csv", "html", "run", "by"}:
        raise Refusal("--runs only lists the runs. Leave it out, and choose one with --run N.")
    if "by" in given and given & {"csv", "html", "failed"}:
        raise Refusal(
            "--by is for the table and for --json. --csv and --html have every job with its wildcards."
        )
    if "slurm_profile" in given and given & {"runs", "run", "by", "failed"}:
        raise Refusal("--slurm-profile goes by all the runs of this directory. Leave the other options out.")


def _number_of(wanted: str, runs: list[PastRun]) -> int:
    for number, run in enumerate(runs, 1):
        if len(wanted) >= SHORT_ID and run.id.startswith(wanted):
            return number
    return parse_flag("--run", wanted, lambda text: parse_count(text, len(runs)))


def _show(run: PastRun, summary: Summary, arguments: Namespace) -> None:
    by = None if arguments.by is None else _by(run, arguments.by)
    if arguments.json:
        fields = _as_json(run, summary)
        if by:
            fields["by"] = [{"wildcard": arguments.by, "value": value, **asdict(own)} for value, own in by]
        print(json.dumps(fields, indent=2))
    elif by:
        _print_by(run, summary, arguments.by, by)
    elif arguments.csv:
        write_csv(run, sys.stdout)
    elif arguments.html is not None:
        _write_page(run, summary, arguments.html)
    elif arguments.failed:
        _print_failures(run)
    else:
        _print(run, summary)


def _print_profile(runs: list[PastRun]) -> None:
    of_workflow = [run for run in runs if run.begin.terms is Terms.RULE]
    if not of_workflow:
        raise Refusal(
            "no workflow has run here, and a profile needs a Snakefile. Save one with `gpuslots recipe "
            "commands > Snakefile`, run a job of it with `snakemake --executor gpuslots`, and ask again."
        )
    print(slurm.profile(of_workflow))


def _with_progress(run: PastRun) -> PastRun:
    if run.state == "running" and run.begin.lock_dir and not run.other_host:
        with suppress(Refusal, ValueError):
            live = live_runs(Directory(run.begin.lock_dir, "--lock-dir"))
            return replace(run, live=next((own for own in live if own.id == run.id), None))
    return run


def _by(run: PastRun, wildcard: str) -> list[tuple[str, RuleSummary]]:
    groups = by_value(run, wildcard).items()
    if found := [(value, figures) for (_, value), (figures, _) in groups if value is not None]:
        return sorted(found, key=lambda pair: (pair[1].name, _in_natural_order(pair[0])))
    names = plain(", ".join(sorted({name for job in run.jobs for name in job.wildcards})))
    fix = f"Choose among {names}." if names else "Its jobs have no wildcards."
    raise Refusal(f"no job of this run has the wildcard '{plain(wildcard)}'. {fix}")


def _in_natural_order(text: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split("([0-9]+)", text)]


def _print_by(run: PastRun, summary: Summary, wildcard: str, by: list[tuple[str, RuleSummary]]) -> None:
    columns = (
        "Rule",
        plain(wildcard),
        "Done",
        "Failed",
        "Mean time",
        "Peak memory",
        "Utilisation",
        "Peak RAM",
    )
    table = table_of(columns, wrapping=columns[:2], figures=columns[2:])
    for (value, own), (rule, done, failed, _, _, *measured) in zip(
        by, words.rows([own for _, own in by]), strict=True
    ):
        table.add_row(rule, plain(value), done, failed, duration(own.run_seconds / own.jobs), *measured)
    console = plain_console()
    console.print(*words.overview(run, summary), "", sep="\n")
    console.print(table)
    _print_advice(summary)


def _print_advice(summary: Summary) -> None:
    if advice := words.advice(summary):
        plain_console().print("\nTo declare next time", style="bold")
        plain_console().print(advice, soft_wrap=True)


def _list(runs: list[PastRun], as_json: bool) -> None:
    if as_json:
        listed = [
            {"run": n, "state": r.state, "started": r.begin.started, "jobs": len(r.last_attempts)}
            for n, r in enumerate(runs, 1)
        ]
        print(json.dumps({"version": 1, "runs": listed}, indent=2))
        return
    table = table_of(("Run", "Started", "Took", "State", "Jobs"), wrapping=["Jobs"], figures=["Run", "Took"])
    for number, run in enumerate(runs, 1):
        took = duration(max(0, run.until - run.begin.started))
        state = f"on {plain(run.other_host)}" if run.other_host else run.state
        table.add_row(str(number), words.moment(run.begin.started), took, state, words.tally(run))
    plain_console().print(table, "\n`gpuslots report --run N` shows one.")


def _as_json(run: PastRun, summary: Summary) -> dict[str, object]:
    def failure(job: Outcome) -> dict[str, object]:
        keys = ("rule", "wildcards", "gpus", "started", "seconds", "exit_code", "note", "last_lines", "log")
        return {key: getattr(job, key) for key in keys} | {"cause": job.failure, "command": job.command}

    failed, retried = words.failures(run)
    return {
        "version": 1,
        "state": run.state,
        "host": run.begin.host,
        "started": run.begin.started,
        "seconds": summary.seconds,
        "seconds_left": run.live and run.live.seconds_left(time.monotonic()),
        "cards": [gpu.label for gpu in run.begin.gpus],
        "card_hours_used": summary.gpu_seconds_used / 3600,
        "card_hours_idle": summary.gpu_seconds_idle / 3600,
        "wait_seconds": summary.waits,
        "waited_for": waited_for(run.jobs + run.unstarted),
        "never_started": {"jobs": len(run.unstarted), "wait_seconds": waits_of(run.unstarted)},
        "notices": [{"time": notice.time, "text": notice.text} for notice in run.notices],
        "rules": [asdict(rule) for rule in summary.rules],
        "different_code": versions.as_json(summary.versions),
        "failed_jobs": list(map(failure, failed)),
        "retried_attempts": list(map(failure, retried)),
    }


def _write_page(run: PastRun, summary: Summary, path: str) -> None:
    from ..report.page import page  # Jinja is slow to import.

    try:
        Path(path).write_text(page(run, summary), encoding="utf-8")
    except OSError as error:
        raise Refusal(f"cannot write '{plain(path)}': {error.strerror}. Give --html another file.") from None
    messages.say(f"wrote {plain(path)}")


def _print_failures(run: PastRun) -> None:
    failed, retried = words.failures(run)
    where = f" on host {plain(run.other_host)}" if run.other_host else ""
    print(f"The run of {words.moment(run.begin.started)}{where}: {words.tally(run)}.")
    for job in failed:
        print(f"\n{job.label} {words.what_happened(job)}")
        for line in [*words.facts(job), *(f"| {line}" for line in words.last_lines(job))]:
            print(f"  {line}")
    if retried:
        print("\nAttempts that were followed by another:")
        for job in retried:
            print(f"  {job.label} {words.what_happened(job, words.where(job))}")


def _print(run: PastRun, summary: Summary) -> None:
    console = plain_console()
    table = table_of(words.COLUMNS, wrapping=words.COLUMNS[:1], figures=words.COLUMNS[1:])
    for row in words.rows(summary.rules):
        table.add_row(*row)
    console.print(*words.overview(run, summary), "", sep="\n")
    console.print(table)
    if failed := words.failures(run)[0]:
        console.print("\nJobs that did not succeed (see `gpuslots report --failed`)", style="bold")
        for job in failed[:_NAMED_FAILURES]:
            console.print(f"  {job.label} {words.what_happened(job)}", soft_wrap=True)
        if failed[_NAMED_FAILURES:]:
            console.print(f"  and {len(failed) - _NAMED_FAILURES} more")
    if waits := words.waits(run):
        console.print("\nWhy GPU jobs waited, summed over jobs", style="bold")
        for reason, seconds in waits:
            console.print(f"  {seconds:>8}  {reason}", soft_wrap=True)
    _print_advice(summary)
