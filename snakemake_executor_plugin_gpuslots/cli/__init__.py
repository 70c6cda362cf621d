"""The `gpuslots` command: one file for each subcommand."""

import time

from ..model.messages import Messages
from ..processes.printer import Printer

# Before the slow imports, so that commands are served in the order of their starts.
STARTED = time.monotonic()

stderr = Printer(2)  # since stdout belongs to the command or to a script


def _print(level: str, line: str) -> None:
    stderr.write(f"{line}\n")
    stderr.flush()


messages = Messages(_print)
