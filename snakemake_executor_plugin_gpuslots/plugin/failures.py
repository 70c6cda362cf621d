"""The one place that decides what follows a GPU job's failure."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from ..broker.broker import Broker
from ..gpus.monitor import Watch
from ..model.errors import Refusal
from ..model.job import Failure, Job, Outcome
from ..model.request import WHOLE, Request
from ..model.waiting import WaitCause
from ..planning.queue import Task
from .internals import Handle

_OWN_FAULTS = (Failure.ERROR, Failure.SIGNAL, Failure.OUT_OF_MEMORY, Failure.TIME_LIMIT)


class Reruns:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self.to_repeat: set[Handle] = set()  # without spending a retry
        self._alone: set[Handle] = set()
        self._squeezed: set[Handle] = set()  # those that have had their free rerun for that
        self._moved: set[Handle] = set()  # and those that have had it for a broken GPU
        self._accusations: dict[Handle, tuple[str, str]] = {}  # a GPU's UUID, and why
        self._failed_on: defaultdict[Handle, set[str]] = defaultdict(set)
        self._avoided: object = frozenset(), frozenset()

    @property
    def suspects(self) -> dict[str, str]:
        """Why the run avoids each, by UUID."""
        return dict(reversed(self._accusations.copy().values()))

    def judge(self, job: Job, outcome: Outcome, watch: Watch) -> str | None:
        """Put the job into `to_repeat` if the failure was not its own. Returns what to say of it."""
        if outcome.cause not in _OWN_FAULTS:
            return None
        verdict = self._of_hardware(job, outcome)
        if not verdict and outcome.out_of_memory:
            verdict = self._of_memory(job, outcome, watch)
        if job.handle not in self.to_repeat:
            self._failed_on[job.handle].update(gpu.uuid for gpu in job.gpus)
        return verdict

    def adapt(self, task: Task, requests: tuple[Request, ...]) -> tuple[Request, ...]:
        """What a waiting task should ask for, after what its earlier attempts and other jobs have shown."""
        handles = [job.handle for job in task.jobs]
        if not self._alone.isdisjoint(handles):
            # Jobs that must run together may have to share with each other.
            change = {"company": task.jobs[0].label} if handles[1:] else {"share": WHOLE}
            requests = tuple(replace(job.request, **change) for job in task.jobs if job.request)
        tried = {uuid for handle in handles for uuid in self._failed_on.get(handle, ())}
        for uuids in (self.suspects, tried):
            requests = self._without(requests, uuids) or requests
        return requests

    def have_news(self, now: float) -> bool:
        """Whether `adapt` would answer differently for a task that waits."""
        news = False
        for lane in self._broker.queue.gpu_lanes:
            # A retry waits for a GPU that it has not tried, but not beside an idle one for ever.
            stuck = lane.wait and lane.wait.cause is WaitCause.OUTSIDE
            if stuck or (lane.blocked_since and now - lane.blocked_since > self._broker.options.keep_for):
                news |= any([self._failed_on.pop(job.handle, None) for job in lane.first.jobs])  # noqa: C419
        before = self._avoided
        self._avoided = (frozenset(self.suspects), frozenset(self._broker.unavailable))
        return news or before != self._avoided

    def _without(self, requests: tuple[Request, ...], uuids: Collection[str]) -> tuple[Request, ...] | None:
        """None if too few GPUs that work would be left."""

        def narrowed(left_out: Collection[str]) -> tuple[Request, ...]:
            return tuple(replace(r, gpus=tuple(u for u in r.gpus if u not in left_out)) for r in requests)

        enough = uuids and requests and self._broker.could_fit(narrowed({*uuids, *self._broker.unavailable}))
        return narrowed(uuids) if enough else None

    def _of_hardware(self, job: Job, outcome: Outcome) -> str | None:
        """Quick failures alone prove nothing: bad jobs all land on the GPU that they keep freeing."""
        machine = self._broker.machine
        handle = job.handle
        machine.read(load=True)
        lost = [machine.lost[gpu.uuid] for gpu in job.gpus if gpu.uuid in machine.lost]
        if not lost and not (outcome.hardware_error and len(job.gpus) == 1):
            return None
        if not lost and handle in self._moved:
            earlier = self._accusations.get(handle)
            if earlier and earlier[0] != job.gpus[0].uuid:
                del self._accusations[handle]
                return "failed alike on a second GPU, so neither is blamed for it."
            return None
        outcome.cause = Failure.BROKEN_GPU
        outcome.note = lost[0] if lost else outcome.hardware_error
        if not lost:
            self._accusations[handle] = job.gpus[0].uuid, f"{job.label} failed there with '{outcome.note}'"
        assert job.request
        if handle in self._moved or not self._without((job.request,), {*self.suspects, *machine.lost}):
            return "met a broken GPU, and has no other to try. `gpuslots doctor` checks them."
        self._moved.add(handle)
        self.to_repeat.add(handle)
        avoided = f"This run avoids GPU {job.gpus[0].label} from now on."
        return f"will run again on another GPU. {f'{lost[0]}.' if lost else avoided}"

    def _of_memory(self, job: Job, outcome: Outcome, watch: Watch) -> str:
        if watch.crowded and job.handle not in self._alone:
            outcome.squeezed_by = (
                sorted(watch.greedy) if (outcome.peak_mib or 0) <= (job.share_mib or 0) else []
            )
            self._alone.add(job.handle)
            self.to_repeat.add(job.handle)
            return "ran out of memory on a GPU that auto had shared, and will run again alone"
        with suppress(Refusal):
            watch.greedy |= self._broker.greedy_neighbours(job)
        if watch.greedy and (outcome.peak_mib or 0) <= (job.share_mib or 0):
            outcome.squeezed_by = sorted(watch.greedy)
            text = (
                f"ran out of GPU memory while {', '.join(outcome.squeezed_by)} exceeded its share of the GPU"
            )
            if job.handle not in self._squeezed:
                self._squeezed.add(job.handle)
                self.to_repeat.add(job.handle)
                text += ", and will run again"
            return f"{text}. Raise that job's gpu_mem."
        if watch.shared:
            return "ran out of GPU memory on a shared GPU. Raise its gpu_mem, or write jobs_per_gpu=1."
        return "ran out of GPU memory while alone on its GPU. It needs a smaller batch or a larger GPU."
