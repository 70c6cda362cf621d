"""Two users lease GPUs at once while their processes are killed, stopped and interrupted. Needs root.

The owners are `gpuslots run` and Snakemake. Overbooking is judged from the jobs' own start and end times,
never from the ledger.
"""

import argparse
import heapq
import math
import random
import signal
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from fractions import Fraction
from itertools import count
from typing import NamedTuple

import psutil

from tests.lab import PACKAGE, alive, until
from tests.users import ALICE, BOB, as_user, shared_python

from .bench import machine

GPUS, GPU_MIB, AT_ONCE = 4, 24576, 10


class Request(NamedTuple):
    flags: str  # for `gpuslots run`
    resources: str  # the same for a rule
    slots: Fraction | int = 1  # what it books on each GPU
    mib: int = GPU_MIB


REQUESTS = [
    *[Request("--gpus 1", "gpu=1")] * 4,
    Request("--gpus 2", "gpu=2"),
    Request("--gpus 4", "gpu=4"),
    *[Request("--jobs-per-gpu 2", "jobs_per_gpu=2", Fraction(1, 2), 12000)] * 2,
    Request("--jobs-per-gpu 3 --gpus 2", "jobs_per_gpu=3, gpu=2", Fraction(1, 3), 8000),
    Request("--gpu-mem 7000MiB", "gpu_mem_mib=7000", 0, 7000),
    Request("--gpu-mem 15000MiB", "gpu_mem_mib=15000", 0, 15000),
]
WORKFLOW_EVERY = 16  # owners; a workflow has one job of each request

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
        self.lab, self.rng = lab, random.Random(seed)
        self.python, self.command = python[0], (python[0], "-m", PACKAGE, "run")
        lab.env |= python[1]
        for path in (lab.root, lab.events):
            path.chmod(0o1777)
        (lab.events / "log").chmod(0o666)
        self.owners, self.stopped, self.order = [], [], count()
        self.kills, self.harmed, self.blows, self.crashes = defaultdict(list), set(), Counter(), []

    def run(self, leases):
        """Returns what went wrong."""
        while (more := self._starts() < leases) or self.owners:
            if more and len(self.owners) < AT_ONCE:
                self._start()
            if more and self.rng.random() < 0.08:
                with suppress(psutil.Error):
                    self._strike()
            self._tidy()
            time.sleep(0.01)
        self._tidy(until=math.inf)
        until(lambda: not any(alive(job.pid) for job in self.lab.jobs() if self._end(job) == math.inf))
        free = self.lab.start(*self.command, "--gpus", "all", "--timeout", "2s", "--", "true").wait() == 0
        return [*self.crashes, *self._overbookings(), *["a GPU is not free at the end"] * (not free)]

    def _starts(self):
        return (self.lab.events / "log").read_bytes().count(b"start")

    def _start(self):
        user = as_user(self.rng.choice([ALICE, BOB]), self.rng.choice([0o022, 0o077]))
        if len(self.lab.processes) % WORKFLOW_EVERY == 0:
            self.owners.append(self._workflow(user))
            return
        kind = self.rng.randrange(len(REQUESTS))
        command = (*self.command, *REQUESTS[kind].flags.split(), "--", *self._job(kind))
        self.owners.append(self.lab.start(*command, **user))

    def _job(self, kind):
        return self.lab.job_script, str(kind), f"sleep={self.rng.uniform(0.01, 0.3):.3f}"

    def _workflow(self, user):
        rules = (
            f"rule r{kind}:\n  resources: {request.resources}\n  shell: 'exec {' '.join(self._job(kind))}'\n"
            for kind, request in enumerate(REQUESTS)
        )
        folder = self.lab.write(f"{len(self.lab.processes)}/Snakefile", "".join(rules)).parent
        folder.chmod(0o777)
        targets = (f"r{kind}" for kind in range(len(REQUESTS)))
        command = (
            self.python,
            "-m",
            "snakemake",
            *targets,
            "--executor",
            "gpuslots",
            "-j",
            8,
            "--keep-going",
        )
        return self.lab.start(*command, cwd=folder, env={"HOME": str(folder), "USER": "soak"}, **user)

    def _strike(self):
        # The role first, since nearly all processes are waiters.
        role = self.rng.choice(["waiter", "waiter", "owner", "job"])
        jobs = {
            p.info["ppid"]: p for p in psutil.process_iter(["ppid", "name"]) if p.info["name"] == "job.sh"
        }
        owners = [owner for owner in self.owners if (owner.pid in jobs) == (role != "waiter")]
        if not owners:
            return
        owner = self.rng.choice(owners)
        victim = jobs[owner.pid] if role == "job" else psutil.Process(owner.pid)
        if self.rng.random() < 0.4:
            self.kills[victim.pid].append(time.time())
            self.harmed.add(owner)
            victim.kill()
            self.blows[f"KILL {role}"] += 1
        else:
            victim.suspend()
            # Now and then for so long that its ticket or its claim lapses.
            pause = 6 if self.rng.random() < 0.03 else self.rng.uniform(0, 0.4)
            heapq.heappush(self.stopped, (time.monotonic() + pause, next(self.order), victim))
            self.blows[f"STOP {role}"] += 1

    def _tidy(self, until=None):
        while self.stopped and self.stopped[0][0] <= (until or time.monotonic()):
            with suppress(psutil.Error):
                heapq.heappop(self.stopped)[2].send_signal(signal.SIGCONT)
        for owner in [owner for owner in self.owners if owner.poll() is not None]:
            self.owners.remove(owner)
            if "Traceback" in owner.output or (owner.returncode and owner not in self.harmed):
                self.crashes.append(f"an owner failed: {owner.output}")

    def _end(self, job):
        """A killed job notes none. Its PID may have been another victim's, minutes away."""
        kills = [moment for moment in self.kills[job.pid] if abs(moment - job.start) < 60]
        return min([job.end, *kills])

    def _overbookings(self):
        events = []
        for job in self.lab.jobs():
            if (end := self._end(job)) == math.inf:
                yield f"PID {job.pid} died, and not of our doing"
            elif end > job.start:
                events += [(job.start, 1, job), (end, -1, job)]
        running = []
        for _, change, job in sorted(events, key=lambda event: event[:2]):
            running = [*running, job] if change > 0 else [other for other in running if other is not job]
            for gpu in job.gpus.split(",") if change > 0 else ():
                here = [other for other in running if gpu in other.gpus.split(",")]
                booked = [REQUESTS[int(other.name)] for other in here]
                if sum(r.slots for r in booked) > 1 or sum(r.mib for r in booked) > GPU_MIB:
                    yield f"GPU {gpu} is overbooked by {' and '.join(map(self._describe, here))}"

    def _describe(self, job):
        return f"PID {job.pid} ({REQUESTS[int(job.name)].flags}, {job.start:.3f} to {self._end(job):.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leases", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--without-locks", action="store_true", help="show that the soak can fail")
    args = parser.parse_args()
    with machine(GPUS) as lab:
        python = shared_python(lab.root)
        if not python:
            sys.exit("The soak needs root, and a Python of this version that other users can run.")
        if args.without_locks:
            lab.env |= lab.preload(NO_LOCKS)
        soak = Soak(lab, python, args.seed)
        faults = soak.run(args.leases)
        in_workflows = sum(job.env["PWD"] != str(lab.work) for job in lab.jobs())
        print(f"{len(lab.jobs())} leases ({in_workflows} in workflows), {dict(sorted(soak.blows.items()))}")
        print(f"{len(faults)} faults", *faults[:20], sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
