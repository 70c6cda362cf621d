"""What `queue`, `cancel`, `prioritize` and `limit` share: finding the run, and getting its answer."""

import os
from collections.abc import Sequence

from ..ledger.ledger import Ledger, user_name
from ..ledger.mailbox import PATIENCE_SECONDS, send
from ..ledger.runs import directory_key, live_runs
from ..model.errors import Refusal
from ..model.lease import MAX_LABEL
from ..model.run import Run
from ..model.steering import Answer, Order
from ..model.text import plain
from ..settings.options import Options


class Runs:
    def __init__(self, options: Options) -> None:
        self._ledger = Ledger(options, inside=None)
        self.workflows = live_runs(self._ledger.directory)
        self.here = [run for run in self.workflows if directory_key(".") in run.directories]

    def commands(self) -> list[Run]:
        """Each `gpuslots run`, with its label for a name."""
        snapshot = self._ledger.read((), whole_lines=True)
        records = [
            (lease, lease.label) for lease in snapshot.everything if lease.pid and not lease.output_key
        ]
        records += [(ticket, ticket.waiting[0].label) for ticket in snapshot.tickets if ticket.waiting]  # type: ignore[misc]
        workflows = {(run.id, run.uid) for run in self.workflows}
        found = {
            (own.run, own.uid): Run(own.pid, label, id=own.run, uid=own.uid)
            for own, label in records
            if (own.run, own.uid) not in workflows
            and own.run.isascii()
            and own.run.isalnum()
            and len(own.run) < 50
        }
        return list(found.values())

    def choose(self, wanted: str | None, others: Sequence[Run] = ()) -> Run:
        """`wanted` is the start of a run's id, or its PID. It may also name one of `others`."""
        mine = own(self.workflows)
        if wanted is None:
            found = own(self.here) or self.here or mine
        else:
            every = [*self.workflows, *others]
            found = [run for run in every if str(run.pid) == wanted]
            found = found or [run for run in every if wanted and run.id.startswith(wanted.lower())]
            found = own(found) or found
        if len(found) == 1:
            return found[0]
        choices = found or (mine if os.geteuid() else self.workflows)
        if not choices:
            which = "you have no live run" if wanted is None else f"there is no live run '{plain(wanted)}'"
            raise Refusal(f"{which} that uses GPUs through gpuslots. `gpuslots status` shows what runs here.")
        problem = "several runs could be meant" if found else "no run of yours is live"
        raise Refusal(
            listing(
                problem if found or wanted is None else f"there is no live run '{plain(wanted)}'", choices
            )
        )

    def ask(self, run: Run, order: Order) -> Answer:
        if os.geteuid() not in (0, run.uid):
            raise Refusal(
                f"{described(run)} belongs to {user_name(run.uid)}. Only they or root can steer it. "
                "To mean one of your own, add --run ID."
            )
        if answer := send(self._ledger.directory, run.id, run.uid, order):
            return answer
        raise Refusal(
            f"{described(run)} did not answer in {PATIENCE_SECONDS} s, so nothing was done. It may be "
            f"stopped (as by Ctrl-Z), killed, or of an older gpuslots. Its PID is {run.pid}."
        )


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
