"""Who holds what, and who waits: the machine-wide truth.

No lock covers the whole ledger, since whoever held it could be stopped. A lease is claimed by
publishing it, reading the ledger again and backing off in a conflict. Of two rival claims the later
always sees the earlier.
"""

import os
import pwd
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice

from msgspec.structs import replace

from ..model.gpu import BY_INDEX, Gpu
from ..model.lease import Lease, Part, Ticket
from ..model.text import plain
from ..settings.table import Options
from .directory import Directory, LiveFile, OwnFile, new_id
from .locks import is_at
from .records import WITH_GPUS, WITHOUT_GPUS, Published, dump, load_lease, load_ticket, unknown_holder
from .root_locks import ID_DIGITS, locked_by_leases, of_our_user

# A ticket that is not refreshed, or a claim that is not confirmed, counts for this long.
# So a process that is stopped at any point before it has its GPUs holds nobody up for longer.
STALE_SECONDS = 5.0
LINE_FRONT = 8


@dataclass(frozen=True)
class Snapshot:
    leases: Sequence[Lease] = ()  # We compete with these, since they are nested as we are.
    tickets: Sequence[Ticket] = ()
    parents: tuple[str, ...] = ()  # We are nested in these leases.
    everything: Sequence[Lease] = ()  # These are the leases at every depth of nesting.


@cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


