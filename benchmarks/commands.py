"""The queue of submitted jobs beside task-spooler (`tsp`), batches, and giving way with real processes."""

import argparse
import os
import time
from itertools import pairwise
from statistics import median

import psutil
from msgspec.structs import replace

from snakemake_executor_plugin_gpuslots.plain_jobs.store import Store
from tests.lab import until

from .bench import machine, seconds
from .overhead import compare


def runner(lab):
    return psutil.Process(until(lambda: lab.status()["runs"])[0]["pid"])


def spooler(lab):
    """With one slot, which is taken."""
    lab.env |= {"TS_SOCKET": f"{lab.root}/tsp", "TMPDIR": str(lab.root)}
    lab.start("tsp", lab.job_script, "spooled", "hold").succeeds()


def submitting(lab):
    def submit():
        return seconds(lab, "gpuslots", "submit", "--devices", 0, "python", "train.py", "--seed", 1)

    def run():
        return seconds(lab, "gpuslots", "run", "--devices", 1, "--", "true")

    spooler(lab)
    lab.submit("holder", "--devices", 0)
    submit()
    compare("submit, against gpuslots run -- true", submit, run, 31)
    compare("submit, against tsp", submit, lambda: seconds(lab, "tsp", "true"), 11)
    _fill_queue(lab, 10_000)
    until(lambda: lab.status()["runs"][0]["jobs_total"] > 10_000)
    compare("submit with 10,000 stored, against gpuslots run -- true", submit, run, 31)
    for flags in ([], ["--json"]):
        took = median(seconds(lab, "gpuslots", "jobs", *flags) for _ in range(5))
        print(f"jobs {' '.join(flags)} with 10,000 waiting: {took:.2f} s")
    process = runner(lab)
    before = sum(process.cpu_times()[:2])
    time.sleep(60)
    spent = sum(process.cpu_times()[:2]) - before
    print(f"their runner: {process.memory_info().rss / 1e6:.0f} MB, {spent / 60:.1%} of a core")


def _fill_queue(lab, jobs):
    store = Store(*lab.root.glob("state/gpuslots/*"))
    last = store.all()[-1]
    for seed in range(jobs):
        command = [*last.submission.command[:-1], str(seed)]
        store.add(replace(last.submission, command=command), store.environment(last))


def handover(lab):
    spooler(lab)
    lab.gpus.show(1)
    lab.submit("holder")
    for _ in range(21):
        lab.submit("ours", job="sleep=0.1")
        lab.start("tsp", lab.job_script, "theirs", "sleep=0.1").succeeds()
    for name, holder in (("ours", "holder"), ("theirs", "spooled")):
        lab.release(holder)
        lab.started(name, 21)
        print(f"from one job's end to the next one's start, {name}: {_median_gap(lab.jobs(name))}")
    gaps = []
    for number in range(11):
        lab.hold(f"colleague{number}")
        waiting = lab.submit(f"after{number}", job="")
        until(lambda: lab.status()["waiting"])
        lab.release(f"colleague{number}")
        lab.stdout("wait", waiting)
        gaps.append(lab.jobs("after")[-1].start - lab.jobs("colleague")[-1].end)
    print(f"the same after another run's job: {1000 * median(gaps):.0f} ms")


def _median_gap(jobs):
    return f"{1000 * median(after.start - before.end for before, after in pairwise(jobs)):.0f} ms"


def batch(lab):
    def first_start(lines):
        commands = (f"$JOB line hold seed={n} model=m{n % 7} 2>&1 | tee log{n}\n" for n in range(lines))
        lab.write(f"{lines}.txt", "".join(commands))
        count = len(lab.jobs())
        began = time.time()
        process = lab.gpuslots("batch", f"{lines}.txt", "--max-gpus", 1)
        took = lab.started(count=count + 1).start - began
        own = psutil.Process(process.pid)
        figures = took, sum(own.cpu_times()[:2]), own.memory_info().rss / 1e6
        os.killpg(process.pid, 9)
        until(lambda: not list(lab.ledger.glob("*.lease")))
        return figures

    version = ("snakemake", "--version")
    compare(
        "a batch of 10 lines starts, against snakemake --version",
        lambda: first_start(10)[0],
        lambda: seconds(lab, *version),
        7,
    )
    _, spent, megabytes = sorted(first_start(100_000) for _ in range(3))[1]
    print(f"100,000 lines: {spent:.1f} s of CPU before the first start, and {megabytes:.0f} MB")


def giving_way(lab):
    """The jobs take all their grace of 2 s."""
    lab.gpus.show(1)
    lab.stdout("submit", "--preemptible", "--grace", "2s", "sh", "-c", "trap '' TERM; $JOB long hold")
    waits = []
    for number in range(1, 8):
        lab.started("long", number)
        asked = time.time()
        lab.run("urgent", job="").succeeds()
        waits.append(lab.jobs("urgent")[-1].start - asked - 2)
    print(f"beyond the grace, a command waits {median(waits):.2f} s, and at most {max(waits):.2f} s")


PARTS = {part.__name__: part for part in (submitting, handover, batch, giving_way)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    for part in parser.parse_args().parts:
        with machine() as lab:
            PARTS[part](lab)
