"""What a job sees of its lease."""

import os
import random
import socket
from collections import ChainMap
from collections.abc import Collection

from ..gpus.backend import CONTAINER_PREFIXES, Variables
from ..gpus.machine import NO_GPU, Machine
from ..model.errors import Refusal
from ..model.job import Job
from ..model.text import MIB
from ..settings.options import LOCK_DIR_VARIABLE, Options

_JAX = ("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
# Below the kernel's ephemeral range, where any outgoing connection could take the port first.
_PORTS = range(20000, 29400)


def variables_of(job: Job, machine: Machine, options: Options) -> Variables:
    lease = job.lease
    assert lease
    variables = {
        **machine.variables(job.gpus, job.command),
        "GPUSLOTS_COUNT": str(len(job.gpus)),
        "GPUSLOTS_UUIDS": ",".join(gpu.uuid for gpu in job.gpus),
        "GPUSLOTS_SLOT": str(lease.parts[0].slot),
        "GPUSLOTS_LEASE": lease.id,
        "MASTER_PORT": str(lease.port),
        "PET_MASTER_PORT": str(lease.port),
        LOCK_DIR_VARIABLE: options.lock_dir,  # so that a nested run finds this lease
    }
    if job.share_mib:
        # Rounded down, so that a nested job which asks for this much fits.
        variables["GPUSLOTS_MEM_MB"] = str(job.share_mib * MIB // 10**6)
        total = max(machine.real_size(gpu) or job.share_mib for gpu in job.gpus)
        variables["GPUSLOTS_MEM_FRACTION"] = f"{max(1, min(1000, 1000 * job.share_mib // total)) / 1000:g}"
    # JAX and TensorFlow take most of a GPU at once. That would also hide a job's real need from `auto`.
    if job.auto or job.share_mib is not None:
        variables["TF_FORCE_GPU_ALLOW_GROWTH"] = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        if not any(name in os.environ for name in _JAX):
            variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return for_containers_too(variables)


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
