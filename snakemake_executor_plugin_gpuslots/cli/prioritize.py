"""`gpuslots prioritize`: move jobs to the front of their own run."""

from argparse import Namespace

from ..model.steering import Order
from ..settings.table import Options
from .steer import Runs, show


def main(arguments: Namespace, options: Options) -> int:
    runs = Runs(options)
    run = runs.choose_to_change(arguments.run)
    return show(run, runs.ask(run, Order("prioritize", arguments.job)))
