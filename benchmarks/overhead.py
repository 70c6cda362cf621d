"""What gpuslots itself costs, beside the local executor."""

import argparse
import os
import random
import re
import shutil
import signal
import time
from statistics import median

import psutil

from snakemake_executor_plugin_gpuslots.history.file import FOLDER, Entry, History
from snakemake_executor_plugin_gpuslots.model.job import Outcome
from tests.made_up import QUIET, write_history

from .bench import LOCAL, OURS, machine, seconds

EMPTY = """
import random
rule all:
    input: expand("out/{{i}}", i=range({jobs}))
rule empty:
    output: touch("out/{{i}}")
    resources: {resources}
    shell: "true"
"""

# Counts the processor time of the scheduler and the engine, where a long queue could make us slow.
TIMED = """
import atexit, sys, time
import snakemake.cli
from snakemake_executor_plugin_gpuslots.engine.loop import Loop
from snakemake_executor_plugin_gpuslots.plugin.executor import GpuExecutor as Executor
spent = 0
def timed(method):
    def wrapper(*arguments):
        global spent
        began = time.thread_time()
        try:
            return method(*arguments)
        finally:
            spent += time.thread_time() - began
    return wrapper
Executor.select_jobs, Executor.__post_init__ = timed(Executor.select_jobs), timed(Executor.__post_init__)
Loop._serve = timed(Loop._serve)
atexit.register(lambda: print("spent", spent))
snakemake.cli.main(sys.argv[1:])
"""

COUNTED = """
import atexit, sys
import pynvml, snakemake.cli
calls, look_up = [], pynvml._nvmlGetFunctionPointer
pynvml._nvmlGetFunctionPointer = lambda name: calls.append(name) or look_up(name)
atexit.register(lambda: print(len(calls)))
snakemake.cli.main(sys.argv[1:])
"""

MAPS = """
import mmap, os
heap = b"x" * 300_000_000
with open("data", "rb") as file:
    data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
for _ in range(8):
    if not os.fork():
        break
data[::4096]
os.system("$JOB maps hold")
"""

MULTIPLY = """
import time, numpy
matrix = numpy.ones((300, 300))
for _ in range(300):
    matrix @ matrix
print("spent", time.process_time())
"""

FIVE_WILDCARDS = """
rule all:
    input: expand("{a}_{b}_{c}_{d}_{e}", a=[0, 1], b=[0, 1], c=[0, 1], d=0, e=0)
rule train:
    output: touch("{a}_{b}_{c}_{d}_{e}")
    resources: gpu=1
    shell: "$JOB train mib=2000 util=10 sleep=0.5"
"""


def fresh(lab, jobs, resources="gpu=1"):
    for name in ("out", ".snakemake"):
        shutil.rmtree(lab.work / name, ignore_errors=True)
    lab.write("Snakefile", EMPTY.format(jobs=jobs, resources=resources))
    return lab


def compare(what, ours, peer, rounds):
    pairs = [(ours(), peer()) for _ in range(rounds)]
    ours, peer = map(median, zip(*pairs, strict=True))
    print(
        f"{what}: {ours:.2f} s against {peer:.2f} s, ratio {median(a / b for a, b in pairs):.2f}", flush=True
    )


def empty_jobs(lab, jobs, rounds, *flags, resources="gpu=1"):
    compare(
        f"{jobs} empty jobs with {resources}, against the local executor {' '.join(flags)}",
        lambda: seconds(fresh(lab, jobs, resources), *OURS, "-j", 8),
        lambda: seconds(fresh(lab, jobs, resources), *LOCAL, "-j", 8, *flags),
        rounds,
    )


def peak_mb(process):
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, process.output[-2000:]
    return usage.ru_maxrss / 1024


def growth(lab):
    for jobs in (1000, 10_000):
        run = fresh(lab, jobs).start("python", "-c", TIMED, *OURS[1:], "-j", 8)
        ours = peak_mb(run)
        spent = float(run.output.rpartition("spent")[2])
        # With no limit on `gpu`, its rounds are fewer, and this takes minutes instead of an hour.
        peer = peak_mb(fresh(lab, jobs).start("snakemake", "-j", 64, "--scheduler", "greedy"))
        print(
            f"{jobs} jobs: we spend {1000 * spent / jobs:.2f} ms on each; {ours:.0f} MB against the local "
            f"executor's {peer:.0f} MB, ratio {ours / peer:.2f}",
            flush=True,
        )


