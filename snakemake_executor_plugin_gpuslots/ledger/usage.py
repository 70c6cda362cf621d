"""Who used how much, in the directory that `usage-dir` names. docs/admin.md has the format.

Each user appends to a file of their own. Its owner, not its text, says whose use it is.
"""

import fcntl
import os
import stat
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from msgspec import Struct, structs

from ..model.lease import Lease
from ..model.stored import Real, Whole, fields_of, from_json, to_json
from ..model.text import plain
from .directory import create_for_everyone, new_id
from .locks import SAFELY, is_at, try_lock

MAX_FILES = 10_000
MAX_USER_BYTES = 4 * 2**20
_FOLD_BYTES = 32 * 1024  # Each time a file has grown by this much, its lines are summed up.
_HOUR = 3600
_DAY = 86400
_MOST_GPUS = 1000


class Use(Struct):
    """One lease, or the sum of several."""

    start: Real
    end: Real
    gpu_seconds: Real
    idle_gpu_seconds: Real
    jobs: Whole = 1


def record(folder: str, lease: Lease, weight: float) -> None:
    """Append a lease that counts as `weight` GPUs, or raise OSError."""
    seconds = max(0, time.monotonic() - lease.since)
    now = time.time()
    idle = min(seconds, lease.idle_gpu_seconds / len(lease.parts))
    line = _line(Use(max(0, now - seconds), now, weight * seconds, weight * idle))
    if not os.path.exists(folder):
        create_for_everyone(folder)
    fd, path, locked = _own_file(folder)
    try:
        size = os.fstat(fd).st_size
        torn = size and os.pread(fd, 1, size - 1) != b"\n"
        os.write(fd, b"\n" + line if torn else line)
        if locked and size // _FOLD_BYTES != (size + len(line)) // _FOLD_BYTES:
            _fold(path, os.pread(fd, 2 * size, 0), now)
    finally:
        os.close(fd)


def totals(folder: str, since: float, warn: Callable[[str], None]) -> dict[int, Use]:
    """Return the use of each user id. Raise OSError if the directory cannot be listed."""
    uses: defaultdict[int, list[Use]] = defaultdict(list)
    for uid, data in _users_files(folder, warn):
        uses[uid] += (_after(use, since) for _, use in _parsed(data) if use and use.end > since)
    return {uid: _sum(own) for uid, own in uses.items() if own}


def _users_files(folder: str, warn: Callable[[str], None]) -> Iterator[tuple[int, bytes]]:
    """Yield each file's owner and contents."""
    bytes_read: Counter[int] = Counter()
    inodes = set()  # A hard link must not count twice.
    for path in _paths(folder, warn):
        with suppress(OSError), open(os.open(path, os.O_RDONLY | SAFELY), "rb") as file:
            info = os.fstat(file.fileno())
            if not stat.S_ISREG(info.st_mode) or info.st_ino in inodes:
                continue
            inodes.add(info.st_ino)
            others_can_write = info.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if others_can_write or bytes_read[info.st_uid] + info.st_size > MAX_USER_BYTES:
                warn(f"{plain(path)} is left out: it is too large, or others than its owner can change it.")
                continue
            bytes_read[info.st_uid] += info.st_size
            yield info.st_uid, file.read(info.st_size)


def _paths(folder: str, warn: Callable[[str], None]) -> list[str]:
    with os.scandir(folder) as entries:
        paths = [entry.path for entry in islice(entries, MAX_FILES + 1)]
    if len(paths) > MAX_FILES:
        warn(f"{plain(folder)} holds over {MAX_FILES} files, so some are left out. Remove the junk.")
    return sorted(path for path in paths if path.endswith(".jsonl"))


def _own_file(folder: str) -> tuple[int, str, bool]:
    """Open our file, and tell whether we have its lock. Anyone can take a name or a lock first."""
    me = os.geteuid()
    deadline = time.monotonic() + 1

    def names() -> Iterator[str]:
        yield f"{me}.jsonl"
        yield from sorted(n for n in os.listdir(folder) if n.startswith(f"{me}-") and n.endswith(".jsonl"))
        yield f"{me}-{new_id()}.jsonl"

    for path in (os.path.join(folder, name) for name in names()):
        while (fd := _open_if_ours(path)) is not None:
            while not (locked := try_lock(fd, fcntl.LOCK_EX)) and time.monotonic() < deadline:
                time.sleep(0.005)
            if is_at(fd, path):  # Otherwise it was folded while we waited.
                return fd, path, locked
            os.close(fd)
    raise PermissionError(13, "Permission denied")


def _open_if_ours(path: str) -> int | None:
    with suppress(OSError):
        fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | SAFELY, 0o644)
        info = os.fstat(fd)
        if stat.S_ISREG(info.st_mode) and info.st_uid == os.geteuid() and info.st_nlink == 1:
            os.fchmod(fd, 0o644)  # The umask must not hide it.
            return fd
        os.close(fd)
    return None


def _fold(path: str, data: bytes, now: float) -> None:
    """Replace the file's lines by a sum for each day, or for each hour of the last two days."""
    periods = defaultdict[tuple[float, float], list[Use]](list)
    newer = []
    for line, use in _parsed(data):
        if use:
            length = _HOUR if now - use.end < 2 * _DAY else _DAY
            periods[use.start // length * length, use.end // length * length].append(use)
        elif line.endswith(b"}"):  # A later release may have written it.
            newer.append(line + b"\n")
    with open(draft := f"{path}.{new_id()}", "xb") as file:
        try:
            os.fchmod(file.fileno(), 0o644)
            file.writelines([*newer, *(_line(_sum(own)) for own in periods.values())])
            file.flush()
            os.fsync(file.fileno())
            os.replace(draft, path)
        except OSError:
            os.unlink(draft)
            raise


def _parsed(data: bytes) -> Iterator[tuple[bytes, Use | None]]:
    for line in filter(None, data.splitlines()):
        use = from_json(line, Use) if line.startswith(b"{") else None
        sound = use and use.idle_gpu_seconds <= use.gpu_seconds <= (use.end - use.start + 1) * _MOST_GPUS
        yield line, use if sound else None


def _after(use: Use, since: float) -> Use:
    part = 1 if use.start >= since else (use.end - since) / (use.end - use.start)
    return Use(use.start, use.end, part * use.gpu_seconds, part * use.idle_gpu_seconds, use.jobs)


def _sum(uses: Iterable[Use]) -> Use:
    starts, ends, seconds, idle, jobs = zip(*map(structs.astuple, uses), strict=True)
    return Use(min(starts), max(ends), sum(seconds), sum(idle), sum(jobs))


def _line(use: Use) -> bytes:
    return to_json({key: round(value, 3) for key, value in fields_of(use).items()})
