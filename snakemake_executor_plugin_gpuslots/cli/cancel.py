"""`gpuslots cancel`: end or drop submitted jobs, some of a run's jobs, or a `gpuslots run`."""

from argparse import Namespace

from ..model.errors import Refusal
from ..model.job import State
from ..model.run import Run
from ..model.steering import Order
from ..model.text import plain
from ..settings.table import Options
from .steer import Runs, listing, own, show
from .submitted import OwnQueue, are_numbers, in_state, tell


def main(arguments: Namespace, options: Options) -> int:
    runs = Runs(options)
    words = arguments.job
    order = Order("cancel", words)
    named = runs.commands_named(words) if arguments.run is None else []
    if named and (own(named) or not own(runs.workflows)):
        return _cancel_command(runs, own(named) or named, order)
    if runs.mean_the_queue(arguments.run, words):
        return _cancel_submitted(runs.queue, words)
    commands = runs.commands()
    run = runs.choose_to_change(arguments.run, commands)
    if run in runs.commands_named(words):
        order.words = [run.name]
    return show(run, runs.ask(run, order))


def _cancel_command(runs: Runs, named: list[Run], order: Order) -> int:
    text = plain(" ".join(order.words))
    if are_numbers(order.words) and runs.queue.find(int(text)):
        raise Refusal(
            f"{text} is both a submitted job's id and the PID of a `gpuslots run`. "
            f"Add --run queue for the first, or --run {named[0].short_id} for the second."
        )
    # A job of this directory's run goes before a command that has its name.
    if len(here := own(runs.here)) == 1 and (answer := runs.ask(here[0], order)).matched:
        return show(here[0], answer)
    if named[1:]:
        raise Refusal(listing(f"{len(named)} commands are called '{text}'", named))
    return show(named[0], runs.ask(named[0], Order("cancel", [named[0].name])))


def _cancel_submitted(queue: OwnQueue, words: list[str]) -> int:
    jobs = queue.named(words)
    cancelled = queue.store.cancel(job.id for job in jobs if not job.state.is_final)
    if not cancelled:
        raise Refusal(
            f"job {jobs[0].id} has ended already: it is {queue.by_ids([str(jobs[0].id)])[0].state}."
        )
    queue.pass_on_wishes(cancelled)
    tell("Ending", in_state(cancelled, State.RUNNING), "running job")
    tell("Dropped", in_state(cancelled, State.WAITING), "waiting job")
    return 0
