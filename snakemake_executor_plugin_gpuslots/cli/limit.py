"""`gpuslots limit`: change how many GPUs a live run, or the queue of submitted jobs, may hold."""

import re
from argparse import Namespace

from ..model.errors import Refusal
from ..model.steering import Order
from ..model.text import counted, plain
from ..settings.table import Options
from .steer import Runs, show


def main(arguments: Namespace, options: Options) -> int:
    text = arguments.gpus.strip().lower()
    if not re.fullmatch("all|[0-9]{1,4}", text):
        raise Refusal(f"limit '{plain(text)}': give a number of GPUs, 0 to pause, or all to lift the limit.")
    limit = None if text == "all" else int(text)
    runs = Runs(options)
    if runs.mean_the_queue(arguments.run):
        runs.queue.store.set_limit(limit)
        print(_of_queue(limit))
        return 0
    run = runs.choose_to_change(arguments.run)
    return show(run, runs.ask(run, Order("limit", limit=limit)))


def _of_queue(limit: int | None) -> str:
    if limit is None:
        return "The limit on your queue of submitted jobs is lifted."
    effect = f"holds at most {counted(limit, 'GPU')}" if limit else "is paused"
    return f"Your queue of submitted jobs {effect} until `gpuslots limit all`. Jobs that are running finish."
