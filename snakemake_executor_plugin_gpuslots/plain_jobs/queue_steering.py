"""What steering means for submitted jobs, which have ids and are remembered after their ends."""

from typing import TYPE_CHECKING

from ..engine.steering import Steering
from ..model.errors import Refusal
from ..model.job import Job, State
from ..model.steering import Answer, Order
from ..model.text import counted, some_of
from . import rewrites
from .cleaning import clean
from .selection import as_ranges, jobs_of_scripts, select
from .submission import Submitted

if TYPE_CHECKING:
    from .queue_front_end import QueueFrontEnd


class QueueSteering(Steering):
    """It carries out the orders for a queue, on the engine's thread."""

    def __init__(self, queue: "QueueFrontEnd") -> None:
        super().__init__(queue.engine)
        self._queue_front_end = queue
        self._ended: list[Submitted] = []  # The present order names these jobs too.

    def obey(self, order: Order) -> Answer:
        queue = self._queue_front_end
        queue.catch_up()
        self._ended = []
        try:
            if order.command == "clean":
                return clean(queue.store, queue.history, order)
            answer = super().obey(order)
            if self._ended:
                self._for_ended(order, answer)
        except Refusal as refusal:
            answer = Answer(error=str(refusal))
        queue.catch_up()
        if queue.trouble_with_store and answer.done:
            answer.done.append(f"That is not recorded yet, since we {queue.trouble_with_store}")
        return answer

    def _select(self, order: Order) -> tuple[list[Job], list[str]]:
        """Words name no job that is done, or one slip would run a month's work again."""
        queue = self._queue_front_end
        rows, elsewhere = select(queue.store, order.words, order.directory, order.failed, ended_too=False)
        if order.command == "requeue":  # A script will submit its jobs again when it runs again.
            scripts = [row for row in rows if row.state is not State.WAITING and not self._why_not_again(row)]
            theirs = {row.id for row in jobs_of_scripts(queue.store, scripts)}
            rows = [row for row in rows if row.id not in theirs]
        self._ended = [row for row in rows if row.id not in queue.jobs and row.state.is_final]
        return [queue.jobs[row.id] for row in rows if row.id in queue.jobs], [row.title for row in elsewhere]

    def _name(self, job: Job) -> str:
        return job.title.removeprefix("job ")

    def _why_unready(self, job: Job) -> str:
        return self._queue_front_end.why_unready(job)

    def _cancel(self, jobs: list[Job], order: Order) -> Answer:
        answer = super()._cancel(jobs, order)
        self._cancel_jobs_of([*(job.handle for job in jobs), *self._ended], answer)
        return answer

    def _requeue(self, jobs: list[Job]) -> Answer:
        if ending := [job for job in jobs if job not in self._engine.jobs]:
            return Answer(error=f"{self._named(ending)} is being cancelled. Requeue it once it has ended.")
        running = [job.handle for job in jobs if job.state is State.RUNNING]
        answer = super()._requeue(jobs)
        self._cancel_jobs_of(running, answer)
        answer.requeued = [row.id for row in running]
        return answer

    def _prioritize(self, jobs: list[Job]) -> Answer:
        self._engine.progress.lay_out(self._engine.jobs)  # Only then does a whole chain of --after move up.
        answer = super()._prioritize(jobs)
        self._queue_front_end.record_priorities()
        return answer

    def _limit(self, limit: int | None) -> Answer:
        self._queue_front_end.store.set_limit(limit)
        super()._limit(limit)
        if limit is None:
            return Answer(["The limit on your queue of submitted jobs is lifted."])
        effect = f"holds at most {counted(limit, 'GPU')}" if limit else "is paused"
        return Answer(
            [f"Your queue of submitted jobs {effect} until `gpuslots limit all`. Running jobs finish."]
        )

    def _cancel_jobs_of(self, scripts: list[Submitted], answer: Answer) -> None:
        jobs = self._queue_front_end.cancel_jobs_of(scripts)
        answer.done += self._sentence("Cancelled", jobs, "job", " that a script had submitted")

    def _for_ended(self, order: Order, answer: Answer) -> None:
        first = self._ended[0]
        if order.command == "requeue":
            self._revive(answer)
        elif not answer.done:
            answer.error = f"job {first.id} has ended already: it is {first.state}."
            if order.command == "prioritize":
                answer.error += f" `gpuslots requeue {first.id}` runs it again."

    def _revive(self, answer: Answer) -> None:
        refused = {row.id: why for row in self._ended if (why := self._why_not_again(row))}
        if wanted := [row for row in self._ended if row.id not in refused]:
            self._cancel_jobs_of(wanted, answer)
            rows = self._queue_front_end.revive(wanted)
            answer.requeued += [row.id for row in rows]
            answer.error = None
            if rows:
                names = some_of([row.title.removeprefix("job ") for row in rows])
                answer.done.append(f"Queued {counted(len(rows), 'job')} again: {names}.")
            skipped = {row.id for row in wanted}.difference(answer.requeued)
            refused |= dict.fromkeys(skipped, "it needs a job that has not succeeded. Requeue that one")
        if refused:
            first = min(refused)
            others = f" Nor can {as_ranges(refused.keys() - {first})}." if len(refused) > 1 else ""
            answer.error = f"job {first} cannot run again: {refused[first]}.{others}"

    def _why_not_again(self, row: Submitted) -> str | None:
        if row.rewritten:
            return rewrites.reason(row.rewritten)
        if not self._queue_front_end.store.has_variables(row):
            return "it ended over 30 days ago, and its variables are gone. Submit it again"
        return None
