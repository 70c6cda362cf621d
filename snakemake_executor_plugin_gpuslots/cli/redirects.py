"""What the redirects on a line with `gpuslots submit` mean for its job."""

import fcntl
import os
import re
import select
import stat
import time
from collections.abc import Sequence
from contextlib import suppress

from ..model.errors import Refusal
from ..model.text import plain
from ..processes import callers, procfs
from . import messages

_MAX_INPUT_BYTES = 16 * 2**20  # We store this much input with a job.
_COPIED_BYTES = 2**20  # A file up to this size is copied, since a loop may write it anew for each job.
_SETTLE_SECONDS = 1  # We wait this long for the shell to finish a here-document or a pipeline.
_PIPE_BYTES = 2**16


def file_of(stream: int) -> str | None:
    """Return the path of the regular file that one of our streams is, if it has a path."""
    path = procfs.link(f"self/fd/{stream}")
    with suppress(OSError):
        info = os.fstat(stream)
        if stat.S_ISREG(info.st_mode) and os.path.samestat(info, os.stat(path)):
            return path
    return None


def output_file(stream: int) -> str | None:
    """Return the file to which the job's stream is to be appended, if ours goes to one."""
    path = file_of(stream)
    if path and not os.access(path, os.W_OK):
        messages.warn(f"the job may not write to {plain(path)}, so only its log gets its output.")
        return None
    if path:  # A script that shares this descriptor would otherwise write over what the job has appended.
        fcntl.fcntl(stream, fcntl.F_SETFL, fcntl.fcntl(stream, fcntl.F_GETFL) | os.O_APPEND)
    return path


def refuse_substitutions(command: Sequence[str]) -> None:
    if any("/fd/" in word and re.search(r"(^|=)/(dev|proc/self)/fd/[0-9]{2}$", word) for word in command):
        raise Refusal(
            "the pipe of `<(...)` or `>(...)` will be gone when the job starts. Use a file, or write "
            "`gpuslots run` instead."
        )


def inode_if_of_this_line(stream: int) -> int | None:
    """Return the inode of a stream's file, unless the whole script writes to that."""
    shell = callers.starter()
    is_of_script = _is_shared(stream, shell) and not _has_set_aside(shell, stat.S_IWUSR)
    return None if is_of_script else os.fstat(stream).st_ino


def refuse_pipe_into_file() -> None:
    """The file would get the job's id in place of its output. A whole script may be piped anywhere."""
    if not stat.S_ISFIFO(os.fstat(1).st_mode):
        return
    shell = callers.starter()
    if _is_shared(1, shell) or not procfs.is_shell(shell):
        return
    # The shell may have yet to start the other commands of the pipeline.
    deadline = time.monotonic() + _SETTLE_SECONDS
    while any(map(_is_busy_shell, _beside_us(shell))) and time.monotonic() < deadline:
        time.sleep(0.002)
    readers = {procfs.link(f"{pid}/fd/0"): pid for pid in _beside_us(shell)}
    pipe = procfs.link("self/fd/1")
    while reader := readers.pop(pipe, None):
        pipe = procfs.link(f"{reader}/fd/1")
        program = os.path.basename(procfs.words_of(reader)[0])
        has_own_file = os.path.isfile(pipe) and pipe != procfs.link(f"{shell}/fd/1")
        if program == "tee" or (has_own_file and not _keeps_the_id(reader, program)):
            _make_heard(shell)
            raise Refusal(
                f"`{plain(program)}` would get only the job's id, since the job runs later. To keep the "
                "pipe, write `gpuslots run` instead. Or put `> FILE` or `--log FILE` in its place."
            )


