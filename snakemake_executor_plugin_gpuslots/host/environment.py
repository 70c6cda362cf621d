"""What a job sees of its lease."""

import os
from collections.abc import Mapping

from ..policy.text import MIB
from .lease import Lease
from .machine import Machine
from .options import LOCK_DIR_VARIABLE

_JAX = ("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


def variables_of(lease: Lease, machine: Machine, growing: bool = False) -> dict[str, str]:
    """`growing` turns preallocation off even on a card of the job's own."""
    record = lease.record
    variables = {
        "CUDA_VISIBLE_DEVICES": machine.cuda_names(lease.devices),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "GPUSLOTS_COUNT": str(len(lease.devices)),
        "GPUSLOTS_UUIDS": ",".join(device.uuid for device in lease.devices),
        "GPUSLOTS_SLOT": str(record.cards[0].slot),
        "GPUSLOTS_LEASE": lease.id,
        "MASTER_PORT": str(record.port),
        "PET_MASTER_PORT": str(record.port),
        LOCK_DIR_VARIABLE: lease.ledger.directory.path,  # so that a nested run finds this lease
    }
    if lease.memory_mib:
        # Rounded down, so that a nested job which asks for this much fits.
        variables["GPUSLOTS_MEM_MB"] = str(lease.memory_mib * MIB // 10**6)
    if growing or lease.memory_mib is not None:
        variables |= _growing_memory()
    return for_containers_too(variables)


def _growing_memory() -> dict[str, str]:
    """Stop JAX and TensorFlow from taking most of a card at once, unless the user has chosen."""
    variables = {"TF_FORCE_GPU_ALLOW_GROWTH": os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH", "true")}
    if not any(name in os.environ for name in _JAX):
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return variables


def for_containers_too(variables: Mapping[str, str]) -> dict[str, str]:
    """Apptainer's --cleanenv drops all but these."""
    prefixes = ("", "APPTAINERENV_", "SINGULARITYENV_")
    return {prefix + name: value for prefix in prefixes for name, value in variables.items()}
