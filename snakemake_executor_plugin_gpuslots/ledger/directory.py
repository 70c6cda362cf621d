"""The ledger's directory: files that count only while somebody holds a lock on them."""

import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ..model.errors import Refusal
from .locks import SAFELY, is_at, try_lock, unlock
from .records import MAX_BYTES

MAX_FILES = 20_000
_DRAFT = ".draft"
_DRAFT_SECONDS = 60


class LedgerError(Refusal):
    """The ledger cannot be used, perhaps only for a moment."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem}. {fix}." if fix else problem)
        self.problem = problem


def new_id() -> str:
    """An id is never used again, so whoever finds its file dead may remove it."""
    return os.urandom(12).hex()


def create_for_everyone(path: str) -> None:
    """Make the directory under another name first, so that nobody ever sees it with our umask."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{new_id()}"
    os.mkdir(draft)
    try:
        os.chmod(draft, 0o1777)
        os.rename(draft, path)
    except OSError:
        os.rmdir(draft)
        if not os.path.isdir(path):
            raise


@dataclass(frozen=True)
class LiveFile:
    name: str
    uid: int
    data: bytes
    private: bool = False  # Only its owner can have written it, and only under this name.


class OwnFile:
    """Our file appears locked and whole. It is never renamed, since a listing could then miss it."""

    def __init__(self, directory: str, name: str, data: bytes, only_for: int | None = None) -> None:
        """Everyone may read it, unless it is `only_for` one user."""
        self.path = os.path.join(directory, name)
        self._size = 0
        draft = os.path.join(directory, new_id() + _DRAFT)
        self.fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX)
            os.fchmod(self.fd, 0o644 if only_for is None else 0o600)  # The umask must not hide it.
            if only_for not in (None, os.geteuid()):  # Only root writes for another user.
                os.fchown(self.fd, only_for or 0, -1)
            self.write(data)
            os.rename(draft, self.path)
        except BaseException:
            os.close(self.fd)
            with suppress(OSError):
                os.unlink(draft)
            raise

    def write(self, data: bytes) -> None:
        # We pad it, since a reader could come between a write and a truncation.
        self._size = max(self._size, len(data))
        if os.pwrite(self.fd, data.ljust(self._size), 0) < self._size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def remove(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)
        unlock(self.fd)


class Directory:
    """Its methods raise LedgerError."""

    def __init__(self, path: str, flag: str) -> None:
        self.path = path
        self._flag = flag
        self._fd: int | None = None

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fixes = {
                errno.ENOSPC: "Free some space there",
                errno.EDQUOT: "Free some space there",
                errno.EACCES: "Have its owner run `chmod 1777` on it",
                errno.EMFILE: "Raise `ulimit -n`",
            }
            no_flock = error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
            cause = "its file system does not support flock" if no_flock else str(error.strerror)
            raise self._refusal(cause, fixes.get(error.errno or 0, "Put that right")) from None

    def publish(self, name: str, data: bytes, only_for: int | None = None) -> OwnFile:
        with self.explaining():
            for _ in range(3):
                self._enter()
                with suppress(FileNotFoundError):  # Somebody may be deleting the directory just now.
                    return OwnFile(self.path, name, data, only_for)
            return OwnFile(self.path, name, data, only_for)

    def names(self) -> list[str]:
        with self.explaining():
            try:
                self._refuse_link()
                names = os.listdir(self.path)
            except FileNotFoundError:
                return []
        if len(names) > MAX_FILES:
            raise self._refusal(f"it holds over {MAX_FILES} files", "Remove those that are not in use")
        return names

    def live(self, names: Iterable[str], suffixes: tuple[str, ...], most: int = MAX_BYTES) -> list[LiveFile]:
        """Return those of the files that somebody holds. Our user's dead ones are removed on the way."""
        with self.explaining():
            found = (self._inspect(name, most) for name in names if name.endswith((*suffixes, _DRAFT)))
            return [file for file in found if file]

    def has_run(self, run_id: str, names: Iterable[str]) -> bool:
        return bool(self.live((name for name in names if name.startswith(f"{run_id}.")), (".run",), most=0))

    def sweep(self) -> None:
        """Remove what our user's killed runs and commands have left."""
        self.live(self.names(), (".run", ".order", ".receipt", ".answer"), most=0)

    def await_unlock(self, name: str) -> None:
        with suppress(OSError):
            fd = os.open(os.path.join(self.path, name), os.O_RDONLY | SAFELY)
            try:
                fcntl.flock(fd, fcntl.LOCK_SH)
            finally:
                os.close(fd)

    def stamp(self) -> float:
        """Return a number that changes whenever a file comes or goes."""
        try:
            return os.stat(self.path).st_mtime
        except OSError:
            return 0

    def touch(self) -> None:
        with suppress(OSError):
            os.utime(self.path)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _inspect(self, name: str, most: int) -> LiveFile | None:
        path = os.path.join(self.path, name)
        try:
            info = os.lstat(path)
        except FileNotFoundError:
            return None
        try:
            if name.endswith(_DRAFT):
                # We never test a draft by locking it, since that could come before its writer's own lock.
                if time.time() - info.st_mtime > _DRAFT_SECONDS:
                    _remove_if_ours(path, info)
                return None
            if stat.S_ISLNK(info.st_mode) or stat.S_ISSOCK(info.st_mode):
                return None
            fd = os.open(path, os.O_RDONLY | SAFELY)
        except FileNotFoundError:
            return None
        except (PermissionError, BlockingIOError):
            return LiveFile(name, info.st_uid, b"")  # We cannot prove it dead.
        try:
            if try_lock(fd, fcntl.LOCK_SH):
                _remove_if_ours(path, info)
                return None
            info = os.fstat(fd)  # The name may have changed hands meanwhile.
            data = os.read(fd, most + 1) if stat.S_ISREG(info.st_mode) else b""
            private = info.st_nlink == 1 and not info.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            return LiveFile(name, info.st_uid, data, private)
        finally:
            os.close(fd)

    def _enter(self) -> None:
        if self._fd is None or not is_at(self._fd, self.path):
            self.close()
            self._refuse_link()
            if not os.path.lexists(self.path):
                create_for_everyone(self.path)
            self._fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        # systemd-tmpfiles spares a locked directory. If it is at work just now, the next call locks.
        try_lock(self._fd, fcntl.LOCK_SH)

    def _refuse_link(self) -> None:
        if os.path.islink(self.path):
            raise self._refusal("it is a symbolic link, which anyone could have planted", "Remove the link")

    def _refusal(self, cause: str, fix: str) -> LedgerError:
        return LedgerError(
            f"cannot keep leases in {self.path}: {cause}",
            f"{fix}, or have everyone on this machine use another directory on a local disk ({self._flag})",
        )


def _remove_if_ours(path: str, info: os.stat_result) -> None:
    if info.st_uid == os.geteuid():
        with suppress(OSError):
            os.unlink(path)
