"""The one place that decides what follows a job's failure."""

import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from ..broker.broker import Broker
from ..gpus.backend import Depth
from ..gpus.machine import DOUBT_SECONDS
from ..model.errors import Refusal
from ..model.failure import Failure
from ..model.gpu import Gpu
from ..model.job import Grant, Job, Outcome, Setbacks
from ..model.request import WHOLE, Request
from ..model.text import roughly, some_of
from ..model.waiting import WaitCause
from ..planning.queue import Lane, Queue, Task
from .attempt import Attempt
from .watch import Watch

_OWN_FAULTS = (Failure.ERROR, Failure.SIGNAL, Failure.OUT_OF_MEMORY, Failure.TIME_LIMIT)


class Verdict(NamedTuple):
    setbacks: Setbacks  # The job has these from now on.
    text: str | None = None  # We say this after the job's label.


class _Accusation(NamedTuple):
    uuid: str
    why: str
    time: float


class Reruns:
    """A job whose failure was not its own runs again for free. This belongs to the engine's thread."""

    def __init__(self, broker: Broker, queue: Queue) -> None:
        self._queue = queue
        self._broker = broker
        self._accusations: dict[Job, _Accusation] = {}
        self._failed_on: dict[Job, set[str]] = {}  # A retry waits for a while for other GPUs than these.
        self._tried: dict[Job, set[str]] = {}  # A retry takes these GPUs only if no other is free.
        self._avoided: object = (frozenset(), frozenset())  # `have_news` last saw these GPUs avoided.

    @property
    def suspects(self) -> dict[str, str]:
        """Say why the run avoids each of these GPUs, by UUID."""
        now = time.monotonic()
        recent = (own for own in reversed(self._accusations.values()) if now - own.time < DOUBT_SECONDS)
        return {accusation.uuid: accusation.why for accusation in recent}

    def clear(self, grant: Grant) -> None:
        """Trust these GPUs again, since a job has succeeded on them from start to end."""
        uuids = {gpu.uuid for gpu in grant.gpus}
        self._accusations = {
            job: own
            for job, own in self._accusations.items()
            if own.uuid not in uuids or own.time > grant.lease.since
        }

    def judge(self, attempt: Attempt) -> Verdict:
        """Decide whether a failed attempt's job runs again for free. This may correct the outcome's cause."""
        job = attempt.job
        outcome = attempt.outcome
        is_settled = job.setbacks.reruns_for_free or job.spec.starts_once
        if outcome.cause is Failure.OUT_OF_RAM and not is_settled:
            return self._of_ram(job, outcome)
        if is_settled or outcome.cause not in _OWN_FAULTS or not attempt.grant or not attempt.watch:
            return Verdict(job.setbacks)
        verdict = self._of_hardware(job, attempt.grant, outcome)
        if not verdict and outcome.out_of_memory:
            verdict = self._of_memory(job, attempt.grant, outcome, attempt.watch)
        if not verdict and self._may_have_run_out(attempt):
            verdict = Verdict(
                job.setbacks._replace(must_run_alone=True, reruns_for_free=True),
                "failed on a GPU that auto had shared, and we cannot see its errors, "
                "so it will run again alone",
            )
        verdict = verdict or Verdict(job.setbacks)
        if not verdict.setbacks.reruns_for_free:
            points_to_the_gpu = outcome.hardware_error or outcome.cause is Failure.BROKEN_GPU
            failures = self._failed_on if points_to_the_gpu else self._tried
            failures.setdefault(job, set()).update(gpu.uuid for gpu in attempt.grant.gpus)
        return verdict

    def adapt(self, task: Task, requests: tuple[Request, ...]) -> tuple[Request, ...]:
        """Return what a waiting task should ask for, after what its own and other failures have shown."""
        if any(job.setbacks.must_run_alone for job in task.jobs):
            # Jobs that must run together may have to share with each other.
            change = {"company": task.jobs[0].public_label} if task.jobs[1:] else {"share": WHOLE}
            requests = tuple(replace(job.spec.request, **change) for job in task.jobs if job.spec.request)
        for uuids in (self.suspects, _of(task, self._failed_on)):
            requests = self._without(requests, uuids) or requests
        if tried := _of(task, self._tried):
            return tuple(
                replace(own, gpus=tuple(sorted(own.gpus, key=tried.__contains__))) for own in requests
            )
        return requests

    def have_news(self, now: float) -> bool:
        """Tell whether `adapt` would answer differently for a task that waits."""
        impatient = [lane for lane in self._queue.gpu_lanes if self._has_waited_enough(lane, now)]
        forgiven = [self._failed_on.pop(job, None) for lane in impatient for job in lane.first.jobs]
        before = self._avoided
        self._avoided = frozenset(self.suspects), frozenset(self._broker.unavailable)
        return any(forgiven) or before != self._avoided

    def _may_have_run_out(self, attempt: Attempt) -> bool:
        was_crowded = attempt.watch and attempt.watch.crowded and not attempt.job.setbacks.must_run_alone
        return (
            bool(was_crowded)
            and attempt.outcome.cause is not Failure.TIME_LIMIT
            and attempt.hides_its_errors()
        )

    def _has_waited_enough(self, lane: Lane, now: float) -> bool:
        """A retry waits for a GPU that it has not tried, but not for long, whoever has that one."""
        if lane.wait and lane.wait.cause is WaitCause.OUTSIDE:
            return True
        return now - lane.first.since > self._broker.options.keep_for

    def _without(self, requests: tuple[Request, ...], uuids: Collection[str]) -> tuple[Request, ...] | None:
        """Return the requests without these GPUs, or None if too few that work would be left."""

        def narrowed(left_out: Collection[str]) -> tuple[Request, ...]:
            return tuple(
                replace(request, gpus=tuple(uuid for uuid in request.gpus if uuid not in left_out))
                for request in requests
            )

        if uuids and requests and self._broker.could_fit(narrowed({*uuids, *self._broker.unavailable})):
            return narrowed(uuids)
        return None

    def _of_hardware(self, job: Job, grant: Grant, outcome: Outcome) -> Verdict | None:
        """Quick failures alone prove nothing: bad jobs all land on the GPU that they keep freeing."""
        machine = self._broker.machine
        machine.read(grant.gpus, Depth.HEALTH)
        for fault in filter(None, (machine.faults.get(gpu.uuid) for gpu in grant.gpus)):
            # Silence is no proof, so then its failure stays its own unless another GPU can tell.
            if fault.is_proven or self._can_move(job):
                outcome.cause = Failure.BROKEN_GPU
                outcome.note = fault.text
                return self._move(job, f"{fault.text}.")
        gpu, evidence = self._evidence(grant, outcome) or (None, "")
        if not gpu:
            return None
        if job.setbacks.was_moved:
            return self._acquit(job, gpu.uuid)
        outcome.cause = Failure.BROKEN_GPU
        outcome.note = evidence
        why = f"{job.public_label} failed there with '{evidence}'"
        self._accusations[job] = _Accusation(gpu.uuid, why, time.monotonic())
        return self._move(job, f"This run avoids GPU {gpu.label} for {roughly(DOUBT_SECONDS)}.")

    def _evidence(self, grant: Grant, outcome: Outcome) -> tuple[Gpu, str] | None:
        """Find a sign that one of a failed job's GPUs is broken, from the driver or the job's output."""
        for gpu in grant.gpus:
            symptom = self._broker.machine.symptoms.get(gpu.uuid)
            if symptom and symptom.is_serious and symptom.time > grant.lease.since:
                return gpu, symptom.text
        if outcome.hardware_error and len(grant.gpus) == 1:
            return grant.gpus[0], outcome.hardware_error
        return None

    def _acquit(self, job: Job, uuid: str) -> Verdict | None:
        earlier = self._accusations.get(job)
        if not earlier or earlier.uuid == uuid:
            return None
        del self._accusations[job]
        return Verdict(job.setbacks, "failed alike on a second GPU, so neither is blamed for it.")

    def _can_move(self, job: Job) -> bool:
        assert job.spec.request
        broken = {*self.suspects, *self._broker.machine.faults}
        return not job.setbacks.was_moved and bool(self._without((job.spec.request,), broken))

    def _move(self, job: Job, why: str) -> Verdict:
        if not self._can_move(job):
            return Verdict(
                job.setbacks, "met a broken GPU, and has no other to try. `gpuslots doctor` checks them."
            )
        setbacks = job.setbacks._replace(was_moved=True, reruns_for_free=True)
        return Verdict(setbacks, f"will run again on another GPU. {why}")

    def _of_ram(self, job: Job, outcome: Outcome) -> Verdict:
        """The kernel has killed it. If other jobs had RAM then, more room for it may help."""
        others = []
        with suppress(Refusal):
            others = self._broker.others_with_ram(job)
        if job.setbacks.least_ram_mib or not others:
            return Verdict(job.setbacks)
        setbacks = job.setbacks.with_more_ram(outcome)._replace(reruns_for_free=True)
        return Verdict(
            setbacks, f"ran out of RAM beside {some_of(others)}, and will run again with more booked."
        )

    def _of_memory(self, job: Job, grant: Grant, outcome: Outcome, watch: Watch) -> Verdict:
        assert job.spec.request
        setbacks = job.setbacks
        terms = self._broker.options.terms
        kept_to_its_share = (outcome.peak_mib or 0) <= (grant.share_mib or 0)
        if watch.crowded and not setbacks.must_run_alone:
            outcome.squeezed_by = sorted(watch.greedy) if kept_to_its_share else []
            return Verdict(
                setbacks._replace(must_run_alone=True, reruns_for_free=True),
                "ran out of memory on a GPU that auto had shared, and will run again alone",
            )
        greedy = set(watch.greedy)
        company = set(watch.company.values())
        with suppress(Refusal):
            neighbours = self._broker.neighbours(grant, job.spec.request)
            # The ledger knows whose job a process is, so its names replace the monitor's.
            company -= {watch.company.get(pid) for pid in neighbours.names}
            company |= set(neighbours.names.values())
            greedy |= neighbours.greedy
        if greedy and kept_to_its_share:
            fix = f"Raise that job's {terms.spell('gpu_mem')}"
            return _squeezed(job, outcome, greedy, "exceeded its share of the GPU", fix)
        fix = f"Raise its {terms.spell('gpu_mem')}, or write {terms.asking('jobs_per_gpu', 1)}"
        if company:
            verdict = _squeezed(job, outcome, company, "was on its GPU", fix if grant.share_mib else "")
            outcome.squeezed_by = outcome.squeezed_by if kept_to_its_share or not grant.share_mib else []
            return verdict
        if watch.shared:
            return Verdict(setbacks, f"ran out of GPU memory on a shared GPU. {fix}.")
        return Verdict(
            setbacks,
            "ran out of GPU memory while alone on its GPU. It needs a smaller batch or a larger GPU.",
        )


def _of(task: Task, gpus: dict[Job, set[str]]) -> set[str]:
    return {uuid for job in task.jobs for uuid in gpus.get(job, ())}


def _squeezed(job: Job, outcome: Outcome, culprits: set[str], deed: str, fix: str) -> Verdict:
    outcome.squeezed_by = sorted(culprits)
    cause = f"{some_of(outcome.squeezed_by)} {deed}"
    outcome.add_note(cause)
    advice = f" {fix}." if fix else ""
    if job.setbacks.was_squeezed:
        return Verdict(job.setbacks, f"ran out of GPU memory while {cause}.{advice}")
    setbacks = job.setbacks._replace(was_squeezed=True, reruns_for_free=True)
    return Verdict(setbacks, f"ran out of GPU memory while {cause}, and will run again.{advice}")
