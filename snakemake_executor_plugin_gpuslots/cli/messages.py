"""Our own lines go to stderr, since stdout belongs to the command or to a script."""

import sys
from contextlib import suppress
from functools import cache


def say(text: str) -> None:
    with suppress(OSError):  # the terminal may be gone
        print(f"gpuslots: {text}", file=sys.stderr, flush=True)


@cache
def warn(text: str) -> None:
    """Each warning once."""
    say(f"warning: {text}")
