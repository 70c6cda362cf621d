"""Runs a batch's Snakemake, and tells the user only what a batch's user needs."""

import io
import os
import re
import runpy
import sys
import threading
import time
from collections import deque
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from ..history.file import FOLDER, History, PastRun
from ..ledger.ledger import Ledger
from ..ledger.runs import live_runs
from ..model.errors import Refusal
from ..model.job import Failure
from ..model.text import counted, job_label, plain
from ..recipes import Recipe
from ..report import words
from ..settings.table import Options
from . import messages

_PROGRESS_SECONDS = 0.5
_MAX_SHOWN = 200  # characters of a command


class BatchOutput(io.TextIOBase):
    """Takes the place of Snakemake's stdout and stderr."""

    def __init__(self, options: Options, dry_run: bool) -> None:
        self._options = options
        self._dry_run = dry_run
        self._shown: dict[str, str] = {}  # each job as its user wrote it, by label
        self._listed: set[str] = set()  # the names of the jobs that Snakemake has shown
        self._others: deque[str] = deque(maxlen=15)  # its lines since our last, in case it fails
        self._told = "", 0.0  # the last count of jobs that we gave, and when
        self._interrupted = False
        self._ended = threading.Event()

    def write(self, text: str) -> int:
        for line in filter(str.strip, text.split("\n")):
            if line.startswith("    wildcards: name="):
                self._listed.add(line.partition("=")[2])
            self._interrupted |= line.startswith("Terminating processes on user request")
            if re.match(r"gpuslots: [0-9]+ of [0-9]+ jobs? done; ", line):
                self._say_progress(line.removeprefix("gpuslots: "))
            elif ours := re.match(r"(?:\w*Error:)?\s*gpuslots: (.*)", line):
                shown = self._shown.get(ours[1].partition(" starts on ")[0])
                messages.say(plain(in_our_flags(ours[1])) + (f": {shown}" if shown else ""))
                self._others.clear()
            else:
                self._others.append(line)
        return len(text)

    def run(self, recipe: Recipe, rule: str, flags: list[str]) -> int:
        """In this very process, so that signals and the terminal reach it as they reach any Snakemake."""
        self._shown = {
            job_label(rule, recipe.wildcards(name)): _cut(recipe.shown(name)) for name in recipe.names
        }
        began = time.time()
        failed = False
        sys.argv = ["snakemake", *flags]
        progress = threading.Thread(target=self._tell_progress, daemon=True)
        progress.start()
        try:
            with redirect_stdout(self), redirect_stderr(self):
                runpy.run_module("snakemake", run_name="__main__")
        except SystemExit as end:
            failed = bool(end.code)
        finally:
            self._ended.set()
            progress.join()
        runs = (
            run
            for run in History(Path.cwd() / FOLDER, messages).runs(time.time())
            if run.begin.pid == os.getpid()
        )
        run = next((run for run in runs if run.begin.started > began - 1), None)
        if failed:
            return self._explain(run)
        total = counted(len(self._shown), "job")
        if self._dry_run:
            sys.stdout.writelines(
                f"{plain(recipe.shown(name))}\n" for name in recipe.names if name in self._listed
            )
            messages.say(f"{len(self._listed)} of {total} would run.")
        elif run:
            messages.say(f"all is done. The logs are in {plain(os.path.dirname(recipe.log))}.")
        else:
            messages.say(
                f"nothing to do: {plain(recipe.outdir)} has {total} as done. --force runs all again."
            )
        return 0

    def _tell_progress(self) -> None:
        directory = Ledger(self._options, inside=None).directory
        told = None
        while not self._ended.wait(_PROGRESS_SECONDS):
            with suppress(Refusal):
                for run in (run for run in live_runs(directory) if run.pid == os.getpid()):
                    if run.jobs_done != told and run.ends and run.jobs_running:
                        told = run.jobs_done
                        self._say_progress(words.progress(run))

    def _say_progress(self, text: str) -> None:
        """The run says the same now and then."""
        done = text.partition(";")[0]
        now = time.monotonic()
        if done != self._told[0] or now > self._told[1] + 30:
            self._told = done, now
            messages.say(text)

    def _explain(self, run: PastRun | None) -> int:
        jobs = [job for job in words.failures(run)[0] if job.failure != Failure.INTERRUPTED] if run else []
        if not jobs and not self._interrupted:
            for line in self._others:
                messages.error(plain(line))
        if run:
            messages.say("a second call without --force runs only what is not done.")
        for job in jobs:
            log = f" Its log is {plain(job.log)}" if job.log else ""
            messages.error(f"`{self._shown.get(job.label, job.label)}` {words.what_happened(job)}.{log}")
        return 130 if self._interrupted else 1 if run else 2


def in_our_flags(text: str) -> str:
    """A message that was written for a Snakemake command line."""
    return re.sub(r"(?<!\S)(columns|flags|prologue)= ?", r"--\1 ", text).replace("--gpuslots-", "--")


def _cut(text: str) -> str:
    return plain(text[:_MAX_SHOWN]) + "..." * (len(text) > _MAX_SHOWN)
