"""What a job sees of its lease."""

import math
import random
import socket
from collections.abc import Collection, Mapping

from ..gpus.backend import CONTAINER_PREFIXES, Variables
from ..gpus.machine import NO_GPU, Machine
from ..model.errors import Refusal
from ..model.job import Grant, Job
from ..model.names import LABEL_VARIABLE
from ..model.text import MIB
from ..settings.table import LOCK_DIR_VARIABLE, Options
from .nesting import ATTEMPT, JAX_PREALLOCATION, TENSORFLOW_GROWTH, TORCHRUN_GRACE, for_nested_commands

_TORCHRUN_SECONDS = 30
_JAX = (JAX_PREALLOCATION, "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
# These lie below the kernel's ephemeral range, where any outgoing connection could take a port first.
_PORTS = range(20000, 29400)


def environment_of(
    job: Job,
    machine: Machine | None,
    options: Options,
    inherited: Mapping[str, str],
    overrides: Mapping[str, str],
) -> dict[str, str]:
    """The `overrides` beat even the lease's variables. Only a job that has GPUs needs the `machine`."""
    if not (job.grant and machine):
        return merged(inherited, for_containers_too(NO_GPU) if job.spec.hidden else {}, overrides)
    wished = {**machine.backend(job.grant.gpus[0]).defaults(), **_for_torchrun(job.spec.grace)}
    defaults = for_containers_too({name: inherited.get(name, value) for name, value in wished.items()})
    ours = _variables_of(job, job.grant, machine, options, inherited)
    in_containers = for_containers_too({name: value for name, value in overrides.items() if name in ours})
    nesting = for_nested_commands(inherited, job.spec.grace)
    return merged(defaults, inherited, ours, nesting, overrides, in_containers)


def _for_torchrun(grace: float | None) -> dict[str, str]:
    """By default, torchrun kills its ranks 30 s after their TERM."""
    return {TORCHRUN_GRACE: str(math.ceil(grace))} if grace and grace > _TORCHRUN_SECONDS else {}


def _variables_of(
    job: Job, grant: Grant, machine: Machine, options: Options, inherited: Mapping[str, str]
) -> Variables:
    kept = job.spec.variables
    lease = grant.lease
    variables = {
        **(machine.variables(grant.gpus, job.spec.command) if kept is None else dict(kept)),
        "GPUSLOTS_COUNT": str(len(grant.gpus)),
        "GPUSLOTS_UUIDS": ",".join(gpu.uuid for gpu in grant.gpus),
        "GPUSLOTS_SLOT": str(lease.parts[0].slot),
        "GPUSLOTS_LEASE": lease.id,
        LABEL_VARIABLE: job.public_label,
        ATTEMPT: str(job.starts or 1),
        "MASTER_PORT": str(lease.port),
        "PET_MASTER_PORT": str(lease.port),
        LOCK_DIR_VARIABLE: options.lock_dir,  # With this, a nested run finds the lease.
    }
    if grant.share_mib:
        total_mib = max(machine.real_size(gpu) or grant.share_mib for gpu in grant.gpus)
        variables |= _of_share(grant.share_mib, total_mib)
    if job.spec.auto or grant.share_mib is not None:
        variables |= _growing_memory(inherited)
    flag = job.spec.container_flag
    as_variables = (
        {f"{tool}_{flag[2:].upper()}": "1" for tool in ("APPTAINER", "SINGULARITY")} if flag else {}
    )
    return {**for_containers_too(variables), **as_variables}


def _of_share(mib: int, total_mib: int) -> dict[str, str]:
    """The figures are rounded down, so that a nested job which asks for this much fits."""
    thousandths = max(1, min(1000, 1000 * mib // total_mib))
    return {"GPUSLOTS_MEM_MB": str(mib * MIB // 10**6), "GPUSLOTS_MEM_FRACTION": f"{thousandths / 1000:g}"}


def _growing_memory(inherited: Mapping[str, str]) -> dict[str, str]:
    """JAX and TensorFlow take most of a GPU at once. That would also hide a job's real need from `auto`."""
    variables = {TENSORFLOW_GROWTH: inherited.get(TENSORFLOW_GROWTH, "true")}
    if not any(name in inherited for name in _JAX):
        variables[JAX_PREALLOCATION] = "false"
    return variables


def for_containers_too(variables: Variables) -> Variables:
    """Apptainer's --cleanenv drops all but these copies, and inside a container they beat the plain ones."""
    plain = {name: value for name, value in variables.items() if not name.startswith(CONTAINER_PREFIXES)}
    return {prefix + name: v for prefix in CONTAINER_PREFIXES for name, v in plain.items()} | dict(variables)


def merged(*layers: Variables) -> dict[str, str]:
    """Later layers win, and None takes a variable out."""
    variables = {name: value for layer in layers for name, value in layer.items()}
    return {name: value for name, value in variables.items() if value is not None}


def free_port(taken: Collection[int | None] = ()) -> int:
    """Find a port for a job's ranks to meet on."""
    for _ in range(50):
        # We leave the shared generator alone, since a Snakefile may have seeded it.
        port = random.SystemRandom().choice(_PORTS)
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        if port not in taken:
            return port
    raise Refusal(f"found no free TCP port from {_PORTS.start} to {_PORTS.stop}. Close some servers.")
