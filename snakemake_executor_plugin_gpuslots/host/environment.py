"""What a job sees of its lease."""

import os
import random
import socket
from collections.abc import Collection, Mapping

from ..policy.errors import Refusal

# Below the kernel's ephemeral range, where any outgoing connection could take the port first.
_PORTS = range(20000, 29400)

_JAX = ("XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")


def free_port(taken: Collection[int | None] = ()) -> int:
    # Not the shared generator: a Snakefile may have seeded that, and expects its own sequence.
    for port in random.SystemRandom().sample(_PORTS, 50):
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        if port not in taken:
            return port
    raise Refusal(f"found no free TCP port from {_PORTS.start} to {_PORTS.stop}. Close some servers.")


def growing_memory() -> dict[str, str]:
    """Stop JAX and TensorFlow from taking most of a card at once, unless the user has chosen."""
    variables = {"TF_FORCE_GPU_ALLOW_GROWTH": os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH", "true")}
    if not any(name in os.environ for name in _JAX):
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return variables


def for_containers_too(variables: Mapping[str, str]) -> dict[str, str]:
    """Apptainer's --cleanenv drops all but these."""
    prefixes = ("", "APPTAINERENV_", "SINGULARITYENV_")
    return {prefix + name: value for prefix in prefixes for name, value in variables.items()}
