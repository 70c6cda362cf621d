"""What `queue`, `cancel`, `prioritize` and `limit` share: finding the run, and getting its answer."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..history.file import FOLDER
from ..ledger.ledger import Ledger, user_name
from ..ledger.mailbox import PATIENCE_SECONDS, Silence, send
from ..ledger.runs import directory_key, live_runs
from ..model.errors import Refusal
from ..model.lease import MAX_LABEL
from ..model.run import Run
from ..model.steering import Answer, Order
from ..model.text import plain
from ..settings.table import Options

_MARKS_OF_A_RUN = (FOLDER,)


class Runs:
    """The live runs, as they were when this was made."""

    def __init__(self, options: Options) -> None:
        self._ledger = Ledger(options, inside=None)
        self.workflows = live_runs(self._ledger.directory)
        self.here = [run for run in self.workflows if directory_key(".") in run.directories]

    def commands(self) -> list[Run]:
        """Each `gpuslots run`, with its label for a name."""
        snapshot = self._ledger.read((), whole_lines=True)
        leases = (lease for lease in snapshot.everything if lease.pid and not lease.output_key)
        found = [Run(lease.pid, lease.label, id=lease.run, uid=lease.uid) for lease in leases]
        tickets = (ticket for ticket in snapshot.tickets if ticket.waiting)
        found += [
            Run(ticket.pid, ticket.waiting[0].label, id=ticket.run, uid=ticket.uid) for ticket in tickets
        ]
        workflows = {(run.id, run.uid) for run in self.workflows}
        distinct = {(run.id, run.uid): run for run in found if re.fullmatch("[0-9A-Za-z]{1,49}", run.id)}
        return [run for key, run in distinct.items() if key not in workflows]

    def choose(self, wanted: str | None, others: Sequence[Run] = ()) -> Run:
        """`wanted` is the start of a run's id, or its PID. It may also name one of `others`."""
        found = self._usual() if wanted is None else _named(wanted, [*self.workflows, *others])
        if len(found) == 1:
            return found[0]
        if found:
            raise Refusal(listing("several runs could be meant", found))
        problem = "you have no live run" if wanted is None else f"there is no live run '{plain(wanted)}'"
        if choices := own(self.workflows) if os.geteuid() else self.workflows:
            raise Refusal(listing(problem, choices))
        raise Refusal(f"{problem} that uses GPUs through gpuslots. `gpuslots status` shows what runs here.")

    def choose_to_change(self, wanted: str | None, others: Sequence[Run] = ()) -> Run:
        """In a project's directory, the user means that project's run, though it may just have ended."""
        run = self.choose(wanted, others)
        if wanted is None and not self.here and _is_in_a_project(run):
            raise Refusal(listing("no run of this directory is live, but you have one elsewhere", [run]))
        return run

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

    def _usual(self) -> list[Run]:
        return own(self.here) or self.here or own(self.workflows)


def _named(wanted: str, runs: Sequence[Run]) -> list[Run]:
    found = [run for run in runs if str(run.pid) == wanted]
    found = found or [run for run in runs if wanted and run.id.startswith(wanted.lower())]
    return own(found) or found


def _is_in_a_project(run: Run) -> bool:
    """Other than this run's. We may be in a folder below the one where a run has been."""
    here = Path.cwd()
    for folder in [here, *here.parents]:
        if directory_key(str(folder)) in run.directories:
            return False
        if any((folder / mark).exists() for mark in _MARKS_OF_A_RUN):
            return True
    return False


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
