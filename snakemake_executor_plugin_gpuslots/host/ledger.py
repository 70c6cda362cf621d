"""Who holds what, and who waits: the machine-wide truth.

No lock covers the whole ledger, since whoever held it could be stopped. A lease is claimed by
publishing it, reading the ledger again and backing off in a conflict. Of two rival claims the later
always sees the earlier.
"""

import os
import pwd
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Generic

from ..policy.text import plain
from .directory import Directory, LiveFile, OwnFile, new_id
from .locks import is_at
from .options import Options
from .records import MAX_LABEL, Holding, LeaseRecord, Record, TicketRecord, dump, load
from .witness import ID_DIGITS, witnessed

# A ticket that is not refreshed, or a claim that is not confirmed, counts for this long.
# So a process that is stopped at any point before it has its cards holds nobody up for longer.
STALE_SECONDS = 5.0
_REFRESH_SECONDS = 1.0


@dataclass(frozen=True)
class Entry(Generic[Record]):
    id: str
    user: str  # the file's owner: a record could name anyone
    record: Record


@dataclass(frozen=True)
class Snapshot:
    leases: list[Entry[LeaseRecord]]  # those that we compete with
    tickets: list[Entry[TicketRecord]]
    parents: tuple[str, ...]  # the leases that we are nested in
    everything: list[Entry[LeaseRecord]]  # at every depth of nesting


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
        self._ticket: tuple[OwnFile, TicketRecord, float] | None = None

    def check(self) -> None:
        """Fail now, not after hours of other work, if we could not record a lease."""
        self.directory.publish(f"{new_id()}.check", b"\n").remove()

    def read(self, uuids: Collection[str]) -> Snapshot:
        """`uuids` are the cards to treat as held by whatever cannot be read."""
        snapshot, clean = self._read(uuids)
        # Most trouble is a record caught while it changed.
        return snapshot if clean else self._read(uuids)[0]

    def post(self, ticket: TicketRecord | None) -> None:
        """Put up, refresh or take down this process's ticket."""
        if self._ticket and (ticket is None or not is_at(self._ticket[0].fd, self._ticket[0].path)):
            self._ticket[0].remove()
            self._ticket = None
        if ticket is None:
            return
        now = time.monotonic()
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
        leases: list[Entry[LeaseRecord]] = []
        tickets: list[Entry[TicketRecord]] = []
        files = self.directory.live((".lease", ".ticket"))
        for file in files:
            if file.name.endswith(".ticket"):
                ticket = load(TicketRecord, file.data)
                clean &= ticket is not None
                if ticket and abs(now - file.touched) < STALE_SECONDS:
                    tickets.append(_entry(file, ticket))
            elif lease := load(LeaseRecord, file.data):
                if lease.confirmed or clock - lease.claimed < STALE_SECONDS:
                    leases.append(_entry(file, replace(lease, label=plain(lease.label[:MAX_LABEL]))))
            else:
                clean = False
                label = f"the unreadable record {os.path.join(self.directory.path, file.name)}"
                leases.append(_entry(file, _stand_in(plain(label), uuids)))

        recorded = {file.name[:ID_DIGITS] for file in files}
        unrecorded: dict[str, list[str]] = {}
        for short_id, uuid in witnessed(self.real_path, uuids):
            if short_id not in recorded:
                unrecorded.setdefault(short_id, []).append(uuid)
        for short_id, held in unrecorded.items():
            clean = False
            leases.append(Entry(short_id, "unknown", _stand_in("a job whose record was deleted", held)))
        return self._scoped(leases, tickets), clean

    def _scoped(self, leases: list[Entry[LeaseRecord]], tickets: list[Entry[TicketRecord]]) -> Snapshot:
        """Keep what is nested exactly as we are. A lease that outlives its parent moves up a level."""
        alive = {lease.id[:ID_DIGITS]: lease for lease in leases}

        def innermost(parents: tuple[str, ...]) -> str | None:
            return next((parent for parent in reversed(parents) if parent[:ID_DIGITS] in alive), None)

        parents: tuple[str, ...] = ()
        if self._inside and (parent := alive.get(self._inside[:ID_DIGITS])):
            parents = (*parent.record.parents, self._inside)
        level = innermost(parents)
        return Snapshot(
            [lease for lease in leases if innermost(lease.record.parents) == level],
            [ticket for ticket in tickets if innermost(ticket.record.parents) == level],
            parents,
            leases,
        )


def _entry(file: LiveFile, record: Record) -> Entry[Record]:
    return Entry(plain(file.name.rpartition(".")[0]), user_name(file.uid), record)


def _stand_in(label: str, uuids: Collection[str]) -> LeaseRecord:
    """For a holder of whom we know too little: it has its cards whole."""
    return LeaseRecord(tuple(map(Holding, uuids)), run="", label=label, pid=0, since=0)
