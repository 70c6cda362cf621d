"""What a job sees of its lease."""

import random
import socket
from collections import ChainMap
from collections.abc import Collection, Mapping

from ..gpus.backend import CONTAINER_PREFIXES, Variables
from ..gpus.machine import NO_GPU, Machine
from ..model.errors import Refusal
from ..model.job import Grant, Job
from ..model.text import MIB
from ..settings.table import LOCK_DIR_VARIABLE, Options
from .nesting import ATTEMPT, JAX_PREALLOCATION, TENSORFLOW_GROWTH

_JAX = (JAX_PREALLOCATION, "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
# Below the kernel's ephemeral range, where any outgoing connection could take the port first.
_PORTS = range(20000, 29400)


def variables_of(
    job: Job, grant: Grant, machine: Machine, options: Options, inherited: Mapping[str, str]
) -> Variables:
    lease = grant.lease
    variables = {
        **machine.variables(grant.gpus, job.spec.command),
        "GPUSLOTS_COUNT": str(len(grant.gpus)),
        "GPUSLOTS_UUIDS": ",".join(gpu.uuid for gpu in grant.gpus),
        "GPUSLOTS_SLOT": str(lease.parts[0].slot),
        "GPUSLOTS_LEASE": lease.id,
        ATTEMPT: str(job.starts or 1),
        "MASTER_PORT": str(lease.port),
        "PET_MASTER_PORT": str(lease.port),
        LOCK_DIR_VARIABLE: options.lock_dir,  # so that a nested run finds this lease
    }
    if grant.share_mib:
        total_mib = max(machine.real_size(gpu) or grant.share_mib for gpu in grant.gpus)
        variables |= _of_share(grant.share_mib, total_mib)
    if job.spec.auto or grant.share_mib is not None:
        variables |= _growing_memory(inherited)
    return for_containers_too(variables)


def _of_share(mib: int, total_mib: int) -> dict[str, str]:
    """Rounded down, so that a nested job which asks for this much fits."""
    thousandths = max(1, min(1000, 1000 * mib // total_mib))
    return {"GPUSLOTS_MEM_MB": str(mib * MIB // 10**6), "GPUSLOTS_MEM_FRACTION": f"{thousandths / 1000:g}"}


def _growing_memory(inherited: Mapping[str, str]) -> dict[str, str]:
    """JAX and TensorFlow take most of a GPU at once. That would also hide a job's real need from `auto`."""
    variables = {TENSORFLOW_GROWTH: inherited.get(TENSORFLOW_GROWTH, "true")}
    if not any(name in inherited for name in _JAX):
        variables[JAX_PREALLOCATION] = "false"
    return variables


def without_gpus() -> Variables:
    return for_containers_too(NO_GPU)


def for_containers_too(variables: Variables) -> Variables:
    """Apptainer's --cleanenv drops all but these copies, and inside a container they beat the plain ones."""
    plain = {name: value for name, value in variables.items() if not name.startswith(CONTAINER_PREFIXES)}
    return {prefix + name: v for prefix in CONTAINER_PREFIXES for name, v in plain.items()} | dict(variables)


def merged(*layers: Variables) -> dict[str, str]:
    return {
        name: value for name, value in ChainMap(*map(dict, reversed(layers))).items() if value is not None
    }


def free_port(taken: Collection[int | None] = ()) -> int:
    """For the ranks of a job to meet on."""
    for _ in range(50):
        # Not the shared generator: a Snakefile may have seeded that, and expects its own sequence.
        port = random.SystemRandom().choice(_PORTS)
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        if port not in taken:
            return port
    raise Refusal(f"found no free TCP port from {_PORTS.start} to {_PORTS.stop}. Close some servers.")
