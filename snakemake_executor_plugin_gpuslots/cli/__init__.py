"""The `gpuslots` command: one file for each subcommand."""

import sys
from contextlib import suppress

from ..model.messages import Messages


def _to_stderr(level: str, line: str) -> None:
    """Since stdout belongs to the command or to a script."""
    with suppress(OSError):  # the terminal may be gone
        print(line, file=sys.stderr, flush=True)


messages = Messages(_to_stderr)