def take_input(may_change: bool) -> str | bytes | None:
    """Return the input that this line gives its job: a file's path, or else the input itself.

    The script's own stdin is left as it is. A file that `may_change` is to be read when the job starts.
    """
    info = os.fstat(0)
    if not stat.S_ISREG(info.st_mode) and not stat.S_ISFIFO(info.st_mode):
        return None
    shell = callers.starter()
    is_shared = _is_shared(0, shell)
    if is_shared and not _has_set_aside(shell, stat.S_IRUSR):
        return None
    if stat.S_ISREG(info.st_mode):
        if os.lseek(0, 0, os.SEEK_CUR):  # A loop is reading it.
            return None
        path = file_of(0)
        if path and (may_change or info.st_size > _COPIED_BYTES):
            return path
        return _within_bounds(os.pread(0, _MAX_INPUT_BYTES + 1, 0))
    if procfs.is_shell(shell) and not is_shared:
        with open(0, "rb", closefd=False) as pipe:
            return _within_bounds(pipe.read(_MAX_INPUT_BYTES + 1))
    return _copy_of_pipe() if not is_shared or _may_be_a_here_document(shell) else None


def _is_shared(stream: int, shell: int) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(stream), os.stat(f"/proc/{shell}/fd/{stream}"))
    return False


def _make_heard(shell: int) -> None:
    """`2> /dev/null` was meant for the job. It must not hide our refusal, whose exit code the pipe hides."""
    with suppress(OSError):
        if procfs.link("self/fd/2") == os.devnull:
            os.dup2(os.open(f"/proc/{shell}/fd/2", os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), 2)


def _keeps_the_id(reader: int, program: str) -> bool:
    """`| tail -1 > FILE` is a way to keep an id, while `>> FILE` collects results."""
    return program == "tail" and not procfs.flags_of(reader, 1) & os.O_APPEND


def _has_set_aside(shell: int, access: int) -> bool:
    """Tell whether a shell has put away an input or an output of its own, to redirect that for a while.

    dash does so for any command, and bash for a function or a loop.
    """
    with suppress(OSError):
        links = (link for link in callers.set_aside(shell) if not callers.is_script(shell, link))
        return procfs.is_shell(shell) and any(os.lstat(link).st_mode & access for link in links)
    return False


def _may_be_a_here_document(shell: int) -> bool:
    """To a shell, the pipe that feeds a loop looks just like a here-document. So we go by its code."""
    code = callers.code_of(shell)
    return not re.search(r"\bread\b", code) or "<<" in re.sub(r"\bdone\s*<<+", "", code)


def _copy_of_pipe() -> bytes | None:
    """Return what a pipe holds, and leave it there, since it may be a loop's list after all.

    One that stays open is a channel such as ssh's, and no input.
    """
    poller = select.poll()
    poller.register(0, select.POLLIN)
    if not any(events & select.POLLIN for _, events in poller.poll(0)):
        return None
    poller.modify(0, select.POLLHUP)
    has_ended = poller.poll(_SETTLE_SECONDS * 1000)
    import ctypes  # Python lacks tee(2), and few submits need it.

    reader, writer = os.pipe()
    size = ctypes.CDLL(None).tee(0, writer, ctypes.c_size_t(_PIPE_BYTES), os.SPLICE_F_NONBLOCK)
    data = os.read(reader, size) if size > 0 else b""
    if not has_ended and size >= select.PIPE_BUF:
        raise _too_much_input()
    return data if has_ended else None


def _within_bounds(data: bytes) -> bytes:
    if len(data) > _MAX_INPUT_BYTES:
        raise _too_much_input()
    return data


def _too_much_input() -> Refusal:
    return Refusal(
        "there is more on stdin than we can keep for the job. Put it into a file, and write `< FILE`. "
        "If it is not meant for the job, write `< /dev/null`."
    )


def _beside_us(shell: int) -> list[int]:
    """Return the shell, its children and ours. Ours are those that `> >(tee log)` has started."""
    return [shell, *procfs.children(shell), *procfs.children(os.getpid())]


def _is_busy_shell(pid: int) -> bool:
    return procfs.state_of(pid) in "RD" and procfs.is_shell(pid)
