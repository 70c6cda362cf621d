"""A made-up history of any size, for the report's tests and benchmark."""

import heapq
import random

from snakemake_executor_plugin_gpuslots.history.file import FOLDER, Entry, History
from snakemake_executor_plugin_gpuslots.model.job import GpuInfo, Outcome, RunStart
from snakemake_executor_plugin_gpuslots.model.messages import Messages

QUIET = Messages(lambda level, line: None)


def write_history(folder, jobs, rules=("train", "finetune", "evaluate")):
    """Four GPUs, the last two with two slots each. Every seventh job of a small run fails."""
    history, rng, began = History(folder / FOLDER, QUIET), random.Random(0), 1_700_000_000.0
    gpus = tuple(GpuInfo(str(index), "GPU", 24576) for index in range(4))
    history.append(Entry("r", begin=RunStart(began, 1, gpus=gpus)))
    slots = [(began, gpu) for gpu in "012233"]
    for number in range(jobs):
        start, gpu = heapq.heappop(slots)
        job = Outcome(
            rules[number * len(rules) // jobs], {"seed": str(number)}, start, [gpu], {"own": start - began}
        )
        job.seconds, job.peak_mib, job.utilisation = rng.uniform(60, 600), rng.randint(3000, 5000), 20
        job.exit_code = int(number % (7 if jobs < 100 else 400) == 6)
        history.append(Entry("r", job=job))
        heapq.heappush(slots, (start + job.seconds + 1, gpu))
    history.append(Entry("r", end=max(slots)[0]))
