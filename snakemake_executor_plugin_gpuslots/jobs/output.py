"""A GPU job's output: its log, and the search for an out-of-memory error."""

import hashlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import IO, Any
from urllib.parse import quote

from ..gpus.errors import OUT_OF_MEMORY
from ..model.errors import Refusal
from ..model.text import plain

_TAIL_BYTES = 64 * 1024
_MAX_NAME = 200


def prepare_log_dir(path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise Refusal(
            f"--gpuslots-log-dir '{plain(path)}': cannot write there ({error.strerror}). "
            "Choose another directory."
        ) from None


def log_name(rule: str, wildcards: Mapping[str, str]) -> str:
    """One plain file name for each job, whatever its wildcards hold."""
    values = ",".join(
        f"{name}={quote(os.fsencode(str(value)), safe='')}" for name, value in wildcards.items()
    )
    name = ".".join(filter(None, [quote(rule, safe=""), values]))
    if len(name) > _MAX_NAME:
        name = f"{name[: _MAX_NAME - 17]}~{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return f"{name}.log"


class Output:
    """Keeps a copy of what a job prints: in a log, or else in a nameless file while it shows as usual.

    The copying is done by `tee`, because a job must outlive a killed Snakemake, and so must the far
    end of its pipes. The job gets pipes, not the log itself, which `> /dev/stderr` would truncate.
    """

    def __init__(self, log: str | None, header: Mapping[str, str]) -> None:
        self.log = log
        self._file: IO[bytes] = open(log, "a+b", buffering=0) if log else tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        if log:
            self._note({"time": time.strftime("%Y-%m-%d %H:%M:%S %z"), **header})
        self._start = self._file.tell()
        self._tees = [self._tee(target) for target in ([subprocess.DEVNULL] if log else [1, 2])]

    def redirect(self, popen_arguments: dict[str, Any]) -> None:
        if popen_arguments.get("stdout") != subprocess.PIPE:  # else Snakemake reads it
            popen_arguments["stdout"] = self._tees[0].stdin
        popen_arguments["stderr"] = self._tees[-1].stdin
        if self.log or (sys.stdout and sys.stdout.isatty()):
            # Into a pipe Python prints late, and after errors that came later.
            popen_arguments["env"].setdefault("PYTHONUNBUFFERED", "1")

    def tail(self) -> bytes:
        """The end of the output, once the job has ended."""
        for tee in self._tees:
            assert tee.stdin
            tee.stdin.close()
            with suppress(subprocess.TimeoutExpired):  # a stray child of the job may hold the pipe
                tee.wait(0.5)
        return _tail(self._file, self._start)

    def close(self, footer: Mapping[str, str]) -> None:
        with self._file:
            tail = self.tail()
            if self.log:
                with suppress(OSError):  # the job's result is worth more than its footer
                    self._file.write(b"\n" if tail and not tail.endswith(b"\n") else b"")
                    self._note(footer)

    def _note(self, fields: Mapping[str, str]) -> None:
        self._file.write("".join(f"# {name}: {plain(text)}\n" for name, text in fields.items()).encode())

    def _tee(self, target: int) -> "subprocess.Popen[bytes]":
        fd = self._file.fileno()
        # In a session of its own, so that Ctrl-C leaves it to take down the job's last words.
        return subprocess.Popen(
            ["tee", "-a", f"/dev/fd/{fd}"],
            stdin=subprocess.PIPE,
            stdout=target,
            pass_fds=[fd],
            start_new_session=True,
        )


def ran_out_of_memory(output: bytes, logs: Iterable[str]) -> bool:
    texts = [output]
    for path in filter(os.path.isfile, logs):
        with suppress(OSError), open(path, "rb") as file:
            texts.append(_tail(file, 0))
    return any(map(OUT_OF_MEMORY.search, texts))


def _tail(file: IO[bytes], start: int) -> bytes:
    return os.pread(file.fileno(), _TAIL_BYTES, max(start, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
