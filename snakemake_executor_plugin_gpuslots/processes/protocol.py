"""What a supervisor and its owner tell each other. The owner is the run that has started the job."""

import json
import os
import pickle
import signal
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

from ..model.failure import Failure
from .limits import Limits

GRACE_SECONDS = 10.0  # A job has this long between TERM and KILL, unless its user says otherwise.
TAIL_BYTES = 64 * 1024  # We keep this much of the end of each stream, to explain a failure.
HEAD_BYTES = 512  # The start of a job's end file is set aside for its supervisor.
_MAX_DESCRIPTORS = 253  # Linux passes no more in one message.

# Whoever is not a supervisor's owner can stop its job by one of these signals.
STOP_SIGNALS = {
    Failure.INTERRUPTED: signal.SIGRTMIN,
    Failure.CANCELLED: signal.SIGRTMIN + 1,
    Failure.REQUEUED: signal.SIGRTMIN + 2,
}


class LeaseLocks(NamedTuple):
    """All that it takes to hold a lease, and to end it."""

    path: str
    fds: Sequence[int]
    usage_dir: str | None
    weight: float  # The lease counts as so many GPUs.


class Launch(NamedTuple):
    """The owner's first message: how to start the command, and how to treat it."""

    program: str
    command: Sequence[str]
    environment: Mapping[str, str]
    directory: int
    streams: Mapping[int, int]  # These are the owner's descriptors, by their numbers in the command.
    open_files: tuple[int, int]  # The user had set this limit.
    group: int  # The command joins this process group. With 0, it stays in the supervisor's.
    patience: float = 3  # Unless it has a `grace`, the command has so many seconds to answer Ctrl-C.
    grace: float | None = None
    deadline: float | None = None
    copied: Sequence[int] = ()  # These streams pass through the supervisor.
    log: int | None = None  # With a log, those streams go there instead.
    also_to: Mapping[int, int] = {}  # These files get a copy too, by each stream's number.
    end_file: int | None = None
    lease: LeaseLocks | None = None
    umask: int | None = None
    limits: Limits | None = None  # A submitted job has its submitter's.
    blocked_signals: Sequence[int] = ()
    own_session: bool = False
    ignores_hangup: bool = False
    stops_as_by_ctrl_c: bool = False
    is_only_command: bool = False  # No further command will start under its lease.
    awaits_leftovers: bool = False  # The job is running for as long as what it left is working.

    @property
    def descriptors(self) -> list[int]:
        optional = (fd for fd in (self.log, self.end_file) if fd is not None)
        locks = self.lease.fds if self.lease else ()
        files = [*self.streams.values(), *self.also_to.values()]
        return list(dict.fromkeys([self.directory, *files, *optional, *locks]))


class Started(NamedTuple):
    pid: int
    supervisor_pid: int


class Stop(NamedTuple):
    """Send TERM, and KILL after the grace."""

    cause: Failure
    most_grace: float = float("inf")


class Signal(Enum):
    """The owner's other messages."""

    INTERRUPT = "the command has had a Ctrl-C, and is stopped unless it ends by itself"
    KILL = "kill all of the job at once"
    DISMISS = "the owner sees to the lease itself"


class Ending(NamedTuple):
    """How a job ended. Nothing is left of one that failed or was stopped."""

    returncode: int  # It is negative for a signal, as in `subprocess`.
    time: float  # This is in seconds since 1970.
    stopped_for: str | None = None  # This is a `Failure`.
    grace_ran_out: bool = False
    ram_ran_out: bool = False  # The kernel has killed some process for RAM while it ran.
    leftover_failed: bool = False  # The command succeeded, and `returncode` is of a process that it left.
    output_error: str | None = None  # It says why some of its output could not be written.
    is_lost: bool = False  # The supervisor was killed, so we know nothing of the command's own end.
    leftover_pid: int | None = None  # This process of the job lives on.
    tails: Sequence[bytes] = ()

    @property
    def succeeded(self) -> bool:
        """Tell whether a plain command's job is done. Its output may be its only result."""
        return not (self.returncode or self.stopped_for or self.output_error)


def write_head(end_file: int, supervisor_pid: int, ending: Ending | None) -> None:
    """Put the supervisor's PID and the job's ending into its end file. It has the room already."""
    fields = ending and ending._replace(tails=())._asdict()
    with suppress(OSError):
        os.pwrite(
            end_file, json.dumps({"pid": supervisor_pid, "ending": fields}).encode().ljust(HEAD_BYTES), 0
        )


class Channel:
    """One end of the socket between a supervisor and its owner. Even a signal handler may send on it."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.fileno = connection.fileno
        self.close = connection.close

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        """If the other side has gone, we learn of that when we next receive."""
        data = pickle.dumps(message)
        data = len(data).to_bytes(4) + data
        with suppress(OSError):
            sent = socket.send_fds(self._socket, [data], fds) if fds else 0
            if data[sent:]:
                self._socket.sendall(data[sent:], socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[Any, list[int]]:
        """Return the next message and its descriptors. The message is None once the other side has gone."""
        try:
            size, fds, _, _ = socket.recv_fds(self._socket, 4, _MAX_DESCRIPTORS)
            missing = int.from_bytes(size)
            data = b""
            while missing and (more := self._socket.recv(missing)):
                data += more
                missing -= len(more)
        except OSError:
            return None, []
        return pickle.loads(data) if data and not missing else None, fds
