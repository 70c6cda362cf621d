"""A profile for snakemake-executor-plugin-slurm, from what a workflow's runs asked for and took."""

import json
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ..history.file import PastRun
from ..model.job import Outcome
from ..model.text import duration, megabytes, plain, some_of
from .advice import longest_seconds, ram_to_declare

_HEADROOM = 1.5  # A cluster's GPUs and disks may be slower, and Slurm ends a job at its `runtime`.
_SPARE_MINUTES = 10
_UNKNOWN_MINUTES = 60
_LEAST_RAM_MB = 1000

# These patterns follow the Slurm executor's.
_MODEL = re.compile(r"[A-Za-z0-9_.]+")
_GRES_OF_GPUS = re.compile(r"gpu(:[A-Za-z0-9_.]+)?(:[0-9]+)?")
_GRES_TO_DROP = re.compile(r"(gres/)?(gpu|shard|mps|gpu_?mem)\b", re.IGNORECASE)
_FLAGS_OF_GPUS = re.compile(r"""(--gres|--gpus[\w-]*|--tres-per-task|-G)[= ]?[^\s'"]+""")
_SHARE = "Slurm gives whole GPUs"
_CANNOT_EXPRESS = {
    "gpu_mem": f"{_SHARE} of any size. Choose a partition or a gpu_model that has the memory",
    "jobs_per_gpu": _SHARE,
    "gpu_devices": "Slurm chooses the GPUs",
    "gpu_manufacturer": "Choose a partition that has such GPUs",
    "gpu_grace": "The cluster's KillWait sets the time between TERM and KILL",
    "gpu_preemptible": "On a cluster, the partition or the QOS decides that",
}
_HEADER = f"""\
# For snakemake-executor-plugin-slurm. Save it as profiles/slurm/config.yaml, and run:
#
#   snakemake --workflow-profile profiles/slurm
executor: slurm
jobs: 16
default-resources:
  runtime: {_UNKNOWN_MINUTES}
  # Most clusters also want these.
  # slurm_partition: gpu
  # slurm_account: my_lab"""


def profile(runs: Sequence[PastRun]) -> str:
    """Return the profile for a workflow's runs, which come oldest first."""
    ever: defaultdict[str, list[Outcome]] = defaultdict(list)
    latest: dict[str, tuple[PastRun, list[Outcome]]] = {}
    for run in runs:
        for job in run.jobs:
            ever[job.rule].append(job)
            if job.rule not in latest or latest[job.rule][0] is not run:
                latest[job.rule] = run, []
            latest[job.rule][1].append(job)
    rules = runs[-1].begin.rules or tuple(ever)
    lines = [_HEADER]
    if missing := [rule for rule in rules if rule not in ever]:
        lines += _comment(
            f"These rules have not run here: {some_of(missing, 100)}. Give each its gpu and runtime below, "
            f"or it gets {_UNKNOWN_MINUTES} minutes, and no GPU unless it says gpu=N itself.",
            indent="",
        )
    if have_run := [rule for rule in rules if rule in ever]:
        lines.append("set-resources:")
    for rule in have_run:
        lines += _of_rule(rule, *latest[rule], ever[rule])
    return "\n".join(lines)


def _of_rule(rule: str, run: PastRun, jobs: list[Outcome], ever: list[Outcome]) -> list[str]:
    """`jobs` are those of its last run, which tell what it asks for now."""
    counts = _gpu_counts(jobs, ever)
    asked = {name: value for job in jobs for name, value in job.asked.items()}
    minutes, why = _runtime(jobs, ever)
    resources: dict[str, int | str] = {}
    notes: list[str] = []
    if counts[-1]:
        resources, notes = _gpus(counts[-1], asked)
    if counts[1:]:
        notes.append(f"Its jobs had from {counts[0]} to {counts[-1]} GPUs here, and all get the most.")
    if counts[-1] and not run.begin.host:
        notes.append(
            "It ran under an older gpuslots, which recorded neither its time limit nor its GPU's model."
        )
    resources |= _host_resources(jobs, ever)
    lines = [f"  {json.dumps(rule)}:"]
    for note in [*notes, why]:
        lines += _comment(note, indent="    ")
    # Snakemake reads each text as Python, so it needs quotes of its own.
    values = {
        name: json.dumps(repr(value)) if isinstance(value, str) else value
        for name, value in resources.items()
    }
    return [*lines, *(f"    {name}: {value}" for name, value in (values | {"runtime": minutes}).items())]


