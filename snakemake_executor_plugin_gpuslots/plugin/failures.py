"""The one place that decides what follows a GPU job's failure."""

from contextlib import suppress

from msgspec.structs import replace

from ..broker.broker import Broker
from ..gpus.monitor import Watch
from ..model.errors import Refusal
from ..model.job import Job, Outcome
from ..model.messages import Messages
from ..model.request import WHOLE
from .internals import Handle


class Failures:
    def __init__(self, broker: Broker, messages: Messages) -> None:
        self._broker, self._messages = broker, messages
        self.to_repeat: set[Handle] = set()  # without spending a retry
        self._alone: set[Handle] = set()

    def judge(self, job: Job, outcome: Outcome, watch: Watch, log: str | None) -> bool:
        """Tell the user what happens next, and the caller whether the job runs again for free."""
        if outcome.out_of_memory and watch.crowded:
            self._messages.say(
                f"{job.label} ran out of memory on a GPU that auto had shared, and will run again alone"
            )
            self._alone.add(job.handle)
            self.to_repeat.add(job.handle)
            return True
        if outcome.out_of_memory:
            with suppress(Refusal):
                watch.greedy |= self._broker.greedy_neighbours(job)
            self._messages.error(f"{job.label} ran out of GPU memory {_circumstances(watch)}")
        if log:
            self._messages.error(f"the output of {job.label} is in {log}")
        return False

    def adapt(self, job: Job) -> None:
        """Change a new attempt by what the earlier ones showed."""
        if job.request and job.handle in self._alone:
            job.request, job.auto = replace(job.request, share=WHOLE), False


def _circumstances(watch: Watch) -> str:
    if watch.greedy:
        greedy = ", ".join(sorted(watch.greedy))
        return f"while {greedy} exceeded its share of the GPU. Raise that job's gpu_mem."
    if watch.shared:
        return "on a shared GPU. Raise its gpu_mem, or give it a GPU of its own with jobs_per_gpu=1."
    return "while alone on its GPU. It needs a smaller batch or model, or a larger GPU."
