"""How soon a run stops a job on a colleague's GPU, and what it costs to watch for that."""

import shutil
import signal
import time
from statistics import median

import psutil

from tests.lab import alive, until

from .bench import machine

TRIES = 20
JOBS = 8
SETTLING_SECONDS = 12  # Younger jobs are sampled more often.
MEASURED_SECONDS = 30


def seconds_to_stop(lab, delay):
    """Time a job from its appearing on GPU 0 to its death. It appears `delay` seconds after its start."""
    appears = f"$JOB stray hold mib=500 on={lab.gpus.uuid(0)}"
    lab.write("Snakefile", f'rule stray:\n    shell: "sleep {delay}; {appears}"')
    shutil.rmtree(lab.work / ".snakemake", ignore_errors=True)  # The run must know nothing of the rule.
    count = len(lab.jobs("stray")) + 1
    run = lab.snakemake()
    job = lab.started("stray", count)
    until(lambda: not alive(job.pid))
    seconds = time.time() - job.start
    run.send_signal(signal.SIGTERM)
    run.wait()
    return seconds


def percent_of_a_core(gpus, resources, arguments):
    """Measure the whole Snakemake process, in which the watching is done, while its jobs sleep."""
    with machine(gpus) as lab:
        lab.rules(train=(JOBS, resources, f"sleep=600 {arguments}"))
        process = psutil.Process(lab.snakemake(jobs=JOBS).pid)
        lab.started(count=JOBS)
        time.sleep(SETTLING_SECONDS)
        return process.cpu_percent(MEASURED_SECONDS)


def main():
    with machine(8) as lab:
        lab.hold("colleague", "--gpus", 8)
        times = [seconds_to_stop(lab, delay=2 * number / TRIES) for number in range(TRIES)]
    print(f"A stray job is stopped after {median(times):.2f} s, and after {max(times):.2f} s at most.")
    for name, *case in (
        ("jobs on 8 GPUs", 8, "gpu=1", "mib=5000 util=90"),
        ("CPU jobs beside 8 GPUs", 8, "", ""),
        ("CPU jobs on a machine with no GPU", 0, "", ""),
    ):
        print(f"With {JOBS} {name}, the run takes {percent_of_a_core(*case):.1f}% of a core.", flush=True)


if __name__ == "__main__":
    main()
