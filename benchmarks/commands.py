"""The queue of submitted jobs beside task-spooler (`tsp`), batches, and giving way with real processes."""

import argparse
import os
import time
from itertools import pairwise
from statistics import median

import psutil

from snakemake_executor_plugin_gpuslots.plain_jobs import waits
from snakemake_executor_plugin_gpuslots.plain_jobs.store import Store
from tests.lab import until

from .bench import machine, seconds
from .overhead import compare

# This is the least that a queue in Python could do for a job.
BARE = """
import sqlite3
store = sqlite3.connect("bare.sqlite")
store.execute("CREATE TABLE IF NOT EXISTS jobs (command TEXT)")
store.execute("INSERT INTO jobs VALUES ('python train.py --seed 1')")
store.commit()
"""


def runner(lab):
    return psutil.Process(until(lambda: lab.status()["runs"])[0]["pid"])


def spooler(lab):
    """With one slot, which is taken."""
    lab.env |= {"TS_SOCKET": f"{lab.root}/tsp", "TMPDIR": str(lab.root)}
    lab.start("tsp", lab.job_script, "spooled", "hold").succeeds()


def submitting(lab):
    def bare():
        return seconds(lab, "python", "bare.py")

    def ours(*words):
        return lambda: seconds(lab, "gpuslots", *words)

    lab.write("bare.py", BARE)
    lab.write("train.py", "print('trained')\n" * 500)
    spooler(lab)
    for _ in range(5):
        lab.submit("holder")
    lab.started("holder", 4)
    submit = ours("submit", "python", "train.py", "--seed", 1)
    with_options = ours("submit", "--gpu-mem", "8GB", "--time-limit", "4h", "python", "train.py")
    compare("jobs with five jobs, against the bare script", ours("jobs"), bare, 101)
    compare("submit, against the bare script", submit, bare, 101)
    compare("submit with a size and a time, against the bare script", with_options, bare, 101)
    compare("submit, against tsp", submit, lambda: seconds(lab, "tsp", "true"), 31)
    sizes = iter(range(1000, 2000))
    compare(
        "a submit that must ask the driver, against the bare script",
        lambda: ours("submit", "--gpu-mem", f"{next(sizes)}MB", "true")(),
        bare,
        31,
    )
    _fill_queue(lab, 10_000)
    compare("submit with 10,000 waiting, against the bare script", submit, bare, 101)
    for flags in ([], ["--json"]):
        took = median(seconds(lab, "gpuslots", "jobs", *flags) for _ in range(5))
        print(f"jobs {' '.join(flags)} with 10,000 waiting: {took:.2f} s")


def idling(lab):
    for _ in range(4):
        lab.submit("holder")
    _fill_queue(lab, 10_000)
    time.sleep(30)  # The runner looks more often while its jobs are young.
    process = runner(lab)
    before = _cpu_seconds(process)
    time.sleep(180)
    spent = _cpu_seconds(process) - before
    print(
        f"a runner with 10,000 waiting: {process.memory_info().rss / 1e6:.0f} MB, {spent / 180:.2%} of a core"
    )


def growth(lab):
    """We count the processor time of the command and of the runner, since others may be using the cores."""
    lab.gpus.show(1)
    lab.submit("holder", cwd="/")
    process = runner(lab)
    for is_chain in (False, True):
        few = _costs(lab, process, 1000, is_chain)
        many = _costs(lab, process, 10_000, is_chain)
        for step, spent in many.items():
            what = f"{step} in a chain" if is_chain else step
            ratio = spent / few[step] / 10
            print(f"{what}: {spent / 10:.2f} ms for each of 10,000, {ratio:.2f} times as much as of 1,000")


def _costs(lab, process, jobs, is_chain):
    def spent(step, *arguments):
        before = _cpu_seconds(process) + sum(os.times()[:4])
        step(*arguments)
        return _cpu_seconds(process) + sum(os.times()[:4]) - before

    costs = {"submit": spent(_fill_queue, lab, jobs, is_chain)}
    last = _store(lab).last_id
    ids = last - jobs + 1 if is_chain else f"{last - jobs + 1}-{last}"  # A chain follows its first job.
    for order in ("cancel", "requeue"):
        costs[order] = spent(lab.stdout, order, ids)
    lab.stdout("cancel", ids)
    return costs | {"clean": spent(lab.stdout, "clean")}


def _fill_queue(lab, jobs, is_chain=False):
    """Add jobs like the last as `submit` does, but in one process, and let the runner take them in."""
    store = _store(lab)
    number = store.last_id
    like = store.find(number)
    variables = store.variables(like)
    for seed in range(jobs):
        changes = {"command": ["python", "train.py", "--seed", str(seed)], "directory": str(lab.work)}
        submission = like.submission.replaced(**changes, after=[number] if is_chain and seed else [])
        with store.database.transaction():
            number = store.add(submission, variables)
            waits.note_as_ours(store, [number])
    lab.stdout("queue", "--json")


def _store(lab):
    return Store(str(*lab.root.glob("state/gpuslots/*")))


def _cpu_seconds(process):
    return sum(process.cpu_times()[:2])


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
    delays = []
    for number in range(1, 8):
        lab.started("long", number)
        asked = time.time()
        lab.run("urgent", job="").succeeds()
        delays.append(lab.jobs("urgent")[-1].start - asked - 2)
    print(f"beyond the grace, a command waits {median(delays):.2f} s, and at most {max(delays):.2f} s")


PARTS = {part.__name__: part for part in (submitting, idling, growth, handover, batch, giving_way)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    for part in parser.parse_args().parts:
        with machine() as lab:
            PARTS[part](lab)
