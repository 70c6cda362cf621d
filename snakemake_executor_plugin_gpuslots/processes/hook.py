"""The command of `on-fail`."""

import signal
import subprocess
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from ..model.messages import Messages

# Python waits for this thread at its exit, so every hook gets started. The command inherits its mask.
_starter = ThreadPoolExecutor(1, initializer=signal.pthread_sigmask, initargs=(signal.SIG_SETMASK, []))


def tell_of_failure(
    command: str,
    label: str,
    exit_code: int | None,
    log: str | None,
    environment: Mapping[str, str],
    directory: str | None,
    messages: Messages,
) -> None:
    """This does not wait. The command has none of our streams, so not even their readers wait for it."""
    told = {
        "GPUSLOTS_LABEL": label,
        "GPUSLOTS_EXIT_CODE": "" if exit_code is None else str(exit_code),
        "GPUSLOTS_LOG": log or "",
    }

    def start() -> None:
        try:
            subprocess.Popen(
                command,
                shell=True,
                env={**environment, **told},
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            messages.warn(f"cannot start the command of on-fail: {error.strerror}.")

    _starter.submit(start)
