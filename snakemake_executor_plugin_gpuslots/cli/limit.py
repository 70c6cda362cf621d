"""`gpuslots limit`: change how many GPUs a live run, or the queue of submitted jobs, may hold."""

import os
import re
from argparse import Namespace
from pathlib import Path

from ..history.file import FOLDER
from ..ledger.mailbox import Silence
from ..ledger.runs import directory_key
from ..model.errors import Refusal
from ..model.run import Kind, Run
from ..model.steering import Order
from ..model.text import plain
from ..settings.table import Options
from .runs import Runs, choice, described, why_silent


def main(arguments: Namespace, options: Options) -> int:
    text = arguments.gpus.strip().lower()
    if not re.fullmatch("all|[0-9]{1,4}", text):
        raise Refusal(f"limit '{plain(text)}': give a number of GPUs, 0 to pause, or all to lift the limit.")
    runs = Runs(options)
    run = _usual(runs) if arguments.run is None else runs.named(arguments.run)
    ((_, answer),) = runs.ask([run], Order("limit", limit=None if text == "all" else int(text)))
    if isinstance(answer, Silence) or answer.error:
        raise Refusal(why_silent(run, answer) if isinstance(answer, Silence) else plain(answer.error or ""))
    if run.kind is not Kind.QUEUE:
        print(f"In {described(run)}:")
    print(*map(plain, answer.done), sep="\n")
    for inner in runs.own(Kind.WORKFLOW) if run.kind is Kind.QUEUE else ():
        if inner.job_id:
            print(
                f"Job {inner.job_id} is a batch or a workflow, which has a limit of its own. "
                f"To set that, use `gpuslots limit {text} --run {inner.short_id}`."
            )
    return 0


def _usual(runs: Runs) -> Run:
    """Choose the run of this directory, or else the user's only run, or else their queue."""
    here = runs.here() if runs.own(Kind.WORKFLOW) or not runs.submitted.exists else []
    found = here or runs.own(Kind.WORKFLOW)
    if found[1:]:
        raise choice("several runs could be meant", found)
    if found and not here and _is_in_another_project(found[0]):
        raise choice("no run of this directory is live, but you have one elsewhere", found)
    return found[0] if found else runs.queue


def _is_in_another_project(run: Run) -> bool:
    """In another project's directory the user means that project's run, though it may just have ended."""
    here = Path.cwd()
    for folder in [here, *here.parents]:
        if directory_key(str(folder)) in run.directories:
            return False
        if os.path.exists(folder / FOLDER):
            return True
    return False