def sizes(lab):
    """2,000 jobs whose number of GPUs, GPU memory and host memory all vary, against four kinds of job."""
    each = {}
    for kinds in (4, 2000):
        pick = f"random.Random(int(wildcards.i) % {kinds} * 3 + {{}})".format
        resources = (
            f"gpu=lambda wildcards: {pick(0)}.randint(1, 4), "
            f"gpu_mem_mb=lambda wildcards: {pick(1)}.randint(500, 24000), "
            f"mem_mb=lambda wildcards: {pick(2)}.randint(100, 16000)"
        )
        run = fresh(lab, 2000, resources).start(*OURS, "-j", 8, "--resources", "mem_mb=32000")
        each[kinds] = cpu_seconds(run) / 2000
    print(
        f"2,000 jobs of all sizes: {1000 * each[2000]:.1f} ms of CPU each, against {1000 * each[4]:.1f} ms "
        f"with four sizes, ratio {each[2000] / each[4]:.2f}"
    )


def cpu_seconds(process):
    """Its own, without its children's."""
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    spent = sum(psutil.Process(process.pid).cpu_times()[:2])
    assert process.wait() == 0, process.output[-2000:]
    return spent


def supervisor(lab):
    lab.rules(quiet=(1, "gpu=1", "hold"))
    run = lab.snakemake()
    process = psutil.Process(lab.started().pid).parent()
    process = process if process.name() == "gpu-supervisor" else process.parent()
    time.sleep(1)
    woken = sum(thread.user_time + thread.system_time for thread in process.threads())
    time.sleep(10)
    spent = sum(process.cpu_times()[:2]) - woken
    print(
        f"a supervisor takes {process.memory_info().rss / 1e6:.1f} MB, "
        f"and {spent:.2f} s of CPU in 10 quiet seconds"
    )
    lab.release()
    run.succeeds()

    def speed(*command):
        lab.rules(loud=(1, "gpu=1", "; head -c 2000000000 /dev/zero; $JOB printed"))
        seconds(lab, "bash", "-c", '"$@" -j 1 -F | cat > /dev/null', "bash", *command)
        return 2000 / (lab.jobs()[-1].start - lab.jobs()[-2].end)

    print(f"output through a pipe: {speed(*OURS):.0f} MB/s, against {speed(*LOCAL):.0f} MB/s locally")


def stopping(lab):
    """Ctrl-C with 128 jobs beside 600 other processes."""
    lab.start("bash", "-c", "for i in $(seq 600); do sleep 600 & done; wait")
    for label, command in (("gpuslots", (*OURS, "--gpuslots-jobs-per-gpu", 32)), ("locally", ("snakemake",))):
        lab.rules(train=(128, "gpu=1", "; exec sleep 600"))
        started = len(lab.jobs())
        run = lab.start(*command, "-j", 128, "--ignore-incomplete")
        lab.started(count=started + 128)
        time.sleep(2)
        before, began = sum(psutil.cpu_times()[:3]), time.monotonic()  # of the whole machine
        os.killpg(run.pid, signal.SIGINT)
        os.waitpid(run.pid, 0)
        spent = sum(psutil.cpu_times()[:3]) - before
        print(f"stopping 128 jobs, {label}: {spent:.2f} s of CPU, in {time.monotonic() - began:.2f} s")


def start_up(lab):
    compare(
        "gpuslots run -- true, against snakemake --version",
        lambda: seconds(lab, "gpuslots", "run", "--", "true"),
        lambda: seconds(lab, "snakemake", "--version"),
        rounds=11,
    )


def report(lab):
    write_history(fresh(lab, 10_000).work, 10_000)
    compare(
        "gpuslots report --html of 10,000 jobs, against their dry run",
        lambda: seconds(lab, "gpuslots", "report", "--html", "page.html"),
        lambda: seconds(lab, "snakemake", "-n", "--quiet"),
        rounds=3,
    )


