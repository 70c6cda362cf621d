"""`gpuslots limit`: change how many GPUs a live run may hold."""

import re
from argparse import Namespace

from ..model.errors import Refusal
from ..model.steering import Order
from ..model.text import plain
from ..settings.table import Options
from .steer import Runs, show


def main(arguments: Namespace, options: Options) -> int:
    text = arguments.gpus.strip().lower()
    if not re.fullmatch("all|[0-9]{1,4}", text):
        raise Refusal(f"limit '{plain(text)}': give a number of GPUs, 0 to pause, or all to lift the limit.")
    runs = Runs(options)
    run = runs.choose_to_change(arguments.run)
    return show(run, runs.ask(run, Order("limit", limit=None if text == "all" else int(text))))
