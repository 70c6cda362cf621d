"""`gpuslots cancel`, `requeue`, `prioritize` and `clean`: one order, for all of the user's runs."""

import os
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from ..ledger.directory import LedgerError
from ..ledger.mailbox import Silence
from ..ledger.records import file_name
from ..model.errors import Refusal
from ..model.failure import Failure
from ..model.lease import Lease
from ..model.run import Kind, Run
from ..model.steering import Answer, Order, Selection
from ..model.text import counted, plain, some_of
from ..plain_jobs import waits
from ..plain_jobs.selection import ids_in, no_such_job
from ..processes import procfs
from ..processes.orphan import stop_orphan
from ..settings.parsing import parse_flag, parse_limit
from ..settings.table import Options
from .runs import Runs, choice, described, why_silent

Answers = list[tuple[Run, Answer | Silence]]


def main(arguments: Namespace, options: Options) -> int:
    runs = Runs(options)
    order = Order(arguments.subcommand, arguments.job, failed=vars(arguments).get("failed", False))
    if order.command == "clean":
        return _clean(runs, order, arguments)
    if not (order.words or order.failed or vars(arguments).get("all")):
        raise Refusal("no job is named. Give an id from `gpuslots jobs`, or words such as `train seed=3`.")
    if arguments.run is not None:
        targets = [runs.named(arguments.run)]
    elif ids := ids_in(order.words):
        targets = _by_numbers(runs, order, ids)
    else:
        targets = _by_words(runs, order)
    answers, unreachable = _ask(runs, targets, order)
    has_ended_orphans = order.command == "cancel" and _end_orphans(runs, order, unreachable, arguments.run)
    if not has_ended_orphans and not any(map(_has_matched, answers)) and order.directory:
        answers += runs.ask([run for run in runs.here() if run.uid != os.geteuid()], order)
    for run, answer in answers:
        if isinstance(answer, Answer) and answer.requeued and runs.is_our_queue(run):
            runs.submitted.ensure_runner()
            waits.note_as_ours(runs.submitted.store, answer.requeued)
    return _report(answers, order, has_ended_orphans)


def _clean(runs: Runs, order: Order, arguments: Namespace) -> int:
    order.is_dry_run = arguments.dry_run
    if arguments.older_than is not None:
        order.older_than = parse_flag("--older-than", arguments.older_than, parse_limit) or 0
    order.directory = os.getcwd() if arguments.run is None else None
    run = runs.queue if arguments.run is None else runs.named(arguments.run)
    if run.kind is not Kind.QUEUE:
        raise Refusal("only submitted jobs can be cleaned. For those of all directories, write --run queue.")
    if runs.is_our_queue(run) and not runs.submitted.exists:
        print("You have no submitted jobs.")
        return 0
    answers = list(runs.ask([run], order))
    if runs.is_our_queue(run) and not order.is_dry_run:
        waits.forget_cleaned(runs.submitted.store)
    return _report(answers, order, has_ended_orphans=False)


def _by_numbers(runs: Runs, order: Order, ids: list[range]) -> list[Run]:
    """A number is a submitted job's id, or else a PID of a `gpuslots run` or of an orphan."""
    text = " ".join(order.words)
    leases = [lease for lease in runs.leases if text in _pids_of(lease)]
    started_it = {(lease.run, lease.uid) for lease in leases}
    commands = [run for run in runs.live if run.kind is Kind.COMMAND]
    commands = [run for run in commands if str(run.pid) == text or (run.id, run.uid) in started_it]
    is_id = runs.submitted.exists and any(runs.submitted.store.find(own.start) for own in ids[:1])
    if commands and is_id:
        raise Refusal(
            f"{text} is both a submitted job's id and the PID of a `gpuslots run`. "
            f"Add --run queue for the first, or --run {commands[0].short_id} for the second."
        )
    if commands:
        order.words = []
        return commands
    if not is_id and any(_is_orphan(runs, lease, ()) for lease in leases):
        return []
    if not runs.submitted.exists:
        raise no_such_job(ids[0])
    return [runs.queue]


def _by_words(runs: Runs, order: Order) -> list[Run]:
    """Runs in other directories are asked too, to name what matches there. A paused one would hold us up."""
    order.directory = os.getcwd()
    live = [*runs.own(Kind.WORKFLOW), *runs.own(Kind.COMMAND)]
    meant = [run for run in live if _is_below(run.pid, order.directory) or procfs.state_of(run.pid) != "T"]
    text = " ".join(order.words)
    alike = [
        run for run in meant if run.name != text == run.program != "" and _is_below(run.pid, order.directory)
    ]
    if alike[1:]:  # A word such as `python` says too little.
        raise choice(f"{len(alike)} commands run '{plain(text)}'", alike)
    return [*meant, runs.queue] if runs.submitted.exists else meant