def long_history(lab):
    """`auto` on 8 short jobs of five wildcards."""
    rng = random.Random(0)
    lab.write("Snakefile", FIVE_WILDCARDS)
    for past in (0, 2000, 20_000):
        spent = []
        for _ in range(3):
            shutil.rmtree(lab.work / ".snakemake", ignore_errors=True)
            jobs = [_past_job(rng, number) for number in range(past)]
            History(lab.work / FOLDER, QUIET).append(*(Entry("past", job=job) for job in jobs))
            spent.append(cpu_seconds(lab.start(*OURS, "-j", 8, "-F", "--gpuslots-jobs-per-gpu", "auto")))
        print(f"8 jobs under auto after {past} past ones: {median(spent):.1f} s of CPU", flush=True)


def _past_job(rng, number):
    wildcards = {name: str(rng.randrange(10)) for name in "abcd"} | {"e": str(number)}
    return Outcome(
        "train", wildcards, 1 + number, ["0"], seconds=rng.uniform(1, 9), exit_code=0, peak_mib=2000
    )


def driver_calls(lab):
    lab.gpus.show(8)
    lab.rules(train=(1, "gpu=1", "mib=1000 util=10 sleep=8"))
    run = lab.start("python", "-c", COUNTED, *OURS[1:], "-j", 1, "--gpuslots-devices", 0)
    print(f"one job of 8 s that may use 1 of 8 GPUs: {run.succeeds().split()[-1]} NVML calls")


def in_a_repository(lab):
    def run(has_repository):
        shutil.rmtree(lab.work / ".git", ignore_errors=True)
        fresh(lab, 1000)
        if has_repository:
            seconds(
                lab, "sh", "-c", "git init -q && git add . && git -c user.name=a -c user.email=a commit -qm a"
            )
        return seconds(lab, *OURS, "-j", 8)

    compare("1000 empty jobs in a repository, against none", lambda: run(True), lambda: run(False), 3)


def measuring_ram(lab):
    """Each job maps a file of 2 GB, and has it in eight forked workers: 18 GB of page tables to walk."""
    seconds(lab, "truncate", "-s", "2G", "data")
    lab.write("maps.py", MAPS)
    lab.write("Snakefile", "".join(f'rule r{i}:\n    shell: "python maps.py"\n' for i in range(2)))
    run = psutil.Process(lab.snakemake("r0", "r1").pid)
    lab.started(count=2 * 9)
    before = sum(run.cpu_times()[:2])
    time.sleep(60)
    print(f"a run whose two jobs map 18 GB each: {(sum(run.cpu_times()[:2]) - before) / 60:.1%} of a core")


def threads(lab):
    lab.write("multiply.py", MULTIPLY)

    def cpu(*flags):
        ids = [lab.stdout("submit", *flags, "python", "multiply.py").strip() for _ in range(4)]
        lab.gpuslots("wait", *ids).succeeds()
        return sum(float(re.search(r"spent (\S+)", lab.stdout("logs", own))[1]) for own in ids)

    all_cores = len(os.sched_getaffinity(0))
    compare("CPU of four NumPy jobs, against all cores for each", cpu, lambda: cpu("--threads", all_cores), 3)


PARTS = {
    "200": lambda lab: empty_jobs(lab, 200, 5),
    "1000": lambda lab: empty_jobs(lab, 1000, 3, "--scheduler", "greedy"),
    "2000": lambda lab: empty_jobs(lab, 2000, 4),
    "cpu": lambda lab: empty_jobs(lab, 1000, 3, "--scheduler", "greedy", resources="runtime=1"),
    "ram": lambda lab: empty_jobs(lab, 1000, 3, "--scheduler", "greedy", resources="mem_mb=100"),
    "git": in_a_repository,
    "gauge": measuring_ram,
    "threads": threads,
    "growth": growth,
    "sizes": sizes,
    "supervisor": supervisor,
    "stopping": stopping,
    "start": start_up,
    "report": report,
    "history": long_history,
    "calls": driver_calls,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    for part in parser.parse_args().parts:
        with machine() as lab:
            PARTS[part](lab)
