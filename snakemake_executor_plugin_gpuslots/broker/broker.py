"""A run's access to the machine: its GPUs, its RAM and the ledger."""

import dataclasses
import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from ..gpus.machine import Machine
from ..gpus.owners import Attribution, owner_among
from ..ledger.directory import LedgerError, new_id
from ..ledger.lease import LeaseFile
from ..ledger.ledger import Ledger, Snapshot, user_name
from ..ledger.mounts import mount_of
from ..ledger.other_locks import OtherLocks
from ..model.errors import Refusal
from ..model.gpu import Gpu
from ..model.job import Grant, Job, Spec
from ..model.lease import Booking, Lease, Part, Ticket
from ..model.messages import Messages
from ..model.request import Request, resolve
from ..model.text import counted
from ..planning.occupancy import GpuState
from ..planning.placement import Limit, place
from ..settings.parsing import MAX_JOBS_PER_GPU
from ..settings.table import Options
from .caps import Caps
from .holding import Holding
from .ram_pool import RamPool
from .survey import Survey


class Neighbours(NamedTuple):
    """All else that computes on a job's GPUs."""

    names: dict[int, str]  # The keys are PIDs.
    greedy: set[str]  # These jobs are beyond their share.


class Broker:
    """Knows what a run may use and what it holds. It leaves the driver alone until a job asks for a GPU.

    The engine's thread changes it. Another may call `resolve` and `require_together`, which only read.
    """

    def __init__(self, options: Options, messages: Messages, patience: float = 0) -> None:
        """We wait `patience` seconds for a GPU that hangs at the start."""
        self._patience = patience
        self.options = options
        self.messages = messages
        self.me = Ticket(new_id(), os.getpid(), user=user_name(os.geteuid()))
        self.caps = Caps(options, self.me, messages)
        self.ram = RamPool(self.me, options.ram, messages)
        self.held: dict[Job, Holding] = {}  # Each stays until `Rounds.forget`.
        self.ledger = Ledger(options, inside=os.environ.get("GPUSLOTS_LEASE"))
        self.other_locks = OtherLocks.of(options)
        self._knows_its_parent = False  # We have looked for a job that encloses this run.

    @cached_property
    def machine(self) -> Machine:
        return Machine(self.options, self.messages, self._patience)

    @cached_property
    def pool(self) -> list[Gpu]:
        pool = self.machine.pool()
        self.ledger.check()
        self._check_lock_pattern()
        self.me.parents = self.ledger.read(self.machine.gpus).parents
        self.caps.apply()
        self.machine.find_links(pool)
        return self.machine.within_lease(pool) if self.me.parents else pool

    @property
    def has_pool(self) -> bool:
        """We look for the GPUs only once a job has asked for one."""
        return "pool" in vars(self)

    @property
    def pool_size(self) -> int:
        if not self.has_pool:
            return 0
        return min(len(self.pool), self.caps.most or len(self.pool))

    @property
    def unavailable(self) -> Collection[str]:
        """Return the UUIDs of the GPUs that nobody can use for now."""
        return self.machine.faults.keys() | self.machine.out_of_service() if self.pool_size else ()

    def snapshot(self) -> Snapshot:
        return self.ledger.read(())

    def read(self, uuids: Iterable[str], tolerances: Collection[int]) -> tuple[Snapshot, dict[str, GpuState]]:
        """Read the ledger, and ask the driver about these GPUs only. `tolerances` are as for `Survey`."""
        wanted = set(uuids)
        snapshot = self.ledger.read(self.machine.gpus)
        listed = {lease.id for lease in snapshot.leases}
        released = (holding.grant.lease for holding in self.held.values() if holding.is_released)
        leases = [*snapshot.leases, *(lease for lease in released if lease.id not in listed)]
        snapshot = dataclasses.replace(snapshot, leases=leases)
        readings = self.machine.read(gpu for gpu in self.machine.in_service() if gpu.uuid in wanted)
        return snapshot, self._survey.states(snapshot, readings, tolerances)

    # Could a job ever run?

    def resolve(self, request: Request, environ: Mapping[str, str] | None = None) -> Request:
        """Narrow a request to the GPUs that suit it, or refuse it. A submitted job has its own `environ`."""
        pool = self.pool  # This comes first, since inside a lease it cuts the machine's GPUs down to size.
        if environ is not None or (request.devices and "GPUSLOTS_LEASE" not in os.environ):
            pool = self.machine.pool(built_in_too=bool(request.devices), environ=environ)
        ordered = self.machine.is_in_users_order(environ)
        request = resolve(request, self.machine.gpus, pool, self.messages.warn, ordered)
        if len({gpu.maker for gpu in pool if gpu.uuid in request.gpus}) > 1:
            self.messages.warn(
                "a job may get NVIDIA's GPUs or AMD's. If your programs need one kind, choose it "
                f"with {self.options.flag('devices')}, or with a rule's gpu_manufacturer."
            )
        self.caps.require(request.count)
        return replace(request, busy_mib=max(request.busy_mib, self.options.tolerated_mib))

    def book_ram(self, jobs: Sequence[Job], estimates: Sequence[int]) -> Booking | None:
        """Return the RAM that jobs should ask for which start together."""
        if self.ram.may_be_nested and not self._knows_its_parent:
            with suppress(LedgerError):
                self.ram.follow(self.snapshot())
        self._knows_its_parent = True
        return self.ram.book(jobs, estimates)

    def may_use(self, gpus: Collection[Gpu], spec: Spec) -> bool:
        """A submitted job has a pool of its own, which its request lists."""
        allowed = {gpu.uuid for gpu in self.pool}
        if spec.request and spec.first_come:
            allowed = set(spec.request.gpus)
        is_within_caps = all(len(gpus) <= most for most in self.caps.ceilings.values())
        return is_within_caps and {gpu.uuid for gpu in gpus} <= allowed.difference(self.unavailable)

    def could_fit(self, requests: Sequence[Request]) -> bool:
        limits = [Limit(most) for most in self.caps.ceilings.values()]
        empty = {gpu.uuid: GpuState(gpu) for gpu in self.machine.gpus}
        return bool(place(requests, empty, self.me, limits))

    def require_together(self, requests: Sequence[Request]) -> None:
        if not self.could_fit(requests):
            raise Refusal(
                f"pipe() or service() makes these jobs run at once, and together they do not fit on "
                f"{counted(self.pool_size, 'GPU')}. Let them share GPUs (jobs_per_gpu or gpu_mem), or join "
                "them by ordinary files."
            )

    # For the jobs that run

    def grow(self, holding: Holding, gpu: Gpu, mib: int, share: Fraction) -> Holding:
        """Record that a running job is on a further GPU. It is there already, so this is no claim."""
        part = Part(gpu.uuid, MAX_JOBS_PER_GPU, share, mib, gpu.index)  # No ordinary lease has that slot.
        lease = replace(
            holding.grant.lease, parts=(part,), guessed=True, is_grown=True, since=time.monotonic()
        )
        lease = replace(lease, port=None, output_key=None, company=None, declared=None, preemptible=False)
        lease = replace(lease, ram_mib=0, used_ram_mib=None, is_oversize=False)  # Its first lease has those.
        grant = Grant(lease, (gpu,), weight=min(1, GpuState(gpu).weight(part)))
        grown = Holding(
            grant, LeaseFile(self.ledger, lease, is_claim=False), self.options.usage_dir, self.messages
        )
        grown.job_started = lease.since
        return grown

    def neighbours(self, grant: Grant, request: Request) -> Neighbours:
        found = Neighbours({}, set())
        leases = [lease for lease in self.snapshot().everything if not lease.is_grown]
        for reading in self.machine.read(grant.gpus).values():
            for outsider in Attribution(reading, [grant.lease], [grant.lease]).outsiders:
                owner = owner_among(outsider.pid, leases)
                found.names[outsider.pid] = self._in_words(owner) if owner else outsider.in_words
        _, states = self.read((gpu.uuid for gpu in grant.gpus), [request.busy_mib])
        for state in (states[gpu.uuid] for gpu in grant.gpus):
            for lease, part in zip(state.leases, state.parts, strict=True):
                if lease.id != grant.lease.id and state.used_mib.get(lease.id, 0) > state.memory_of(part):
                    found.greedy.add(lease.label)
        return found

    def others_with_ram(self, job: Job) -> list[str]:
        """Name the jobs beside this one that hold RAM, or whose ends we have yet to deal with."""
        own = self.held[job].grant.lease.id if job in self.held else None
        leases = [*self.snapshot().everything, *(holding.grant.lease for holding in self.held.values())]
        return sorted(
            {self._in_words(lease) for lease in leases if lease.counted_ram_mib and lease.id != own}
        )

    @cached_property
    def _survey(self) -> Survey:
        return Survey(self.machine, self.options, self.other_locks)

    def _in_words(self, lease: Lease) -> str:
        return lease.label if lease.run == self.me.run else f"{lease.label} (user {lease.user})"

    def _check_lock_pattern(self) -> None:
        pattern = self.options.lock_pattern
        flag = self.options.flag("lock_pattern")
        if pattern and mount_of(os.path.dirname(pattern)).is_network:
            self.messages.warn(
                f"{flag} is on a network file system such as NFS, where locks may fail and other machines' "
                "GPUs have the same names. Put the files on a local disk."
            )
        if pattern and any(backend.is_renumbered() for backend in self.machine.backends):
            self.messages.warn(
                f"{flag} goes by index, but here only some GPUs are visible and they are renumbered from 0, "
                "so it may lock another GPU's file. Use it outside the container or the Slurm job."
            )
