"""What the steering commands share: finding the run that is meant, and getting its answer."""

import os
import re
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil

from ..history.file import FOLDER
from ..ledger.ledger import Ledger, Snapshot, user_name
from ..ledger.mailbox import PATIENCE_SECONDS, Silence, send
from ..ledger.runs import directory_key, live_runs
from ..model.errors import Refusal
from ..model.lease import MAX_LABEL
from ..model.run import Run
from ..model.steering import Answer, Listed, Order
from ..model.text import plain
from ..settings.table import Options
from .parser import command_of_run
from .submitted import OwnQueue, are_numbers

QUEUE = "queue"  # for --run


class Runs:
    """The live runs, as they were when this was made."""

    def __init__(self, options: Options) -> None:
        self.queue = OwnQueue(options)
        self._ledger = Ledger(options, inside=None)
        self._all = live_runs(self._ledger.directory)
        self.runner = next((run for run in own(self._all) if self._is_our_queue(run)), None)
        self.workflows = [run for run in self._all if run is not self.runner]  # and batches
        self.here = [run for run in self.workflows if directory_key(".") in run.directories]

    def by_id(self, run_id: str) -> Run | None:
        return next((run for run in self._all if run.id == run_id), None)

    def mean_the_queue(self, wanted: str | None, words: Sequence[str] = ()) -> bool:
        """Whether --run and the words that name jobs mean the queue of submitted jobs."""
        if wanted is not None:
            return wanted == QUEUE or bool(self.runner and _named(wanted, self._all) == [self.runner])
        if words and are_numbers(words) and (self.queue.exists or not self._usual()):
            return True
        return not (own(self.workflows) or (self.here and not self.queue.exists))

    def choose(self, wanted: str | None, others: Sequence[Run] = ()) -> Run:
        """`wanted` is the start of a run's id, or its PID. It may also name one of `others`."""
        found = self._usual() if wanted is None else _named(wanted, [*self.workflows, *others])
        if len(found) == 1:
            return found[0]
        if found:
            raise Refusal(listing("several runs could be meant", found))
        problem = "you have no live run" if wanted is None else f"there is no live run '{plain(wanted)}'"
        if choices := own(self._all) if os.geteuid() else self._all:
            raise Refusal(listing(problem, choices))
        raise Refusal(f"{problem} that uses GPUs through gpuslots. `gpuslots status` shows what runs here.")

    def choose_to_change(self, wanted: str | None, others: Sequence[Run] = ()) -> Run:
        """In a project's directory, the user means that project's run, though it may just have ended."""
        run = self.choose(wanted, others)
        if wanted is None and not self.here and self.is_in_a_project(other_than=run):
            raise Refusal(listing("no run of this directory is live, but you have one elsewhere", [run]))
        return run

    def is_in_a_project(self, other_than: Run | None = None) -> bool:
        """We may be in a folder below the one where a run has been."""
        here = Path.cwd()
        for folder in [here, *here.parents]:
            if other_than and directory_key(str(folder)) in other_than.directories:
                return False
            if os.path.exists(folder / FOLDER):
                return True
        return False

    def ask(self, run: Run, order: Order) -> Answer:
        if os.geteuid() not in (0, run.uid):
            raise Refusal(
                f"{described(run)} belongs to {user_name(run.uid)}. Only they or root can steer it. "
                "To mean one of your own, add --run ID."
            )
        answer = send(self._ledger.directory, run.id, run.uid, order)
        if answer is Silence.TAKEN:
            raise Refusal(
                f"{described(run)} has taken the order, but is slow to say what came of it. "
                "`gpuslots queue` will show that."
            )
        if answer is Silence.NOT_TAKEN:
            raise Refusal(
                f"{described(run)} did not answer in {PATIENCE_SECONDS} s, so nothing was done. It may be "
                f"stopped (as by Ctrl-Z), killed, or of an older gpuslots. Its PID is {run.pid}."
            )
        return answer

    # Single commands

    def commands(self) -> list[Run]:
        """Each `gpuslots run`, with its label for a name."""
        leases = (lease for lease in self._snapshot.everything if lease.pid and not lease.output_key)
        found = [Run(lease.pid, lease.label, id=lease.run, uid=lease.uid) for lease in leases]
        tickets = (ticket for ticket in self._snapshot.tickets if ticket.waiting)
        found += [
            Run(ticket.pid, ticket.waiting[0].label, id=ticket.run, uid=ticket.uid) for ticket in tickets
        ]
        others = {(run.id, run.uid) for run in self._all}
        distinct = {(run.id, run.uid): run for run in found if re.fullmatch("[0-9A-Za-z]{1,49}", run.id)}
        return [run for key, run in distinct.items() if key not in others and not self._is_our_queue(run)]

    def commands_named(self, words: Sequence[str]) -> list[Run]:
        """By label, by program, or by the PID of the command or of its job."""
        text = plain(" ".join(words))[:MAX_LABEL]
        job_pids = {lease.run: lease.job_pid for lease in self._snapshot.everything}

        def names(run: Run) -> list[str]:
            program = [os.path.basename(word) for word in _words_of(run)[:1]]
            return [*program, str(run.pid), str(job_pids.get(run.id) or run.pid)]

        commands = self.commands()
        return [run for run in commands if run.name == text] or [
            run for run in commands if text in names(run)
        ]

    def listing_of_commands(self) -> Answer:
        answer = Answer()
        now = time.monotonic()
        leases = {lease.run: lease for lease in self._snapshot.everything}
        waits = {ticket.run: ticket.waiting[0] for ticket in self._snapshot.tickets if ticket.waiting}
        for run in sorted(own(self.commands()), key=lambda run: run.pid):
            job = Listed(f"{run.name} (PID {run.pid})", run.name, {}, [], None, None, None)
            job.command = shlex.join(_words_of(run)) or None
            if lease := leases.get(run.id):
                job.gpus = [part.uuid if part.index is None else str(part.index) for part in lease.parts]
                job.seconds = round(max(0, now - lease.since), 1)
                job.seconds_left = round(lease.ends - now, 1) if lease.ends and lease.ends > now else None
                answer.running.append(job)
            else:
                job.seconds = round(max(0, now - waits[run.id].since), 1)
                job.reason = waits[run.id].reason
                answer.waiting.append(job)
        return answer

    @cached_property
    def _snapshot(self) -> Snapshot:
        return self._ledger.read((), whole_lines=True)

    def _is_our_queue(self, run: Run) -> bool:
        with suppress(Refusal):  # a damaged store must not keep anyone from steering a workflow
            return self.queue.exists and run.id == self.queue.store.run
        return False

    def _usual(self) -> list[Run]:
        return own(self.here) or self.here or own(self.workflows)


def _words_of(command: Run) -> list[str]:
    """From its command line, since the ledger has no arguments."""
    with suppress(psutil.Error, OverflowError):
        return command_of_run(psutil.Process(command.pid).cmdline())
    return []


def _named(wanted: str, runs: Sequence[Run]) -> list[Run]:
    found = [run for run in runs if str(run.pid) == wanted]
    found = found or [run for run in runs if wanted and run.id.startswith(wanted.lower())]
    return own(found) or found


def own(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if run.uid == os.geteuid()]


def described(run: Run) -> str:
    return f"run {run.short_id} ({plain(run.name[:MAX_LABEL])})"


def listing(problem: str, runs: Sequence[Run]) -> str:
    lines = (
        f"  --run {run.short_id}  {plain(run.name[:MAX_LABEL])} (PID {run.pid}, user {user_name(run.uid)})"
        for run in runs[:50]
    )
    return "\n".join([f"{problem}. Choose one with --run ID:", *lines])


def show(run: Run, answer: Answer) -> int:
    if answer.done:
        print(f"In {described(run)}:", *map(plain, answer.done), sep="\n")
    if answer.error:
        raise Refusal(f"{described(run)}: {plain(answer.error)}")
    return 0
