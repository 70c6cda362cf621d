"""What a job writes: the log that we keep of it, and its own files."""

import os
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from urllib.parse import quote

from ..model.digests import digest
from ..model.errors import Refusal
from ..model.failure import Failure
from ..model.job import Outcome
from ..model.text import plain
from .protocol import TAIL_BYTES

_MAX_NAME = 200


def prepare_log_dir(path: str, flag: str, mode: int = 0o777) -> None:
    try:
        os.makedirs(path, mode, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise Refusal(
            f"{flag} '{plain(path)}': cannot write there ({error.strerror}). Choose another directory."
        ) from None


def log_name(rule: str, wildcards: Mapping[str, str]) -> str:
    """Return one plain file name for each job, whatever its wildcards hold."""
    values = ",".join(
        f"{name}={quote(os.fsencode(str(value)), safe='')}" for name, value in wildcards.items()
    )
    name = ".".join(filter(None, [quote(rule, safe=""), values]))
    if len(name) > _MAX_NAME:
        name = f"{name[: _MAX_NAME - 17]}~{digest(name, 16)}"
    return f"{name}.log"


class Log:
    """A job's output, between a header and a footer. Later attempts are appended."""

    def __init__(self, path: str, is_private: bool = False) -> None:
        with suppress(FileExistsError):
            os.makedirs(os.path.dirname(path) or ".")
        self.fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600 if is_private else 0o666)

    def begin(self, job: Outcome, command: str) -> None:
        self._note(
            time=time.strftime("%Y-%m-%d %H:%M:%S %z"),
            rule=job.rule,
            wildcards=", ".join(f"{name}={value}" for name, value in job.wildcards.items()),
            cards=",".join(job.gpus),
            command=command.strip(),
        )

    def close(self, job: Outcome) -> None:
        with suppress(OSError):
            if os.pread(self.fd, 1, max(0, os.fstat(self.fd).st_size - 1)) != b"\n":
                os.write(self.fd, b"\n")
        if job.cause not in (None, Failure.ERROR):
            self._note(cause=str(job.cause).replace("_", " "))
        if job.note:
            self._note(note=job.note)
        self._note(**{"exit code": str(job.exit_code), "seconds": f"{job.seconds or 0:.1f}"})
        os.close(self.fd)

    def _note(self, **fields: str) -> None:
        with suppress(OSError):  # The job is worth more than its log.
            os.write(self.fd, "".join(f"# {name}: {plain(text)}\n" for name, text in fields.items()).encode())


def output_key(files: Iterable[str]) -> str:
    """A run knows an earlier start of a job by this key, which shows colleagues none of its paths."""
    return digest(os.fsencode("\0".join([os.getcwd(), *sorted(files)])), 32)


def tail_of(path: str) -> bytes | None:
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return os.pread(file.fileno(), TAIL_BYTES, max(0, os.fstat(file.fileno()).st_size - TAIL_BYTES))
    return None
