"""Runs a line for the `commands` recipe, and lasts until what the line started in the background has ended.

A rule's job is done when its command ends. So this program adopts the line's orphans, as those of
`bash -c 'prog &'`, and fails if one of them does. It runs as a script, under any executor.
"""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_MARK_FD = 200
_MARK_VARIABLE = "_GPUSLOTS_LINE"
# A line runs this after its prologue, so that we can tell its processes from a server of the prologue's.
MARKING = f"exec {_MARK_FD}< /dev/null; export {_MARK_VARIABLE}=1\n"

_PR_SET_CHILD_SUBREAPER = 36
_NO_FAILURE = {
    0,
    *(128 + number for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE)),
}
_CLEANUP_SECONDS = 2  # A KILL this close to the line's end is how scripts and programs end their helpers.


class _End(NamedTuple):
    code: int
    moment: float


def main(script: str) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # As a shell does, we answer Ctrl-C only once the line has had its time to save.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGCHLD])
    words = ["bash", "-eo", "pipefail", "-c", script]
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    shell = os.posix_spawnp("bash", words, os.environ, setsigmask=(), setsigdef=ignored_by_python)
    ends: dict[int, _End] = {}
    while shell not in ends:
        signal.sigwait([signal.SIGCHLD])
        ends |= _reap()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    line = ends.pop(shell)
    while line.code == 0:
        has_work = any(map(_is_work, psutil.Process().children()))
        ends |= _reap()
        for code, moment in ends.values():
            is_cleanup = code == 128 + signal.SIGKILL and abs(moment - line.moment) < _CLEANUP_SECONDS
            if code not in _NO_FAILURE and not is_cleanup:
                print(f"gpuslots: a job in the background failed with exit code {code}.", file=sys.stderr)
                return code
        if not has_work:
            break
        signal.sigtimedwait([signal.SIGCHLD], 1)
    return line.code


def _reap() -> dict[int, _End]:
    ends = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(child[1])
            ends[child[0]] = _End(code if code >= 0 else 128 - code, time.monotonic())
    return ends


def _is_work(child: psutil.Process) -> bool:
    """A daemon, such as ssh's, closes its descriptors and leaves our session. It may never end."""
    folder = Path("/proc", str(child.pid))
    if os.path.exists(folder / "fd" / str(_MARK_FD)):
        return True
    with suppress(psutil.Error):
        if _MARK_VARIABLE in child.environ() and os.getsid(child.pid) == os.getsid(0):
            return True
    return not (folder / "cmdline").read_bytes()  # It is ending, and we need its exit code.


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