def _host_resources(jobs: list[Outcome], ever: list[Outcome]) -> dict[str, int | str]:
    """Slurm would give a job one core and 1,000 MB, and end it for taking more RAM."""
    declared = max(megabytes(job.declared_ram_mib or 0, math.ceil) for job in jobs)
    cores = max(max(job.threads or 1, len(job.gpus)) for job in jobs)  # Each GPU needs a core to feed it.
    return {"mem_mb": max(declared, ram_to_declare(ever) or 0, _LEAST_RAM_MB), "cpus_per_task": cores}


def _gpu_counts(jobs: list[Outcome], ever: list[Outcome]) -> list[int]:
    if any(job.asked != jobs[0].asked for job in ever if job.asked):  # It has a callable, or has changed.
        last_of_each = {job.label: job for job in ever}
        jobs = [*jobs, *last_of_each.values()]
    return sorted({len(job.gpus) for job in jobs})


def _runtime(jobs: list[Outcome], ever: list[Outcome]) -> tuple[int, str]:
    limits = [job.time_limit for job in jobs if job.time_limit]
    if len(limits) == len(jobs):
        return math.ceil(max(limits) / 60), "The runtime is its time limit."
    longest = max(longest_seconds(ever), *(job.seconds or 0 for job in ever))
    declared = max(job.runtime or 0 for job in jobs)
    minutes = math.ceil(
        max(_HEADROOM * max(longest / 60, declared) + _SPARE_MINUTES, *(own / 60 for own in [0, *limits]))
    )
    why = f"Its longest job took {duration(longest)} here" + (
        f", and it declares {declared:g} min." if declared else "."
    )
    if not any(job.succeeded for job in ever):
        return max(minutes, _UNKNOWN_MINUTES), "None of its jobs has finished here, so check the runtime."
    return minutes, why


def _gpus(count: int, asked: Mapping[str, str]) -> tuple[dict[str, int | str], list[str]]:
    resources: dict[str, int | str] = {"gpu": count}
    notes = list(_left_out(asked))
    gres = asked.get("gres", "")
    if _GRES_OF_GPUS.fullmatch(gres) and "gpu" not in asked:
        del resources["gpu"]  # Its gres asks for the GPUs.
    elif gres:
        others = [entry for entry in gres.split(",") if not _GRES_TO_DROP.match(entry.strip())]
        resources["gres"] = others[0].strip() if others else ""
        if resources["gres"] != gres:
            notes.append(f"gres={gres} is cut down, since the Slurm executor takes one entry, beside gpu.")
    model = asked.get("gpu_model")
    if model and not (_MODEL.fullmatch(model) and "gpu" in resources):
        resources["gpu_model"] = ""
        notes.append(
            f"gpu_model={model} is left out: Slurm takes one model, by the cluster's own name for it."
        )
    extra = asked.get("slurm_extra", "")
    if _FLAGS_OF_GPUS.search(extra):
        resources["slurm_extra"] = _FLAGS_OF_GPUS.sub("", extra).strip()
        notes.append("The Slurm executor refuses a request for GPUs in slurm_extra, so that is taken out.")
    return resources, notes


def _left_out(asked: Mapping[str, str]) -> Iterator[str]:
    for name, value in asked.items():
        if why := _CANNOT_EXPRESS.get(re.sub("_(mb|mib)$", "", name)):
            yield f"{name}={value} is left out. {why}."
        elif name == "gpu" and not value.isdecimal():
            yield f"gpu={value} is replaced. {_SHARE}, and takes a model only in gpu_model."


def _comment(text: str, indent: str) -> list[str]:
    return textwrap.wrap(plain(text), 100, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# ")
