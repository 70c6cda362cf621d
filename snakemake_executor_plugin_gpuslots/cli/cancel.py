"""`gpuslots cancel`: end or drop some of a run's jobs, or a `gpuslots run`."""

from argparse import Namespace

from ..model.errors import Refusal
from ..model.lease import MAX_LABEL
from ..model.steering import Order
from ..model.text import plain
from ..settings.table import Options
from .steer import Runs, listing, own, show


def main(arguments: Namespace, options: Options) -> int:
    runs = Runs(options)
    order = Order("cancel", arguments.job)
    commands = runs.commands()
    label = plain(" ".join(arguments.job))[:MAX_LABEL]
    named = [command for command in commands if command.name == label]
    if arguments.run is not None or not named or (not own(named) and own(runs.workflows)):
        run = runs.choose_to_change(arguments.run, commands)
        return show(run, runs.ask(run, order))
    # A job of this directory's run goes before a command that has its name.
    if len(here := own(runs.here)) == 1 and (answer := runs.ask(here[0], order)).matched:
        return show(here[0], answer)
    named = own(named) or named
    if named[1:]:
        raise Refusal(listing(f"{len(named)} commands have the label '{label}'", named))
    return show(named[0], runs.ask(named[0], order))
