"""The owner's side of a supervisor. To Snakemake it looks like the command's `subprocess.Popen`."""

import errno
import marshal
import math
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from ..gpus.owners import SUPERVISOR
from ..model.lease import MOST_GRACE, Lease
from . import supervisor, unsupervised

OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)  # as the user set it; jobs get it back
_SPARE_FILES = 64
_FILES_FOR_A_JOB = 9  # three of those are for the event loop of Snakemake's worker
_STREAMS = ("stdin", "stdout", "stderr")
_starting = threading.Lock()  # else a hundred starts at once would need several descriptors each


def room_for_jobs(wanted: int) -> int:
    """How many supervised jobs the limit on open files allows. It is raised if it has to be, and can be."""
    soft, hard = OPEN_FILES
    soft = max(soft, min(_SPARE_FILES + _FILES_FOR_A_JOB * wanted, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(2, (soft - _SPARE_FILES) // _FILES_FOR_A_JOB)


class Supervised:
    """One thread waits for it. Any thread, or a signal handler, may tell it to end."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        program: str | None = None,
        lease: Lease | None = None,
        locks: Sequence[int] = (),
        copied: Sequence[int] = (),
        log: int | None = None,
        inherited: Sequence[int] = (),
        deadline: float | None = None,
        patience: float,
        grace: float | None = None,
        trace: int | None = None,
        own_session: bool = False,
        stops_as_by_ctrl_c: bool = False,
        ignores_hangup: bool = False,
        orphan: tuple[str, object] | None = None,
        is_only_command: bool = False,
        blocked_signals: Sequence[int] = (),
        **streams: Any,
    ) -> None:
        """Raises OSError if the command cannot start.

        The streams in `copied` pass through the supervisor, into `log` if there is one. The command has
        `patience` seconds to answer an interrupt, unless it has a `grace`. If we die, the supervisor calls
        `finish` in the module that `orphan` names. If it `is_only_command` under its lease, the supervisor
        frees that when we are slow to. `streams`, and a directory or a umask, are for `subprocess.Popen`.
        """
        self.returncode: int | None = None
        self.timed_out = False
        self.lost = False  # the supervisor was killed
        self.ended_by_us = False
        self.tails: list[bytes] = []
        self._killed_by = math.inf  # at the latest, once it has been told to stop
        self._lease = lease
        self._grace = supervisor.GRACE_SECONDS if grace is None else grace
        self._patience = patience if grace is None else grace
        self._deadline = deadline or math.inf
        program = program or command[0]
        inherited = [*inherited, *_if_any(log)]
        standard = [fd for fd, name in enumerate(_STREAMS) if is_passed_on(fd) or streams.get(name)]
        spec = {
            "name": SUPERVISOR.encode(),
            "program": os.fsencode(_found(program, environment)),
            "command": list(map(os.fsencode, command)),
            "environment": {os.fsencode(name): os.fsencode(value) for name, value in environment.items()},
            "locks": list(locks),
            "copied": [fd for fd in copied if fd in standard],
            "log": log,
            "inherited": standard + inherited,
            "open_files": OPEN_FILES,
            "blocked_signals": list(map(int, blocked_signals)),
            "deadline": deadline,
            "patience": self._patience,
            "grace": grace,
            "most_grace": MOST_GRACE,
            "trace": trace,
            "own_session": own_session,
            "stops_as_by_ctrl_c": stops_as_by_ctrl_c,
            "ignores_hangup": ignores_hangup,
            "is_only_command": is_only_command,
            "orphan": orphan and ([path for path in sys.path if os.path.isabs(path)], *orphan),
        }
        payload = marshal.dumps((_code(), spec))
        passed = [*locks, *inherited, *_if_any(trace)]
        with _starting:
            self._socket, theirs = socket.socketpair()
            with theirs:
                self._process = _start(theirs.fileno(), len(payload), lease, passed, streams)
        self.stdin = self._process.stdin
        self.stdout = self._process.stdout
        self._say(payload)
        self.pid: int = self._answer(otherwise=0)
        if self.pid <= 0:
            self._fail_to_start()

    def fileno(self) -> int:
        """Readable once `wait` has the exit code."""
        return self._socket.fileno()

    def wait(self) -> int:
        """Nothing is left of a command that failed or was ended."""
        if self.returncode is not None:
            return self.returncode
        result = self._answer(otherwise=None)
        self.lost = result is None
        code, self.timed_out, self.tails = result or (-signal.SIGKILL, False, [])
        if self.timed_out and not code:  # a trap that exits with 0 does not make up for the missing work
            code = -signal.SIGTERM
        self.returncode = int(code)
        self._say(supervisor.HEARD)
        lingers = self._answer(otherwise=None)
        if lingers is None and code:
            self._end_in_its_place([self.pid] if self.lost else [])
        self._close(bool(lingers))
        return self.returncode

    def interrupt(self) -> None:
        """Let the command answer a signal that it has had already, then end its tree."""
        self._order(supervisor.INTERRUPT, self._patience + self._grace)

    def terminate(self) -> None:
        self.ended_by_us = True
        self._order(supervisor.END, self._grace)

    def give_way(self) -> None:
        self.ended_by_us = True
        self._order(supervisor.GIVE_WAY, min(self._grace, MOST_GRACE))

    def kill(self) -> None:
        self.ended_by_us = True
        self._order(supervisor.KILL, 0)

    def stopping_until(self) -> float | None:
        """When it is killed at the latest, if it is being stopped."""
        if time.monotonic() >= self._deadline:
            return min(self._killed_by, self._deadline + self._grace)
        return None if self._killed_by == math.inf else self._killed_by

    def _order(self, order: bytes, seconds_left: float) -> None:
        self._killed_by = min(self._killed_by, time.monotonic() + seconds_left)
        self._say(order)

    def _fail_to_start(self) -> NoReturn:
        """The supervisor has answered with an error's number, negated, or not at all."""
        if not self.pid:  # it was killed, perhaps just after it started the command
            self._end_in_its_place([])
        self._close(lingers=False)
        number = -self.pid or errno.ECHILD
        raise OSError(number, os.strerror(number))

    def _end_in_its_place(self, roots: list[int]) -> None:
        unsupervised.end(roots, lease_ids=[self._lease.id] if self._lease else [], grace=self._grace)

    def _say(self, data: bytes) -> None:
        with suppress(OSError):
            self._socket.sendall(data, socket.MSG_NOSIGNAL)

    def _answer(self, otherwise: Any) -> Any:
        try:
            return marshal.loads(self._receive(int.from_bytes(self._receive(4))))
        except (EOFError, OSError):
            return otherwise

    def _receive(self, size: int) -> bytes:
        """No more than that, or `fileno` would not tell of the next message."""
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data))):
                raise EOFError
            data += more
        return data

    def _close(self, lingers: bool) -> None:
        self._socket.close()
        if lingers:
            threading.Thread(target=self._process.wait, daemon=True).start()
        else:
            self._process.wait()


