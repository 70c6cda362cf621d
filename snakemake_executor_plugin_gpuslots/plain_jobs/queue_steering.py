"""What steering means for submitted jobs, which have ids and are remembered after their ends."""

from typing import TYPE_CHECKING

from ..engine.steering import Steering
from ..model.errors import Refusal
from ..model.job import Job, State
from ..model.steering import Answer, Order
from ..model.text import counted, some_of
from .selection import select
from .submission import Submitted

if TYPE_CHECKING:
    from .runner import Runner


class QueueSteering(Steering):
    def __init__(self, runner: "Runner") -> None:
        super().__init__(runner.engine)
        self._runner = runner
        self._ended: list[Submitted] = []  # those that the present order names

    def obey(self, order: Order) -> Answer:
        runner = self._runner
        runner.catch_up()
        self._ended = []
        try:
            answer = super().obey(order)
            if self._ended:
                self._for_ended(order, answer)
        except Refusal as refusal:
            answer = Answer(error=str(refusal))
        runner.catch_up()
        if runner.trouble_with_store and answer.done:
            answer.done.append(f"That is not recorded yet, since we {runner.trouble_with_store}")
        return answer

    def _select(self, order: Order) -> tuple[list[Job], list[str]]:
        rows, elsewhere = select(self._runner.store, order)
        jobs = self._runner.jobs
        self._ended = [row for row in rows if row.id not in jobs]
        return [jobs[row.id] for row in rows if row.id in jobs], [row.title for row in elsewhere]

    def _name(self, job: Job) -> str:
        return job.title.removeprefix("job ")

    def _why_unready(self, job: Job) -> str:
        return self._runner.why_unready(job)

    def _cancel(self, jobs: list[Job], order: Order) -> Answer:
        return super()._cancel(self._runner.with_their_jobs(jobs), order)

    def _requeue(self, jobs: list[Job]) -> Answer:
        """A script will submit its jobs again when it runs again."""
        running = [job for job in jobs if job.state is State.RUNNING]
        submitted = self._runner.with_their_jobs(running)[len(running) :]
        answer = super()._requeue([job for job in jobs if job not in set(submitted)] if submitted else jobs)
        self._engine.cancel(submitted)
        answer.done += self._sentence("Cancelled", submitted, "job", " that those had submitted")
        answer.requeued = [job.handle.id for job in running if job not in submitted]
        return answer

    def _prioritize(self, jobs: list[Job]) -> Answer:
        answer = super()._prioritize(jobs)
        self._runner.record_priorities()
        return answer

    def _limit(self, limit: int | None) -> Answer:
        self._runner.store.set_limit(limit)
        super()._limit(limit)
        if limit is None:
            return Answer(["The limit on your queue of submitted jobs is lifted."])
        effect = f"holds at most {counted(limit, 'GPU')}" if limit else "is paused"
        return Answer(
            [f"Your queue of submitted jobs {effect} until `gpuslots limit all`. Running jobs finish."]
        )

    def _for_ended(self, order: Order, answer: Answer) -> None:
        first = self._ended[0]
        if order.command == "requeue":
            rows = self._runner.revive(self._ended)
            names = some_of([row.title.removeprefix("job ") for row in rows])
            answer.done.append(f"Queued {counted(len(rows), 'job')} again: {names}.")
            answer.requeued += [row.id for row in rows]
            answer.error = None
        elif not answer.done:
            answer.error = f"job {first.id} has ended already: it is {first.state}."
            if order.command == "prioritize":
                answer.error += f" `gpuslots requeue {first.id}` runs it again."
