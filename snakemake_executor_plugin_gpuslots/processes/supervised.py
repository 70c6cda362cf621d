"""The owner's side of a supervisor. To Snakemake it looks like the command's `subprocess.Popen`."""

import errno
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
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ..model.failure import Failure
from ..model.names import FORK_SERVER
from .fallback import end_without_supervisor
from .protocol import GRACE_SECONDS, Channel, Ending, Launch, LeaseLocks, Signal, Started, Stop

OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)  # Jobs get back the limit that the user set.
_SPARE_FILES = 64
_FILES_FOR_A_JOB = 10  # Three of those are for the event loop of Snakemake's worker.
# People clean up with `pkill -f snakemake`, so our paths go to the fork server in its environment.
_BOOT = "import os,sys;m,*p=os.environ['_SERVE'].split(':');sys.path+=p;__import__(m,fromlist='_').serve()"

Stream = int | IO[Any] | None  # `subprocess.Popen` takes such a stream.


def room_for_jobs(wanted: int) -> int:
    """Tell how many jobs the limit on open files allows at once. It is raised if it has to be, and can be."""
    soft, hard = OPEN_FILES
    soft = max(soft, min(_SPARE_FILES + _FILES_FOR_A_JOB * wanted, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(2, (soft - _SPARE_FILES) // _FILES_FOR_A_JOB)


@contextmanager
def signals_blocked() -> Iterator[None]:
    """A thread or a process that starts in here inherits the mask, and so takes no signal."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _ForkServer:
    """This process's fork server. It starts when it is first needed, and again if it has been killed."""

    def __init__(self) -> None:
        self._requests = socket.socket(socket.AF_UNIX)
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._process and self._process.poll() is None:
            return
        self._requests.close()
        self._requests, theirs = socket.socketpair()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        paths = [str(Path(__file__).parents[2]), *filter(os.path.isabs, sys.path)]
        environment["_SERVE"] = ":".join([f"{__package__}.fork_server", *paths])
        environment["PYTHONHOME"] = f"{sys.base_prefix}:{sys.base_exec_prefix}"  # Its name does not tell.
        with theirs, signals_blocked():
            self._process = subprocess.Popen(
                [FORK_SERVER, "-SP", "-c", _BOOT],
                executable=sys.executable,
                env=environment,
                cwd="/",
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                # A group whose leader is outside our PID namespace has no number, and can only be inherited.
                process_group=0 if os.getpgrp() else None,
            )

    def fork(self) -> Channel:
        self.start()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._requests, [b"."], [theirs.fileno()])
        return Channel(ours)


fork_server = _ForkServer()
_starting = threading.Lock()  # A hundred starts at once would need several descriptors each.


class Supervised:
    """One thread waits for it. Any thread, or a signal handler, may tell it to stop."""

    def __init__(
        self,
        command: Sequence[str] | str,
        environment: Mapping[str, str],
        *,
        executable: str | None = None,
        shell: bool = False,
        cwd: str = ".",
        stdin: Stream = None,
        stdout: Stream = None,
        universal_newlines: bool | None = None,
        bufsize: int = -1,
        close_fds: bool = True,
        **options: Any,
    ) -> None:
        """Start the command, or raise OSError. The `options` are fields of `Launch`; the rest are Popen's."""
        if isinstance(command, str):
            command = [executable or "/bin/sh", "-c", command] if shell else [command]
        self.returncode: int | None = None
        self.ending: Ending | None = None
        self._killed_by = math.inf  # Once it has been told to stop, it is killed by this time.
        self._pipes: dict[int, IO[Any]] = {}
        with _starting, ExitStack() as opened:
            self._launch = Launch(
                _found(executable or command[0], environment),
                list(command),
                dict(environment),
                directory=_closing(os.open(cwd, os.O_PATH), opened),
                streams=self._streams({0: stdin, 1: stdout}, close_fds, bool(universal_newlines), opened),
                open_files=OPEN_FILES,
                group=os.getpgrp(),
                **options,
            )
            self._channel = fork_server.fork()
            self._channel.send(self._launch, self._launch.descriptors)
        self.stdin = self._pipes.get(0)
        self.stdout = self._pipes.get(1)
        self._grace = GRACE_SECONDS if self._launch.grace is None else self._launch.grace
        self.pid, self.supervisor_pid = self._await_start()

    def fileno(self) -> int:
        """It is readable once `wait` has the exit code."""
        return self._channel.fileno()

    def wait(self) -> int:
        if self.returncode is None:
            self.ending = self._channel.receive()[0] or self._end_without_supervisor([self.pid])
            # A program that saves and exits with 0 when it is told to stop has not done its work.
            self.returncode = self.ending.returncode or (-signal.SIGTERM if self.ending.stopped_for else 0)
        return self.returncode

    def hang_up(self, leaves_lease: bool = False) -> None:
        """Call it after `wait`. With `leaves_lease`, the lease stays with what the command has left."""
        if not leaves_lease:
            self._channel.send(Signal.DISMISS)
        self._channel.close()

    def hold(self, lease: LeaseLocks) -> None:
        """Have the supervisor hold a further lease."""
        self._channel.send(lease, lease.fds)

    def interrupt(self) -> None:
        """Let the command answer a signal that it has had already, and then stop it."""
        patience = self._launch.patience if self._launch.grace is None else self._grace
        self._order(Signal.INTERRUPT, patience + self._grace)

    def stop(self, cause: Failure, most_grace: float = math.inf) -> None:
        self._order(Stop(cause, most_grace), min(self._grace, most_grace))

    def terminate(self) -> None:
        self.stop(Failure.INTERRUPTED)

    def kill(self) -> None:
        self._order(Signal.KILL, 0)

    def stopping_until(self) -> float | None:
        """Tell when it is killed at the latest, if it is being stopped."""
        deadline = self._launch.deadline or math.inf
        killed_by = min(self._killed_by, deadline + self._grace if time.monotonic() >= deadline else math.inf)
        return None if killed_by == math.inf else killed_by

    def _order(self, order: Stop | Signal, seconds_left: float) -> None:
        self._killed_by = min(self._killed_by, time.monotonic() + seconds_left)
        self._channel.send(order)

    def _streams(
        self, given: Mapping[int, Stream], close_fds: bool, is_text: bool, opened: ExitStack
    ) -> dict[int, int]:
        numbers = range(3) if close_fds else map(int, os.listdir("/proc/self/fd"))
        streams = {fd: fd for fd in numbers if _is_passed_on(fd)}
        for number, stream in given.items():
            if stream == subprocess.DEVNULL:
                streams[number] = _closing(os.open(os.devnull, os.O_RDWR), opened)
            elif stream == subprocess.PIPE:
                reader, writer = os.pipe()
                ours, theirs, mode = (reader, writer, "r") if number else (writer, reader, "w")
                self._pipes[number] = open(ours, mode if is_text else f"{mode}b")  # noqa: SIM115
                streams[number] = _closing(theirs, opened)
            elif stream is not None:
                streams[number] = stream if isinstance(stream, int) else stream.fileno()
        return streams

    def _await_start(self) -> Started:
        answer = self._channel.receive()[0]
        if isinstance(answer, Started):
            return answer
        self._channel.close()
        if answer is None:  # The supervisor was killed, perhaps just after it had started the command.
            self._end_without_supervisor([])
        raise answer or OSError(errno.ECHILD, "its supervisor was killed")

    def _end_without_supervisor(self, pids: list[int]) -> Ending:
        launch = self._launch
        end_without_supervisor(pids, launch.lease.fds[0] if launch.lease else launch.end_file, self._grace)
        return Ending(-signal.SIGKILL, time.time(), is_lost=True)


def _found(program: str, environment: Mapping[str, str]) -> str:
    if "/" in program:  # It may be meant from another directory than ours.
        return program
    return shutil.which(program, path=environment.get("PATH")) or program


def _closing(fd: int, opened: ExitStack) -> int:
    opened.callback(os.close, fd)
    return fd


def _is_passed_on(fd: int) -> bool:
    with suppress(OSError):
        return os.get_inheritable(fd)
    return False
