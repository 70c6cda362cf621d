"""Who holds what, and who waits: the machine-wide truth.

No lock covers the whole ledger, since whoever held it could be stopped. A lease is claimed by
publishing it, reading the ledger again and backing off in a conflict. Of two rival claims the later
always sees the earlier.
"""

import os
import pwd
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from msgspec.structs import replace

from ..model.lease import Lease, Ticket
from ..model.options import Options
from ..model.text import plain
from .directory import Directory, LiveFile, OwnFile, new_id
from .locks import is_at
from .records import dump, load_lease, load_ticket, unknown_holder
from .root_locks import ID_DIGITS, locked_by_leases

# A ticket that is not refreshed, or a claim that is not confirmed, counts for this long.
# So a process that is stopped at any point before it has its GPUs holds nobody up for longer.
STALE_SECONDS = 5.0
_REFRESH_SECONDS = 1.0

Record = TypeVar("Record", Lease, Ticket)


@dataclass(frozen=True)
class Snapshot:
    leases: Sequence[Lease] = ()  # those that we compete with
    tickets: Sequence[Ticket] = ()
    parents: tuple[str, ...] = ()  # the leases that we are nested in
    everything: Sequence[Lease] = ()  # at every depth of nesting


@cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


class Ledger:
    def __init__(self, options: Options, inside: str | None) -> None:
        """`inside` is the id of the lease that this process runs under, if any."""
        self.directory = Directory(options.lock_dir, f"{options.prefix}lock-dir")
        self.real_path = os.path.realpath(options.lock_dir)
        self._inside = inside
        self._ticket: tuple[OwnFile, Ticket, float] | None = None

    def check(self) -> None:
        """Fail now, not after hours of other work, if we could not record a lease."""
        self.directory.publish(f"{new_id()}.check", b"\n").remove()

    def read(self, uuids: Collection[str]) -> Snapshot:
        """`uuids` are the GPUs to treat as held by whatever cannot be read."""
        snapshot, clean = self._read(uuids)
        # Most trouble is a record caught while it changed.
        return snapshot if clean else self._read(uuids)[0]

    def post(self, ticket: Ticket | None) -> None:
        """Put up, refresh or take down this process's ticket."""
        if self._ticket and (ticket is None or not is_at(self._ticket[0].fd, self._ticket[0].path)):
            self._ticket[0].remove()
            self._ticket = None
        if ticket is None:
            return
        now, ticket = time.monotonic(), replace(ticket)
        if self._ticket is None:
            self._ticket = self.directory.publish(f"{new_id()}.ticket", dump(ticket)), ticket, now
            return
        file, posted, when = self._ticket
        if ticket != posted or now - when > _REFRESH_SECONDS:
            with self.directory.explaining():
                file.write(dump(ticket))
            self._ticket = file, ticket, now
            if (ticket.wants, ticket.since) != (posted.wants, posted.since):
                self.directory.touch()

    def close(self) -> None:
        self.post(None)
        self.directory.close()

    def _read(self, uuids: Collection[str]) -> tuple[Snapshot, bool]:
        # Before the files: a claim that has lapsed by now was not confirmed in time.
        clock, now, clean = time.monotonic(), time.time(), True
        leases, tickets = [], []
        files = self.directory.live((".lease", ".ticket"))
        for file in files:
            if file.name.endswith(".ticket"):
                ticket = load_ticket(file.data)
                clean &= ticket is not None
                if ticket and abs(now - file.touched) < STALE_SECONDS:
                    tickets.append(_of_file(ticket, file))
            elif lease := load_lease(file.data):
                if lease.confirmed or clock - lease.claimed < STALE_SECONDS:
                    leases.append(_of_file(lease, file))
            else:
                clean = False
                label = plain(f"the unreadable record {os.path.join(self.directory.path, file.name)}")
                leases.append(_of_file(unknown_holder(label, list(uuids)), file))

        recorded = {file.name[:ID_DIGITS] for file in files}
        for short_id, held in locked_by_leases(self.real_path, uuids).items():
            if short_id not in recorded:
                clean = False
                leases.append(replace(unknown_holder("a job whose record was deleted", held), id=short_id))
        return self._scoped(leases, tickets), clean

    def _scoped(self, leases: list[Lease], tickets: list[Ticket]) -> Snapshot:
        """Keep what is nested exactly as we are. A lease that outlives its parent moves up a level."""
        alive = {lease.id[:ID_DIGITS]: lease for lease in leases}

        def innermost(parents: tuple[str, ...]) -> str | None:
            return next((parent for parent in reversed(parents) if parent[:ID_DIGITS] in alive), None)

        parents: tuple[str, ...] = ()
        if self._inside and (parent := alive.get(self._inside[:ID_DIGITS])):
            parents = (*parent.parents, self._inside)
        level = innermost(parents)
        return Snapshot(
            [lease for lease in leases if innermost(lease.parents) == level],
            [ticket for ticket in tickets if innermost(ticket.parents) == level],
            parents,
            leases,
        )


def _of_file(record: Record, file: LiveFile) -> Record:
    record.id, record.user = plain(file.name.rpartition(".")[0]), user_name(file.uid)
    return record
