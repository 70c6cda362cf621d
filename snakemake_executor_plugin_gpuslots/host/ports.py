"""A TCP port for the ranks of a job to meet on."""

import random
import socket
from collections.abc import Collection

from ..policy.errors import Refusal

# Below the kernel's ephemeral range, where any outgoing connection could take the port first.
_PORTS = range(20000, 29400)


def free_port(taken: Collection[int | None] = ()) -> int:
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
