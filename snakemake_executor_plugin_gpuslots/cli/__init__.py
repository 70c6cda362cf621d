"""The `gpuslots` command: one file for each subcommand.

Scripts call `submit` and `jobs` in loops, so those two import no more than they need. That leaves out the
ledger, the back ends and the engine, and with them msgspec, dataclasses and pathlib.
"""

import os
import time
from contextlib import suppress

from ..model.messages import Messages

# We take the time before the slow imports, so that commands are served in the order of their starts.
STARTED = time.monotonic()
TIMED_OUT = 124  # This is the exit code of timeout(1) too.


def _print(level: str, line: str) -> None:
    """We print on stderr, since stdout belongs to the command or to a script."""
    data = f"{line}\n".encode(errors="backslashreplace")
    with suppress(OSError):  # The terminal may be gone.
        while data:
            data = data[os.write(2, data) :]


messages = Messages(_print)


def terminal_width() -> int:
    """This is what shutil would say, which is slow to import."""
    with suppress(KeyError, ValueError):
        return max(20, int(os.environ["COLUMNS"]))
    with suppress(OSError):
        return os.get_terminal_size(1).columns or 80
    return 80
