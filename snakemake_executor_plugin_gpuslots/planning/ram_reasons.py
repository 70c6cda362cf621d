"""Whose RAM a job waits for."""

from collections import defaultdict

from ..model.lease import Booking, Lease, Ticket
from ..model.text import plain, size, some_of
from ..model.waiting import THIS_RUN, Blocker, Hold, Wait, WaitCause
from .queue import Task
from .ram import Ram


def for_ram(task: Task, booking: Booking, ram: Ram, me: Ticket) -> Wait:
    """`ram` is as the task found it, with a lease for each reservation that kept it out."""
    holders: defaultdict[Blocker, list[Lease]] = defaultdict(list)
    for lease in ram.excluding(booking, me) or ram.leases:
        holders[_blocker(lease, me)].append(lease)

    def text(run: str) -> str:
        if ram.excluding(booking, me):
            return f"a job that declares more RAM than there is runs beside no job of {run} that books RAM"
        held = [_holding(blocker, leases, run) for blocker, leases in holders.items()]
        if Ram(ram.leases).fits(booking, me):
            held.append(f"{size(ram.outside_mib)} held by outside processes")
        free = size(ram.room_for(booking, me))
        books = f"it books {size(booking.mib)} of RAM{_taken(task, booking)}"
        return f"{books}, and {free} is free: {some_of(held)}"

    blame = tuple(
        (blocker, len(leases) / sum(map(len, holders.values()))) for blocker, leases in holders.items()
    )
    of_others = Ram(tuple(own for own in ram.leases if own.run != me.run), ram.machine_mib, ram.outside_mib)
    return Wait.naming_our_run(WaitCause.RAM, text, blame)._replace(is_own=of_others.fits(booking, me))


def _blocker(lease: Lease, me: Ticket) -> Blocker:
    who = THIS_RUN if lease.run == me.run else lease.user
    if lease.stuck and not lease.id:
        return Blocker(WaitCause.RAM, Hold.RESERVED, f"{plain(lease.label)} ({who})")
    return Blocker(WaitCause.RAM, Hold.LEASED if lease.id or who == THIS_RUN else Hold.PROMISED, who)


def _holding(blocker: Blocker, leases: list[Lease], run: str) -> str:
    booked = sum(lease.counted_ram_mib for lease in leases)
    text = f"{size(booked)} {blocker.in_words.replace(THIS_RUN, run)}"
    if blocker.hold is not Hold.LEASED:
        return text
    labels = [lease.label for lease in leases if lease.label]
    used = sum(
        lease.counted_ram_mib if lease.used_ram_mib is None else lease.used_ram_mib for lease in leases
    )
    details = [some_of(labels, 2)] if labels else []
    details += [f"using {size(used)}"] if used < booked / 2 else []
    return f"{text} ({', '.join(details)})" if details else text


def _taken(task: Task, booking: Booking) -> str:
    """Say so if the rule declares far more than it needs, since that is the user's to mend."""
    if 0 < task.most_ram_taken_mib < booking.mib / 2:
        return f" (jobs like it have taken at most {size(task.most_ram_taken_mib)})"
    return ""