def _found(program: str, environment: Mapping[str, str]) -> str:
    if "/" in program:  # it may be meant from another directory than ours
        return program
    return shutil.which(program, path=environment.get("PATH")) or program


def _if_any(fd: int | None) -> list[int]:
    return [] if fd is None else [fd]


def _start(fd: int, size: int, lease: Lease | None, fds: list[int], streams: Any) -> "subprocess.Popen[Any]":
    """People clean up with `pkill -f snakemake`, so its command line has no path and no readable label."""
    boot = f"import marshal,posix;d=open({fd},'rb',closefd=False).read({size})"
    boot += f";len(d)<{size} and posix._exit(1)"  # we were killed before we could send it
    boot += f";c,s=marshal.loads(d);exec(c);Supervisor({fd},s).run();posix._exit(0)"
    about = [lease.id, lease.label.encode(errors="replace").hex()] if lease else ["", ""]
    environment = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
    environment["PYTHONHOME"] = f"{sys.base_prefix}:{sys.base_exec_prefix}"  # which it would get from a path
    # It inherits this mask and keeps it, so that only KILL can part it from its job.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        return subprocess.Popen(
            [SUPERVISOR, "-SPB", "-c", boot, *about],
            executable=sys.executable,
            env=environment,
            pass_fds=[fd, *fds],
            **streams,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@cache
def _code() -> Any:
    """Compiled here, since the supervisor has no path to import it by."""
    assert supervisor.__spec__
    loader: Any = supervisor.__spec__.loader
    return loader.get_code(supervisor.__name__)


def is_passed_on(fd: int) -> bool:
    with suppress(OSError):
        return os.get_inheritable(fd)
    return False
