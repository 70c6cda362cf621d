"""The engine under random events, with real processes and a real ledger."""

import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from snakemake_executor_plugin_gpuslots.broker.broker import Broker
from snakemake_executor_plugin_gpuslots.engine.front_end import Offer
from snakemake_executor_plugin_gpuslots.history.file import History
from snakemake_executor_plugin_gpuslots.model.job import Job, Spec, State
from snakemake_executor_plugin_gpuslots.model.messages import Messages
from snakemake_executor_plugin_gpuslots.model.request import Request
from snakemake_executor_plugin_gpuslots.plain_jobs.front_end import Command, CommandFrontEnd
from snakemake_executor_plugin_gpuslots.planning.queue import Rank
from snakemake_executor_plugin_gpuslots.processes.end_file import EndFile
from snakemake_executor_plugin_gpuslots.settings.table import Options

from ..lab import REPO

JOBS = 25


class Chaos(CommandFrontEnd):
    """Jobs that succeed, fail or lack their result, some of which need others."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.said = []
        options = Options(lock_dir=os.environ["SNAKEMAKE_GPUSLOTS_LOCK_DIR"], grace=0.1)
        broker = Broker(options, Messages(lambda level, line: self.said.append(line)))
        super().__init__(broker, History(Path.cwd() / "history", broker.messages), JOBS)
        requests = [broker.resolve(Request(count)) for count in (1, 1, 2)]
        self.jobs = [
            Job("job", {"i": str(i)}, Spec(self.rng.choice(requests), grace=0.1, retries=1))
            for i in range(JOBS)
        ]
        self.needs = {job: self.rng.choice([None, None, *self.jobs[:i]]) for i, job in enumerate(self.jobs)}
        self.settlings = Counter()
        self.did_well = set()
        self.is_over = threading.Event()

    def prepare(self, attempt):
        script = f"sleep {self.rng.uniform(0, 0.1):.3f}; exit {self.rng.choice([0, 0, 0, 0, 1])}"
        return Command(["sh", "-c", script], os.environ, os.devnull, EndFile(""), {})

    def judge(self, attempt, exited_well):
        assert attempt.holding.is_released, "a lease outlives its job"
        if exited_well and self.rng.random() < 0.9:
            self.did_well.add(attempt.job)
        return attempt.job in self.did_well

    def returned(self, attempt):
        pass

    def settled(self, job, outcome):
        self.settlings[job] += 1

    def next_round(self):
        ready = [job for job, needed in self.needs.items() if not needed or needed.state is State.DONE]
        self.engine.offer([Offer({job: job.spec}, (), Rank()) for job in ready])
        super().next_round()
        if not self.engine.attempts and (self.engine.stopping or not self.engine.jobs):
            self.is_over.set()

    def play(self):
        self.loop.start("chaos", [])
        followers = {job: [own for own in self.jobs if self.needs[own] is job] for job in self.jobs}
        self.loop.inbox.call(self.engine.expect, followers)
        self.wake()
        while not self.is_over.wait(0.03):
            self.disturb()
            self.wake()
        self.loop.close(lambda attempt: False)

    def disturb(self):
        ledger = self.engine.broker.options.lock_dir
        job = self.rng.choice(self.jobs)
        event = self.rng.choices(["none", "cancel", "requeue", "break", "interrupt"], [60, 5, 30, 4, 0.7])[0]
        if event == "cancel":
            self.loop.inbox.call(self.engine.cancel, [job])
        elif event == "requeue":
            self.loop.inbox.call(self.engine.requeue, [job])
        elif event == "interrupt":
            self.loop.interrupt(signal.SIGINT)
        elif event == "break":
            with suppress(FileNotFoundError, FileExistsError):  # the run may make it anew meanwhile
                os.rename(ledger, f"{ledger}.{time.monotonic()}")
                os.symlink("/nowhere", ledger)
                time.sleep(0.1)
                os.unlink(ledger)


def check(seed):
    run = Chaos(seed)
    run.play()
    assert not run.loop.has_failed, run.said
    assert all(job.state.is_final and run.settlings[job] == 1 for job in run.jobs), run.settlings
    assert {job for job in run.jobs if job.state is State.DONE} == run.did_well
    assert all(
        job.starts == 0 for job, needed in run.needs.items() if needed and needed.state is not State.DONE
    )
    assert not run.engine.broker.held and not run.engine.broker.ledger.read(run.engine.broker.pool).leases


def time_left_of_late_jobs():
    run = Chaos(seed=0)
    run.engine.progress.foretell()
    run.engine.expect(dict.fromkeys(run.jobs, ()))
    return run.engine.progress.ends


def printed(lab, call):
    """By a process that has the lab's GPUs."""
    code = f"import sys; sys.path.insert(0, '{REPO}'); from {__name__} import *; print({call})"
    return lab.start(sys.executable, "-c", code).succeeds().strip()


@pytest.mark.parametrize("seed", range(8))
def test_each_job_reaches_one_final_state_and_no_lease_outlives_it(lab, seed):
    printed(lab, f"check({seed})")


def test_a_time_left_from_before_there_were_jobs_is_forgotten(lab):
    assert printed(lab, "time_left_of_late_jobs()") == "None"
