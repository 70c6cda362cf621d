"""Two users lease GPUs at once while their processes are killed, stopped and interrupted. Needs root.

The owners are `gpuslots run`, Snakemake and the runners of submitted jobs, some of which are preemptible.
Overbooking is judged from the jobs' own start and end times, never from the ledger.
"""

import argparse
import fcntl
import heapq
import json
import math
import os
import random
import re
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from fractions import Fraction
from itertools import count, pairwise
from typing import NamedTuple

import psutil

from tests.lab import PACKAGE
from tests.users import ALICE, BOB, as_user, shared_python

from .bench import machine

GPUS, GPU_MIB, AT_ONCE, RAM_MB = 4, 24576, 10, 1000


class Request(NamedTuple):
    flags: str  # for `gpuslots run`
    resources: str  # the same for a rule
    gpus: int = 1
    slots: Fraction | int = 1  # what it books on each GPU
    mib: int = GPU_MIB
    ram_mb: int = 0


REQUESTS = [
    *[Request("--gpus 1", "gpu=1")] * 3,
    Request("--runtime 0.2s", "gpu=1, runtime=1"),
    Request("--gpus 2", "gpu=2", 2),
    Request("--gpus 4", "gpu=4", 4),
    *[Request("--jobs-per-gpu 2", "jobs_per_gpu=2", 1, Fraction(1, 2), 12000)] * 2,
    Request("--jobs-per-gpu 3 --gpus 2", "jobs_per_gpu=3, gpu=2", 2, Fraction(1, 3), 8000),
    Request("--gpu-mem 7000MiB", "gpu_mem_mib=7000", 1, 0, 7000),
    Request("--gpu-mem 15000MiB", "gpu_mem_mib=15000", 1, 0, 15000),
    Request("--mem 400MB", "gpu=1, mem_mb=400", ram_mb=400),
    Request("--jobs-per-gpu 2 --mem 900MB", "jobs_per_gpu=2, mem_mb=900", 1, Fraction(1, 2), 12000, 900),
]
NOTEBOOK, NOTEBOOK_SECONDS = 9, 8  # the request of a job that outlasts `KEEP_FOR`, and its length
KEEP_FOR = "1s"
WORKFLOW_EVERY = 16  # owners; a workflow has one job of each request, and a pipe
NOTEBOOK_EVERY, OUTSIDER_EVERY, NESTED_EVERY = 150, 170, 23
SUBMIT_EVERY = 5  # owners; every other one of those is preemptible, and lasts longer
STRAYS_EVERY = 131  # owners
STRAY_SECONDS, NOTICE_SECONDS = (
    6,
    5,
)  # The second is far above the usual time, since the machine is overloaded.

# One rule declares no GPU, and the other's program chooses its own.
STRAYS = """
rule undeclared:
  shell: 'ON=${{{{GPUSLOTS_UUIDS:-{first}}}}}; ON=$ON {job} on=$ON'
rule chooses:
  resources: gpu=1
  shell: 'ON={chosen} {job} on={chosen}'
"""

PIPE = """
rule write:
  output: pipe("stream")
  resources: jobs_per_gpu=2
  shell: 'exec {} > {{output}}'
rule read:
  input: "stream"
  resources: jobs_per_gpu=2
  shell: 'cat {{input}}; exec {}'
"""

# Preloaded to take locking out: every lock is granted, and none is recorded.
NO_LOCKS = """
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>
int flock(int fd, int how) { return 0; }
int fcntl64(int fd, int command, long argument) {
    return command == 37 /* F_OFD_SETLK */ ? 0 : syscall(SYS_fcntl, fd, command, argument);
}
"""


