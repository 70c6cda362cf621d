"""What a job passes on to a `gpuslots` that it starts, beyond its lease."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from ..model.names import LABEL_VARIABLE

ATTEMPT = "GPUSLOTS_ATTEMPT"
JOB_ID = "GPUSLOTS_JOB_ID"
JAX_PREALLOCATION = "XLA_PYTHON_CLIENT_PREALLOCATE"
TENSORFLOW_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
TORCHRUN_GRACE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"

# These are private.
END_FILE = "_GPUSLOTS_JOB"  # That path tells the queue, the id and the attempt of a submitted job.
_GRACE = "_GPUSLOTS_GRACE"
_REPLACED = "_GPUSLOTS_REPLACED"  # It has the user's own values of the variables that a lease sets.

_OURS = ("COUNT", "UUIDS", "SLOT", "LEASE", "MEM_MB", "MEM_FRACTION", "ATTEMPT")
_OTHERS = (
    "MASTER_PORT",
    "PET_MASTER_PORT",
    JAX_PREALLOCATION,
    TENSORFLOW_GROWTH,
    TORCHRUN_GRACE,
)


@cache
def set_by_a_lease() -> list[str]:
    """Return the names of the variables. Few submits come from inside a lease, so few load the back ends."""
    from ..gpus.backend import CONTAINER_PREFIXES
    from ..gpus.machine import GPU_VARIABLES

    names = [*GPU_VARIABLES, *_OTHERS, *(f"GPUSLOTS_{name}" for name in _OURS)]
    return [prefix + name for prefix in ("", *CONTAINER_PREFIXES) for name in names]


def submitted_job() -> int | None:
    """Return the id of the submitted job that this process belongs to, if any."""
    text = os.environ.get(JOB_ID, "")
    return int(text) if text.isdecimal() else None


def for_nested_commands(inherited: Mapping[str, str], grace: float | None) -> dict[str, str]:
    variables = {} if grace is None else {_GRACE: str(grace)}
    replaced = {name: inherited[name] for name in set_by_a_lease() if name in inherited}
    if replaced and "GPUSLOTS_LEASE" not in inherited:
        variables[_REPLACED] = json.dumps(replaced)
    return variables


def inherited_grace(environ: Mapping[str, str]) -> float | None:
    """Without the job's grace, a `gpuslots launch` inside it would kill its ranks too soon."""
    with suppress(KeyError, ValueError):
        return float(environ[_GRACE])
    return None


def outside_the_lease(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables as they were before the outermost lease."""
    dropped = {LABEL_VARIABLE, _GRACE, _REPLACED, END_FILE, JOB_ID, ATTEMPT}
    restored = {}
    if "GPUSLOTS_LEASE" in environ:
        dropped.update(set_by_a_lease())
        with suppress(ValueError):
            restored = json.loads(environ.get(_REPLACED, "{}"))
    return {name: value for name, value in environ.items() if name not in dropped} | restored
