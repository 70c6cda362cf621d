"""`gpuslots prioritize`: move jobs to the front of their own run."""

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
        return _prioritize_submitted(runs.queue, arguments.job)
    run = runs.choose_to_change(arguments.run)
    return show(run, runs.ask(run, Order("prioritize", arguments.job)))


def _prioritize_submitted(queue: OwnQueue, words: list[str]) -> int:
    jobs = queue.named(words)
    if all(job.state.is_final for job in jobs):
        raise Refusal(f"job {jobs[0].id} has ended already. `gpuslots requeue {jobs[0].id}` runs it again.")
    waiting = in_state(jobs, State.WAITING)
    queue.store.prioritize(job.id for job in waiting)
    tell("Moved", waiting, more=" to the front of your queue")
    tell("Already running are", in_state(jobs, State.RUNNING))
    return 0
