"""`gpuslots requeue`: stop a running job and put it back, or run an ended submitted job again."""

from argparse import Namespace

from ..model.errors import Refusal
from ..model.job import State
from ..model.steering import Order
from ..settings.table import Options
from .steer import Runs, show
from .submitted import OwnQueue, in_state, tell


def main(arguments: Namespace, options: Options) -> int:
    runs = Runs(options)
    if runs.mean_the_queue(arguments.run, arguments.job):
        return _requeue_submitted(runs.queue, arguments.job)
    run = runs.choose_to_change(arguments.run)
    return show(run, runs.ask(run, Order("requeue", arguments.job)))


def _requeue_submitted(queue: OwnQueue, words: list[str]) -> int:
    """Words name only jobs that have not ended, or one slip would run a month's work again."""
    jobs = queue.named(words)
    queue.store.requeue(job.id for job in jobs)
    queue.ensure_runner()
    if len(in_state(jobs, State.WAITING)) == len(jobs):
        raise Refusal(f"job {jobs[0].id} is waiting already. `gpuslots prioritize` moves it to the front.")
    tell("Stopping", in_state(jobs, State.RUNNING), more=", to start again")
    tell("Queued", [job for job in jobs if job.state.is_final], more=" again")
    return 0
