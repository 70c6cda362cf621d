"""What a job passes on to a `gpuslots` that it starts, beyond its lease."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress

from ..gpus.backend import CONTAINER_PREFIXES
from ..gpus.machine import GPU_VARIABLES
from ..model.names import LABEL_VARIABLE

ATTEMPT = "GPUSLOTS_ATTEMPT"
JAX_PREALLOCATION = "XLA_PYTHON_CLIENT_PREALLOCATE"
TENSORFLOW_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
TORCHRUN_GRACE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"

# These are private.
SUBMITTED_JOB = "_GPUSLOTS_JOB"  # its id
_GRACE = "_GPUSLOTS_GRACE"
_REPLACED = "_GPUSLOTS_REPLACED"  # the user's own values of the variables that a lease sets

_OURS = ("COUNT", "UUIDS", "SLOT", "LEASE", "MEM_MB", "MEM_FRACTION", "ATTEMPT")
_OTHERS = (
    *GPU_VARIABLES,
    "MASTER_PORT",
    "PET_MASTER_PORT",
    JAX_PREALLOCATION,
    TENSORFLOW_GROWTH,
    TORCHRUN_GRACE,
)
SET_BY_A_LEASE = [
    prefix + name
    for prefix in ("", *CONTAINER_PREFIXES)
    for name in (*_OTHERS, *(f"GPUSLOTS_{name}" for name in _OURS))
]


def submitted_job() -> int | None:
    """Return the id of the submitted job that this process belongs to, if any."""
    text = os.environ.get(SUBMITTED_JOB, "")
    return int(text) if text.isdecimal() else None


def for_nested_commands(inherited: Mapping[str, str], grace: float | None) -> dict[str, str]:
    variables = {} if grace is None else {_GRACE: str(grace)}
    replaced = {name: inherited[name] for name in SET_BY_A_LEASE if name in inherited}
    if replaced and "GPUSLOTS_LEASE" not in inherited:
        variables[_REPLACED] = json.dumps(replaced)
    return variables


def inherited_grace(environ: Mapping[str, str]) -> float | None:
    """Else a `gpuslots launch` inside a job would kill its ranks before the job's grace is over."""
    with suppress(KeyError, ValueError):
        return float(environ[_GRACE])
    return None


def outside_the_lease(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables as they were before the outermost lease."""
    dropped = {LABEL_VARIABLE, _GRACE, _REPLACED, SUBMITTED_JOB, ATTEMPT}
    restored = {}
    if "GPUSLOTS_LEASE" in environ:
        dropped.update(SET_BY_A_LEASE)
        with suppress(ValueError):
            restored = json.loads(environ.get(_REPLACED, "{}"))
    return {name: value for name, value in environ.items() if name not in dropped} | restored
