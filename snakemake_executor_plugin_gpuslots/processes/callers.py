"""The shells and programs above a `gpuslots` command: who has called it, and from which script."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise, takewhile

from ..model.names import RUNNER
from . import procfs

_MAX_CODE_BYTES = 2**20


def ancestors() -> list[str]:
    """Name all the processes above us, for any of which `gpuslots wait` may be called later."""
    return [name_of(pid) for pid in _above_us() if not _is_subshell(pid)]


def possible_callers() -> list[int]:
    """Return ourselves, our wrappers and, last, the shell or program above those.

    A shell may give its own process to its last command, so any of them may have been the script.
    """
    found = [os.getpid()]
    for pid in _above_us():
        if _is_subshell(pid):
            continue
        found.append(pid)
        if not _is_wrapper(pid):
            break
    return found


def starter() -> int:
    """Return the process that has set up our streams, which may be a subshell."""
    return next((pid for pid in _above_us() if procfs.is_shell(pid) or not _is_wrapper(pid)), 0)


def name_of(pid: int) -> str:
    """Return a name that no other process will ever have, also after a reboot."""
    stat = procfs.stat_of(pid)
    return f"{_boot()} {pid} {stat and stat.started}"


def run_of_script() -> str:
    """Name our process group. A script's commands all have one, while each at a prompt gets its own."""
    return f"{_boot()} {os.getsid(0)} {os.getpgrp()}"


def is_at_a_prompt(pid: int) -> bool:
    is_typed_at = procfs.link(f"{pid}/fd/0").startswith(("/dev/pts/", "/dev/tty"))
    return procfs.is_shell(pid) and (is_typed_at or "-i" in procfs.words_of(pid)) and not code_of(pid)


def is_still_submitting(caller: int) -> bool:
    """Tell whether a `gpuslots submit ... &` of this shell has yet to store its job."""
    for pid in procfs.children(caller):
        pairs = pairwise(procfs.words_of(pid)[:8])
        is_submit = any(first.endswith("gpuslots") and second == "submit" for first, second in pairs)
        if is_submit and procfs.state_of(pid) not in "TZ":
            return True
    return False


def code_of(shell: int) -> str:
    """Return the text after a shell's -c, or else that of its script."""
    shell = next(pid for pid in [shell, *procfs.ancestors(shell)] if not _is_subshell(pid))
    words = procfs.words_of(shell)[1:]
    if any(word.startswith("-") and word[1:].isalpha() and "c" in word for word in words[:2]):
        return " ".join(words)
    code = b""
    for link in filter(lambda link: is_script(shell, link), set_aside(shell)):
        with suppress(OSError), open(link, "rb") as file:
            code += file.read(_MAX_CODE_BYTES)
    return os.fsdecode(code)


def set_aside(shell: int) -> list[str]:
    """Return the links to what a shell keeps for itself: its script, and streams that it has redirected."""
    with suppress(OSError):
        return [f"/proc/{shell}/fd/{fd}" for fd in os.listdir(f"/proc/{shell}/fd") if int(fd) >= 10]
    return []


def is_script(shell: int, link: str) -> bool:
    names = map(os.path.basename, procfs.words_of(shell))
    return os.path.isfile(link) and os.path.basename(os.path.realpath(link)) in names


def _above_us() -> Iterator[int]:
    """We stop at a queue's runner, since whoever happened to start that has nothing to do with its jobs."""
    runner = f"{RUNNER}\n".encode()
    return takewhile(lambda pid: procfs.read(f"{pid}/comm") != runner, procfs.ancestors(os.getpid()))


def _is_subshell(pid: int) -> bool:
    stat = procfs.stat_of(pid)
    if not stat or not stat.is_fork:
        return False
    return procfs.is_shell(pid) and procfs.words_of(pid) == procfs.words_of(stat.parent)


def _is_wrapper(pid: int) -> bool:
    """A wrapper's own command ends in ours, as with `timeout 1h gpuslots wait`."""
    return " ".join(procfs.words_of(pid)).rstrip().endswith(" ".join(["gpuslots", *sys.argv[1:]]).rstrip())


def _boot() -> str:
    return procfs.read("sys/kernel/random/boot_id")[:8].decode()