class Soak:
    def __init__(self, lab, python, seed):
        self.lab, self.rng, self.python = lab, random.Random(seed), python[0]
        lab.env |= python[1]
        for path in (lab.root, lab.events):
            path.chmod(0o1777)
        (lab.events / "log").chmod(0o666)
        (lab.gpus.folder / "procs").chmod(0o1777)
        lab.configure(f'ram = "{RAM_MB}MB"')
        self.owners, self.stopped, self.order = [], [], count()
        self.submits, self.requeues = [], 0
        self.spared = set()  # A run that is stopped or killed cannot watch its strays.
        self.harmed, self.blows, self.faults = set(), Counter(), []
        self.last_seen = {}  # when each job, by its PID and start, was last known to be alive
        self.live, self.log, self.starts = {}, open(lab.events / "log"), 0  # noqa: SIM115

    def run(self, leases):
        """Returns what went wrong."""
        has_waited = False
        while (more := self.starts < leases) or self.owners or self.live or not has_waited:
            if not (more or self.owners or has_waited):
                has_waited = True
                self.owners = [self._for_queue(uid, "wait") for uid in (ALICE, BOB)]
                self.harmed.update(self.owners)  # some of their jobs were
            if more and len(self.owners) < AT_ONCE:
                self._start()
            if more and self.rng.random() < 0.05:
                with suppress(psutil.Error, ProcessLookupError):
                    self._strike()
            self._tidy(until=None if more else math.inf)
            self._watch_jobs()
            time.sleep(0.01)
        command = (self.python, "-m", PACKAGE, "run", "--gpus", "all", "--timeout", "10s", "--", "true")
        if self.lab.start(*command).wait():
            self.faults.append("a GPU is not free at the end")
        return [*self.faults, *self._overbookings(), *self._unchecked_strays(), *self._lost_or_doubled()]

    def _start(self):
        number, kind = len(self.lab.processes), self.rng.randrange(len(REQUESTS))
        uid = self.rng.choice([ALICE, BOB])
        user = as_user(uid, self.rng.choice([0o022, 0o077]))
        env = {"ASKED": str(time.time()), "KIND": "command"}
        run, job = (self.python, "-m", PACKAGE, "run", "--keep-for", KEEP_FOR), self._job(kind)
        if number % WORKFLOW_EVERY == 0:
            self.owners.append(self._workflow(user, env))
        elif number % STRAYS_EVERY == 3:
            self.owners.append(self._strays(user, env))
            self.spared.add(self.owners[-1])
        elif number % SUBMIT_EVERY == 2:
            self._submit(uid, kind, is_preemptible=number % 2 == 0)
        elif number % OUTSIDER_EVERY == 0:
            self.lab.gpus.add_process(self.rng.randrange(GPUS), self.lab.start("sleep", 2).pid, 3000)
        else:
            if number % NOTEBOOK_EVERY == 1:
                kind, job = NOTEBOOK, self._job(NOTEBOOK, NOTEBOOK_SECONDS)
            elif number % NESTED_EVERY == 0:
                job = (*run, "--gpus", "all", "--", *job)
            self.owners.append(
                self.lab.start(*run, *REQUESTS[kind].flags.split(), "--", *job, env=env, **user)
            )

    def _for_queue(self, uid, *arguments, **env):
        env["XDG_STATE_HOME"] = f"{self.lab.root}/state{uid}"
        return self.lab.start(self.python, "-m", PACKAGE, *arguments, env=env, **as_user(uid))

    def _submit(self, uid, kind, is_preemptible):
        flags = [*REQUESTS[kind].flags.split(), *(["--preemptible"] if is_preemptible else [])]
        job = self._job(kind, 1.5 if is_preemptible else None)
        env = {"ASKED": str(time.time()), "KIND": "submitted", "USER": str(uid)}
        self.submits.append((uid, self._for_queue(uid, "submit", *flags, "--", *job, **env)))
        self.owners.append(self.submits[-1][1])

    def _lost_or_doubled(self):
        """A submitted job ends, and starts no more often than the store says."""
        for uid in (ALICE, BOB):
            stored = {
                job["id"]: job
                for job in json.loads(self._for_queue(uid, "jobs", "--json").succeeds())["jobs"]
            }
            self.requeues += sum(job["attempts"] - 1 for job in stored.values() if job["attempts"])
            printed = (re.match(r"\d+", submit.output) for user, submit in self.submits if user == uid)
            for number in (int(found[0]) for found in printed if found):
                if stored.get(number, {}).get("state", "waiting") in ("waiting", "running"):
                    yield f"submitted job {number} of user {uid} is lost"
            ours = (job.env for job in self.lab.jobs() if job.env["KIND"] == "submitted")
            starts = Counter(
                (env["GPUSLOTS_JOB_ID"], env["GPUSLOTS_ATTEMPT"]) for env in ours if env["USER"] == str(uid)
            )
            yield from (
                f"submitted job {start} has started twice" for start, count in starts.items() if count > 1
            )

    def _job(self, kind, seconds=None):
        return self.lab.job_script, str(kind), f"sleep={seconds or self.rng.uniform(0.01, 0.3):.3f}"

    def _workflow(self, user, env):
        rules = (
            f"rule r{kind}:\n  threads: {self.rng.choice([1, 1, 4])}\n  resources: {request.resources}\n"
            f"  shell: 'exec {' '.join(self._job(kind))}'\n"
            for kind, request in enumerate(REQUESTS)
        )
        pipe = PIPE.format(*(" ".join(self._job(6)) for _ in range(2)))
        targets = ("read", *(f"r{kind}" for kind in range(len(REQUESTS))))
        return self._snakemake("".join(rules) + pipe, targets, user, env)

    def _strays(self, user, env):
        job = f"exec {self.lab.job_script} stray mib=20000 sleep={STRAY_SECONDS}"
        chosen = self.lab.gpus.uuid(self.rng.randrange(GPUS))
        text = STRAYS.format(first=self.lab.gpus.uuid(0), chosen=chosen, job=job)
        return self._snakemake(text, ("undeclared", "chooses"), user, env)

    def _snakemake(self, text, targets, user, env):
        folder = self.lab.write(f"{len(self.lab.processes)}/Snakefile", text).parent
        folder.chmod(0o777)
        flags = ("--executor", "gpuslots", "-j", 6, "--keep-going", "--gpuslots-keep-for", KEEP_FOR)
        env |= {"HOME": str(folder), "USER": "soak"}
        return self.lab.start(self.python, "-m", "snakemake", *targets, *flags, cwd=folder, env=env, **user)

    def _strike(self):
        # The role first, since nearly all processes are waiters.
        role = self.rng.choice(["waiter", "waiter", "owner", "supervisor", "job", "runner"])
        victims = []
        if role == "runner":
            runners = (own for own in psutil.process_iter(["name"]) if own.info["name"] == "gpuslots-runner")
            victims = [(None, own) for own in runners if str(self.lab.root) in " ".join(own.cmdline())]
        for owner in (owner for owner in self.owners if owner not in self.spared):
            family = {p.name(): p for p in psutil.Process(owner.pid).children(recursive=True)}
            victim = family.get({"job": "job.sh", "supervisor": "gpu-supervisor"}.get(role))
            if role in ("waiter", "owner") and ("job.sh" in family) == (role == "owner"):
                victim = psutil.Process(owner.pid)
            victims += [(owner, victim)] * bool(victim)
        if not victims:
            return
        owner, victim = self.rng.choice(victims)
        blow = self.rng.choices(
            ["KILL", "STOP", "Ctrl-C"], [3, 5, 2 if owner and victim.pid == owner.pid else 0]
        )[0]
        self.blows[f"{blow} {role}"] += 1
        if blow == "STOP":
            victim.suspend()
            # Now and then for so long that its ticket or its claim lapses.
            pause = 6 if self.rng.random() < 0.03 else self.rng.uniform(0, 0.4)
            heapq.heappush(self.stopped, (time.monotonic() + pause, next(self.order), victim))
            return
        self.harmed.add(owner)
        if blow == "KILL":
            victim.kill()
        for _ in range(self.rng.randint(1, 3) if blow == "Ctrl-C" else 0):
            os.killpg(owner.pid, signal.SIGINT)
            time.sleep(self.rng.choice([0, 0.01, 0.1]))

    def _tidy(self, until=None):
        while self.stopped and self.stopped[0][0] <= (until or time.monotonic()):
            with suppress(psutil.Error):
                heapq.heappop(self.stopped)[2].send_signal(signal.SIGCONT)
        for owner in [owner for owner in self.owners if owner.poll() is not None]:
            self.owners.remove(owner)
            # Ctrl-C while Python or Snakemake starts ends in a traceback that is not ours.
            crashed = "Traceback" in owner.output and "KeyboardInterrupt" not in owner.output
            if crashed or (owner.returncode and owner not in self.harmed):
                self.faults.append(f"an owner failed: {owner.output}")

    def _watch_jobs(self):
        """A job that is ended notes nothing, so we do. While it lives, its lease must be locked."""
        for event, name, pid, moment in map(str.split, self.log.readlines()):
            if event == "start" and name != "stray":
                self.starts += 1
                variables = (self.lab.events / f"{pid}-{moment}.env").read_text()
                self.live[int(pid)] = float(moment), re.search(r"\0GPUSLOTS_LEASE=(\w+)", "\0" + variables)[1]
            else:
                self.live.pop(int(pid), None)
        for pid, (start, lease) in list(self.live.items()):
            now, leased = time.time(), self._is_locked(lease)
            if not _computes(pid):
                del self.live[pid]
            elif leased:
                self.last_seen[pid, start] = now
            else:
                self.faults.append(f"PID {pid} computes with no lease")
                del self.live[pid]

    def _is_locked(self, lease):
        with suppress(FileNotFoundError), open(self.lab.ledger / f"{lease}.lease") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _leased_jobs(self):
        return [job for job in self.lab.jobs() if job.name != "stray"]

    def _events(self):
        events = []
        for job in self._leased_jobs():
            if job.end == math.inf:
                job.end = self.last_seen.get((job.pid, job.start), job.start)
            events += [(job.start, 1, job), (job.end, -1, job)] * (job.end > job.start)
        return sorted(events, key=lambda event: event[:2])

    def _overbookings(self):
        running = []
        for _, change, job in self._events():
            running = [*running, job] if change > 0 else [other for other in running if other is not job]
            if sum(REQUESTS[int(other.name)].ram_mb for other in running) > RAM_MB:
                yield f"the RAM is overbooked by {' and '.join(map(_describe, running))}"
            for gpu in job.gpus.split(",") if change > 0 else ():
                here = [other for other in running if gpu in other.gpus.split(",")]
                booked = [REQUESTS[int(other.name)] for other in here]
                if sum(r.slots for r in booked) > 1 or sum(r.mib for r in booked) > GPU_MIB:
                    yield f"GPU {gpu} is overbooked by {' and '.join(map(_describe, here))}"

    def _unchecked_strays(self):
        """Once a stray has been noticed, it has its GPU to itself. None is stopped more than twice."""
        strays = self.lab.jobs("stray")
        others = [job for _, change, job in self._events() if change > 0]
        for stray in (job for job in strays if job.end < math.inf):
            beside = (job for job in others if stray.env["ON"] in job.env["GPUSLOTS_UUIDS"])
            if any(job.start < stray.end and job.end > stray.start + NOTICE_SECONDS for job in beside):
                yield f"the stray with PID {stray.pid} ran beside another job"
        for folder, starts in Counter(job.env["PWD"] for job in strays).items():
            if starts > 2 * 3:
                yield f"the two strays of {folder} started {starts} times"

    def figures(self):
        """Some owner is always waiting, so all idle time is time in which a job waited."""
        jobs, events = self._leased_jobs(), self._events()
        strays = self.lab.jobs("stray")
        stopped = sum(job.end == math.inf for job in strays)
        on_gpu, busy = Counter(), 0
        for (moment, change, job), (later, _, _) in pairwise(events):
            on_gpu.update(dict.fromkeys(job.gpus.split(","), change))
            busy += (later - moment) * sum(map(bool, on_gpu.values()))
        longest = {"command": 0, "submitted": 0}
        for job in (job for job in jobs if job.env["PWD"] == str(self.lab.work)):
            longest[job.env["KIND"]] = max(longest[job.env["KIND"]], job.start - float(job.env["ASKED"]))
        return (
            f"{len(jobs)} leases ({sum(job.env['PWD'] != str(self.lab.work) for job in jobs)} in workflows, "
            f"{sum(job.env['KIND'] == 'submitted' for job in jobs)} submitted, "
            f"of which {self.requeues} after giving way), "
            f"{len(strays)} starts of strays, of which {stopped} were stopped, "
            f"{dict(sorted(self.blows.items()))}\n"
            f"longest wait of a command: {longest['command']:.1f} s; "
            f"GPUs had no job {1 - busy / GPUS / (events[-1][0] - events[0][0]):.0%} of the time"
        )


def _computes(pid):
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return process.name() == "job.sh" and process.status() != psutil.STATUS_ZOMBIE
    return False


def _describe(job):
    return f"PID {job.pid} ({REQUESTS[int(job.name)].flags}, {job.start:.3f} to {job.end:.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leases", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--without-locks", action="store_true", help="show that the soak can fail")
    args = parser.parse_args()
    with machine(GPUS) as lab:
        python = shared_python(lab.root)
        if not python:
            sys.exit("The soak needs root, and a Python that other users can run.")
        if args.without_locks:
            lab.env |= lab.preload(NO_LOCKS)
        soak = Soak(lab, python, args.seed)
        faults = soak.run(args.leases)
        overbookings = [fault for fault in faults if "overbooked" in fault]
        print(
            soak.figures(), f"{len(faults)} faults", *dict.fromkeys(overbookings[:5] + faults[:15]), sep="\n"
        )
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
