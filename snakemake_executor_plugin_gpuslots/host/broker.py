"""The one path from a request to a lease, for the executor and `gpuslots run` alike."""

import math
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from ..policy.board import is_wide
from ..policy.card import Card, Party
from ..policy.device import Device
from ..policy.errors import Refusal
from ..policy.fairness import Ticket
from ..policy.placement import place
from ..policy.plan import Plan, Scene, plan
from ..policy.queue import Queue, Task
from ..policy.request import Ask, Request, resolve
from ..policy.text import counted
from ..policy.waiting import Wait
from .claims import claim
from .directory import new_id
from .lease import Lease
from .ledger import Ledger, Snapshot, user_name
from .machine import Machine
from .options import Options
from .survey import Survey
from .waitlist import Waitlist

POLL_SECONDS = 0.05  # between calls of `is_due`
_LOOK_SECONDS = 0.5  # killed holders and unmanaged processes change no file, so we look anyway
_CLAIM_TRIES = 8


@dataclass(frozen=True)
class Grant:
    task: Task
    leases: list[Lease]  # one for each request


@dataclass(frozen=True)
class _Look:
    snapshot: Snapshot
    scene: Scene
    plan: Plan
    twins: dict[Task, Wait]


class Broker:
    """Touches neither NVML nor the ledger until a job asks for a card.

    Only one thread at a time may work on the queue; the methods that take a lease suit any thread.
    """

    def __init__(self, options: Options, say: Callable[[str], None], warn: Callable[[str], None]) -> None:
        self.options, self._warn = options, warn
        self.me = Party(new_id(), user_name(os.geteuid()), options.max_gpus)
        self.queue = Queue()
        self.waitlist = Waitlist(self.queue, options, say)
        self._ledger = Ledger(options, inside=os.environ.get("GPUSLOTS_LEASE"))
        self._since = math.inf  # when we joined the line of those who wait
        self._draining = False  # for a wide job of ours
        self._starts: dict[str, float] = {}  # our last start on each card
        self._unstarted: list[Lease] = []
        self._stamp, self._changed, self._next_look = 0.0, 0.0, 0.0

    @cached_property
    def machine(self) -> Machine:
        return Machine(self.options, self._warn)

    @cached_property
    def pool(self) -> list[Device]:
        pool = self.machine.pool()
        self._ledger.check()
        if self._ledger.read([device.uuid for device in pool]).parents:
            return self.machine.within_lease(pool)
        return pool

    @property
    def pool_size(self) -> int:
        """0 until a job has asked for a card."""
        return min(len(self.pool), self.me.max_cards or len(self.pool)) if "pool" in vars(self) else 0

    def request(self, ask: Ask) -> Request:
        pool = self.pool  # first, since inside a lease it cuts the machine's cards down to size
        request = resolve(ask, self.machine.devices, pool, self.options.jobs_per_gpu or 1, self._warn)
        if self.me.max_cards and request.count > self.me.max_cards:
            raise Refusal(
                f"it asks for {request.count} cards, and {self.options.prefix}max-gpus allows "
                f"{self.me.max_cards}. Ask for fewer, or raise that limit."
            )
        return request

    def require_together(self, requests: Sequence[Request]) -> None:
        if place(requests, {device.uuid: Card(device) for device in self.pool}, self.me, frozenset()) is None:
            cards = counted(self.pool_size, "card")
            raise Refusal(
                f"pipe() or service() makes these jobs run at once, and together they do not fit on {cards}. "
                "Let them share cards (jobs_per_gpu or gpu_mem), or join them by ordinary files."
            )

    def admit(self, free: Mapping[str, int]) -> list[Grant]:
        """Take from the queue what can start now, with its leases. `free` has the run's free cores."""
        for _ in range(_CLAIM_TRIES):
            look = self._look(free)
            starts, scene = look.plan.starts, look.scene
            locks = self._survey.other_locks if scene.cards else None
            leases = claim(self._ledger, starts, self.me, look.snapshot, scene.cards, locks)
            if leases is not None:
                break
            time.sleep(random.SystemRandom().uniform(0, 0.01))  # both sides of a conflict may back off
        else:
            self._next_look = 0
            return []
        for start in starts:
            self.queue.start(start.task, scene.now)
            if start.requests and not start.filler:
                self._since = math.inf
        grants = [Grant(start.task, own) for start, own in zip(starts, leases, strict=True)]
        self._unstarted = [
            lease for lease in self._unstarted if not lease.released and not lease.record.job_pid
        ]
        self._unstarted += [lease for grant in grants for lease in grant.leases]
        try:
            self._tell(look)
        except Refusal:
            self._next_look = 0  # the grants stand; the next look meets the error again
        return grants

    def is_due(self) -> bool:
        """Whether `review` could find anything new. Cheap enough to ask many times a second."""
        return time.monotonic() >= self._next_look or self._ledger.directory.stamp() != self._stamp

    def review(self, free: Mapping[str, int]) -> bool:
        """Keep our place in line, and tell whether there is now something to admit or to give up on."""
        look = self._look(free)
        if look.plan.starts:
            return True
        self._tell(look)
        return bool(self.waitlist.overdue())

    def started(self, lease: Lease, pid: int) -> None:
        if not lease.record.job_pid:
            self._starts.update(dict.fromkeys((device.uuid for device in lease.devices), time.time()))
        lease.update(job_pid=pid)

    def release(self, lease: Lease) -> None:
        if not lease.released and not self._draining:
            self._since = math.inf  # we have had our turn
        lease.release()

    def greedy_neighbours(self, lease: Lease) -> set[str]:
        """The jobs, of any run, that are beyond their share on one of the lease's cards just now."""
        _, cards = self._read()
        return {
            booking.label
            for card in (cards[device.uuid] for device in lease.devices)
            for booking in card.bookings
            if booking.used_mib > card.memory_of(booking.share, booking.memory_mib)
        } - {lease.record.label}

    def withdraw(self) -> None:
        """Give up our place in line."""
        self._ledger.post(None)

    def close(self) -> None:
        self._ledger.close()

    @cached_property
    def _survey(self) -> Survey:
        return Survey(self.machine, self.options)

    def _look(self, free: Mapping[str, int]) -> _Look:
        now, snapshot = time.time(), Snapshot([], [], (), [])
        cards: dict[str, Card] = {}
        if any(kind.requests for kind in self.queue.lanes):
            self._pace()
            snapshot, cards = self._read()
            cards = self._staggered(cards, snapshot, now)
        elif any(kind.feeds for kind in self.queue.lanes):
            with suppress(Refusal):  # for CPU jobs, idle cards only decide the order
                snapshot, cards = self._read()
        twins = self.waitlist.twins(snapshot, self.me)
        rivals = [
            Ticket(Party(t.record.run, t.user, t.record.max_cards), t.record.since, t.record.wants)
            for t in snapshot.tickets
            if t.record.run != self.me.run
        ]
        scene = Scene(now, cards, self.me, free, min(self._since, now), rivals, self.options.stagger, twins)
        return _Look(snapshot, scene, plan(self.queue, scene), twins)

    def _read(self) -> tuple[Snapshot, dict[str, Card]]:
        snapshot = self._ledger.read([device.uuid for device in self.machine.devices])
        return snapshot, self._survey.cards(snapshot, self.machine.read())

    def _pace(self) -> None:
        clock, stamp = time.monotonic(), self._ledger.directory.stamp()
        if stamp != self._stamp:
            self._stamp, self._changed = stamp, clock
        # Soon after a change, look again soon: time stamps are coarse, and NVML lags.
        self._next_look = clock + min(_LOOK_SECONDS, max(POLL_SECONDS, (clock - self._changed) / 2))

    def _staggered(self, cards: dict[str, Card], snapshot: Snapshot, now: float) -> dict[str, Card]:
        if not self.options.stagger:
            return cards
        starts = [
            (h.uuid, min(lease.record.since, now)) for lease in snapshot.leases for h in lease.record.cards
        ]
        # A lease is not yet a start: Snakemake may take a while to launch the job.
        pending = (lease for lease in self._unstarted if not lease.released and not lease.record.job_pid)
        starts += [(device.uuid, now) for lease in pending for device in lease.devices]
        for uuid, start in [*starts, *self._starts.copy().items()]:
            opens = start + self.options.stagger
            if opens > max(now, cards[uuid].opens):
                cards[uuid] = replace(cards[uuid], opens=opens)
                self._next_look = min(self._next_look, time.monotonic() + opens - now)
        return cards

    def _tell(self, look: _Look) -> None:
        """Tell the user and the other runs what we wait for."""
        now, wants = look.scene.now, look.plan.wants
        self._draining = any(map(is_wide, wants))
        self._since = min(self._since, now) if wants else math.inf
        self.waitlist.note(look.plan.waits, look.twins, now)
        self._ledger.post(
            self.waitlist.ticket(self.me, self._since if wants else 0, wants, look.snapshot.parents)
        )
