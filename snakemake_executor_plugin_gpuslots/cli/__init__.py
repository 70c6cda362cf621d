"""The `gpuslots` command: one file for each subcommand."""

import os
import time
from contextlib import suppress

from ..model.messages import Messages

STARTED = (
    time.monotonic()
)  # before the slow imports, so that commands are served in the order of their starts


def _to_stderr(level: str, line: str) -> None:
    """Since stdout belongs to the command or to a script."""
    with suppress(OSError):  # the terminal may be gone
        os.write(2, f"{line}\n".encode(errors="replace"))  # at once, or lines of several commands would mix


messages = Messages(_to_stderr)