class Ledger:
    """Reads everybody's leases and tickets, and keeps this process's ticket. One thread uses it."""

    def __init__(self, options: Options, inside: str | None) -> None:
        """`inside` is the id of the lease that this process runs under, if any."""
        self.directory = Directory(options.lock_dir, options.flag("lock_dir"))
        self.real_path = os.path.realpath(options.lock_dir)
        self._inside = inside
        self.line: str | None = None
        self._ticket: OwnFile | None = None
        self._ticket_id = "run"
        self._posted: object = None

    def check(self) -> None:
        """Fail now, not after hours of other work, if we could not record a lease."""
        self.directory.publish(f"{new_id()}.check", b"\n").remove()

    def read(self, gpus: Collection[Gpu], whole_lines: bool = False) -> Snapshot:
        """A lease that cannot be read counts as holding all the `gpus`."""
        snapshot, clean = self._read(gpus, whole_lines)
        # Most trouble is a record caught while it changed.
        return snapshot if clean else self._read(gpus, whole_lines)[0]

    def join_line(self, key: str, asked: float) -> None:
        """Tickets with one key wait in the order of their names, and only the first of them plans."""
        self.line = f"line-{os.geteuid()}-{key}"
        self._ticket_id = f"{self.line}.{asked:020.6f}.{os.getpid():08}"

    def ahead_in_line(self) -> tuple[Ticket, int] | None:
        """Return the live ticket just before ours, and how many at most are ahead of us."""
        earlier = sorted(name for name in self.directory.names() if f"{self.line}." < name < self._ticket_id)
        ticket = next(self._in_line(reversed(earlier)), None)
        return (ticket, len(earlier)) if ticket else None

    def post(self, ticket: Ticket | None) -> None:
        """Put up, refresh or take down this process's ticket."""
        if self._ticket and (ticket is None or not is_at(self._ticket.fd, self._ticket.path)):
            self._ticket.remove()
            self._ticket = None
        if ticket is None:
            return
        if self._ticket is None:
            name = f"{self._ticket_id}.{new_id()}.ticket"  # A dead file's name is never used again.
            self._ticket = self.directory.publish(name, dump(ticket))
        else:
            with self.directory.explaining():
                self._ticket.write(dump(ticket))
            if (ticket.wants, ticket.since) != self._posted:
                self.directory.touch()
        self._posted = ticket.wants, ticket.since

    def close(self) -> None:
        self.post(None)
        self.directory.close()

    def _in_line(self, names: Iterable[str]) -> Iterator[Ticket]:
        """Anyone can make a file of any name, so one counts only in its owner's line."""
        for name in names:
            if (ticket := self._ticket_in(name)) and name.startswith(f"line-{ticket.uid}-"):
                yield ticket

    def _ticket_in(self, name: str) -> Ticket | None:
        for _ in range(2):  # It may be caught while it changes.
            for file in self.directory.live([name], (".ticket",)):
                if ticket := load_ticket(file.data):
                    is_fresh = abs(time.monotonic() - ticket.looked) < STALE_SECONDS
                    return _of_file(ticket, file) if is_fresh else None
        return None

    def _tickets(self, names: list[str], whole_lines: bool) -> list[Ticket]:
        """Read only the first few tickets of a line, since the rest would get nothing anyway."""
        lines: dict[str, list[str]] = {}
        for name in sorted(name for name in names if name.endswith(".ticket")):
            lines.setdefault(name.partition(".")[0] if name.startswith("line-") else "", []).append(name)
        tickets = list(filter(None, map(self._ticket_in, lines.pop("", ()))))
        for line in lines.values():
            tickets += islice(self._in_line(line), None if whole_lines else LINE_FRONT)
        return tickets

    def _read(self, gpus: Collection[Gpu], whole_lines: bool) -> tuple[Snapshot, bool]:
        """Return the snapshot, and whether every lease could be read."""
        # We read the clock first, so a claim that has lapsed by now was surely not confirmed in time.
        now = time.monotonic()
        names = self.directory.names()
        files = self.directory.live(names, (WITH_GPUS, WITHOUT_GPUS))
        leases = []
        unknown = self._without_record(files, gpus)
        for file in files:
            lease = load_lease(file.data)
            if file.name.endswith(WITHOUT_GPUS):
                leases += [_of_file(lease, file)] if lease and not lease.parts else []
            elif not lease or not lease.parts:
                label = plain(f"the unreadable record {os.path.join(self.directory.path, file.name)}")
                unknown.append(_of_file(unknown_holder(label, [gpu.uuid for gpu in gpus]), file))
            elif lease.confirmed or now - lease.claimed < STALE_SECONDS:
                lease.parts = tuple(own for part in lease.parts for own in _in_our_names(part, gpus))
                leases.append(_of_file(lease, file))
        for lease in leases:
            lease.is_orphan = lease.preemptible and not self.directory.has_run(lease.run, names)
        return self._scoped(leases + unknown, self._tickets(names, whole_lines)), not unknown

    def _without_record(self, files: list[LiveFile], gpus: Collection[Gpu]) -> list[Lease]:
        recorded = {file.name[:ID_DIGITS] for file in files}
        leases = []
        for short_id, uuids in locked_by_leases(self.real_path, (gpu.uuid for gpu in gpus)).items():
            if short_id not in recorded:
                lease = replace(unknown_holder("a job whose record was deleted", uuids), id=short_id)
                if short_id in of_our_user(self.real_path):
                    lease.user = user_name(os.geteuid())
                leases.append(lease)
        return leases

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


def _in_our_names(part: Part, gpus: Collection[Gpu]) -> list[Part]:
    """Without a driver, a run knows a GPU only by its index or by the start of its UUID."""

    def may_be(gpu: Gpu) -> bool:
        theirs = part.uuid.lower()
        ours = (gpu.uuid.lower(), (gpu.parent or gpu.uuid).lower())
        if "pretend" in theirs or "pretend" in ours[0] or gpu.maker != "nvidia":
            return False
        if part.uuid.startswith(BY_INDEX):
            return gpu.index < 0 or part.uuid == f"{BY_INDEX}{gpu.index:02}"
        if gpu.uuid.startswith(BY_INDEX):
            return part.index in (None, gpu.index)
        return any(uuid.startswith(theirs) or theirs.startswith(uuid) for uuid in ours)

    if any(gpu.uuid == part.uuid for gpu in gpus):
        return [part]
    return [replace(part, uuid=gpu.uuid) for gpu in gpus if may_be(gpu)] or [part]


def _of_file(record: Published, file: LiveFile) -> Published:
    record.id = plain(file.name.rpartition(".")[0])
    record.user = user_name(file.uid)
    record.uid = file.uid
    return record
