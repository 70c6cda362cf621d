"""How fast work flows around jobs that wait, and what the waiting costs."""

import argparse
import os
import random
import time
from itertools import pairwise
from statistics import median

import psutil

from .bench import OURS, machine, seconds


def passing():
    """Twelve CPU jobs of 1 s, behind a queue of GPU jobs, with one GPU and -j 4. The ideal is 4 s."""
    for label, command in (("gpuslots", OURS), ("local executor", ("snakemake", "--resources", "gpu=1"))):
        with machine(gpus=1) as lab:
            lab.rules(train=(8, "gpu=1", "sleep=1"), other=(12, "", "sleep=1"))
            seconds(lab, *command, "-j", 4)
            took = max(job.end for job in lab.jobs("other")) - lab.jobs()[0].start
            print(f"CPU jobs pass, {label}: {took:.2f} s, {took / 4:.2f} times the ideal")


def handover():
    """From one job's end to the start of the next, which an unrelated process has been waiting to run."""
    rng = random.Random(0)
    for label, wrapper in (
        ("gpuslots run", ("gpuslots", "run", "--")),
        ("blocking flock", ("flock", "lock")),
    ):
        with machine(gpus=1) as lab:
            for number in range(21):
                lab.start(*wrapper, lab.job_script, f"job{number}", "hold")
                if number:
                    time.sleep(rng.uniform(0.8, 1.6))  # until it waits, at any phase of its polling
                    lab.release(f"job{number - 1}")
                lab.started(count=number + 1)
            jobs = lab.jobs()
            gaps = [after.start - before.end for before, after in pairwise(jobs)]
            print(f"handover, {label}: median {1000 * median(gaps):.0f} ms, worst {1000 * max(gaps):.0f} ms")


def idle():
    """A run that waits for a colleague's GPU after 500 finished jobs."""
    with machine() as lab:
        lab.hold("colleague", "--devices", "0")
        inputs = 'input: expand("quick.{i}", i=range(500))'
        lab.rules(quick=(500, "gpu=1", ""), last=(20, "gpu=1, gpu_devices=0", "", inputs))
        run = lab.snakemake()
        run.says("500 of 521 steps")
        time.sleep(2)
        process = psutil.Process(run.pid)
        print(f"a waiting run uses {process.cpu_percent(20):.1f}% of a core")


def wide():
    """A four-GPU job that arrives behind another run's stream of jobs of up to 2 s."""
    waits = []
    with machine() as lab:
        lab.rules(stream=(200, "gpu=1", "sleep=$((RANDOM % 2)).9"))
        lab.snakemake()
        for number in range(5):
            lab.started("stream", len(lab.jobs("stream")) + 6)
            began = time.time()
            lab.run(f"wide{number}", "--gpus", "4", job="").succeeds()
            waits.append(lab.jobs("wide")[-1].start - began)
    print(f"a multi-GPU job starts after a median of {median(waits):.1f} s, at worst {max(waits):.1f} s")


def tree_seconds(processes):
    """Processor time so far of commands that still wait."""
    return sum(sum(psutil.Process(process.pid).cpu_times()[:4]) for process in processes)


def waiters():
    """Alike commands that wait for one GPU: what they cost while idle, and for each that is served."""
    for count in (10, 200):
        with machine(gpus=1) as lab:
            lab.hold("holder")
            commands = []
            for number in range(count):
                commands.append(lab.run(f"job{number}", job=""))
                commands[-1].says("waits")
            before = tree_seconds(commands)
            time.sleep(10)
            waited = tree_seconds(commands)
            lab.release()
            total = sum(sum(os.wait4(command.pid, 0)[2][:2]) for command in commands)
            jobs = lab.jobs("job")
            gap = median(after.start - before.end for before, after in pairwise(jobs))
            assert [job.name for job in jobs] == [f"job{number}" for number in range(count)]
            print(
                f"{count} waiters: {(waited - before) / 10:.1%} of a core while idle; "
                f"{1000 * (total - waited) / count:.0f} ms of CPU for each served; "
                f"handover {1000 * gap:.0f} ms"
            )


PARTS = {part.__name__: part for part in (passing, handover, idle, wide, waiters)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    for part in parser.parse_args().parts:
        PARTS[part]()