def _ask(runs: Runs, targets: list[Run], order: Order) -> tuple[Answers, list[str]]:
    """Return the answers, and the ids of the runs that a cancel could not reach, as on a full disk."""
    answers: Answers = []
    try:
        answers.extend(runs.ask(targets, order))
    except LedgerError:
        if order.command != "cancel":
            raise
    return answers, list({run.id for run in targets} - {run.id for run, _ in answers})


def _end_orphans(runs: Runs, order: Order, unreachable: list[str], wanted: str | None) -> bool:
    """End the jobs that no run will answer for, through their supervisors."""
    orphans = [lease for lease in runs.leases if _is_orphan(runs, lease, unreachable)]
    if wanted is not None:
        orphans = [lease for lease in orphans if lease.run == runs.named(wanted).id]
    meant = [lease for lease in orphans if _matches(lease, order, lease.run in unreachable)]
    for lease in meant:
        supervisor = lease.supervisor_pid if procfs.is_supervisor(lease.supervisor_pid or 0) else None
        stop_orphan(supervisor, os.path.join(runs.ledger.real_path, file_name(lease)), Failure.CANCELLED)
    if meant:
        names = [f"what {lease.label} left running" if lease.left_pid else lease.label for lease in meant]
        print(f"Ending {counted(len(meant), 'running job')}: {some_of(names)}.")
    return bool(meant)


def _is_orphan(runs: Runs, lease: Lease, unreachable: Iterable[str]) -> bool:
    answering = {runs.queue.id, *(run.id for run in runs.live)}.difference(unreachable)
    return os.geteuid() in (0, lease.uid) and bool(lease.left_pid or lease.run not in answering)


def _matches(lease: Lease, order: Order, is_target: bool) -> bool:
    if ids := ids_in(order.words):
        has_id = is_target and any(lease.job_id in own for own in ids if lease.job_id)
        return has_id or " ".join(order.words) in _pids_of(lease)
    if order.directory is None and not order.words:
        return is_target  # A number has named a `gpuslots run`, or --run a whole run.
    selection = Selection.of(order.words)
    own = Selection.of([lease.label])
    is_named = selection.text == lease.label or selection.matches(
        min(own.rules, default=""), dict(own.values), False
    )
    is_here = not order.directory or _is_below(lease.left_pid or lease.job_pid or 0, order.directory)
    return is_named and is_here and lease.uid == os.geteuid()


def _pids_of(lease: Lease) -> list[str]:
    return [str(pid) for pid in (lease.pid, lease.job_pid, lease.left_pid) if pid]


def _is_below(pid: int, directory: str) -> bool:
    return Path(procfs.link(f"{pid}/cwd") or directory).is_relative_to(directory)


def _has_matched(pair: tuple[Run, Answer | Silence]) -> bool:
    _, answer = pair
    return answer is not Silence.GONE and (isinstance(answer, Silence) or bool(answer.done or answer.error))


def _report(answers: Answers, order: Order, has_ended_orphans: bool) -> int:
    errors = []
    notes = []
    for run, answer in answers:
        if isinstance(answer, Silence):
            errors += [why_silent(run, answer)] if answer is not Silence.GONE else []
            continue
        heading = [f"In {described(run)}:"] if run.kind is Kind.WORKFLOW else []
        if answer.done:
            print(*heading, *map(plain, answer.done), sep="\n")
        if answer.error:
            errors.append(plain(f"{described(run)}: {answer.error}" if heading else answer.error))
        if answer.elsewhere:
            how = (
                "their ids or --run queue"
                if run.kind is Kind.QUEUE
                else f"--run {run.short_id} (PID {run.pid})"
            )
            notes.append(
                f"Left alone, in another directory: {plain(answer.elsewhere)}. To mean those, give {how}."
            )
    if not has_ended_orphans and not any(map(_has_matched, answers)):
        hints = [plain(answer.hint) for _, answer in answers if isinstance(answer, Answer) and answer.hint]
        raise Refusal(" ".join([_no_match(order), *hints[:1], *notes]))
    for note in notes:
        print(note)
    if errors:
        raise Refusal("\n".join(errors))
    return 0


def _no_match(order: Order) -> str:
    which = "failed job" if order.failed else "job that runs or waits"
    where = " in this directory or below" if order.directory else ""
    if not order.words:
        return f"you have no {which}{where}."
    return (
        f"no {which}{where} matches '{plain(' '.join(order.words))}'. "
        "Write RULE NAME=VALUE or a submitted job's id, or see `gpuslots queue`."
    )
