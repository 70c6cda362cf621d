"""Another tool's lock files, one for each GPU."""

import fcntl
import os
import signal
import threading
import time
from contextlib import suppress

from ..model.errors import Refusal
from ..model.gpu import Gpu
from ..settings.table import Options
from .locks import SAFELY, is_at, try_lock, unlock

# A lock can be tested only by taking it. Stopped just then, a waiter would keep everyone from the GPU.
_testing = threading.Lock()


class OtherLocks:
    """Make it in the main thread, which alone can handle Ctrl-Z."""

    @classmethod
    def of(cls, options: Options) -> "OtherLocks | None":
        return cls(options.lock_pattern, options) if options.lock_pattern else None

    def __init__(self, pattern: str, options: Options) -> None:
        self._pattern = pattern
        self._flag = options.flag("lock_pattern")
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            signal.signal(signal.SIGTSTP, _stop_between_tests)

    def path(self, gpu: Gpu) -> str:
        return self._pattern.replace("{gpu_id}", str(gpu.index))

    def take(self, gpu: Gpu, exclusive: bool) -> int | None:
        """Return a locked descriptor, or None if the other tool has the GPU."""
        path = self.path(gpu)
        try:
            fd = _open(path)
            # The instances of a MIG GPU have one file between them.
            mode = fcntl.LOCK_EX if exclusive and gpu.mig is None else fcntl.LOCK_SH
            if try_lock(fd, mode) and is_at(fd, path):
                return fd
        except OSError as error:
            raise Refusal(
                f"cannot lock {path}: {error.strerror}. Make it a plain file that everyone can read, "
                f"or correct {self._flag}."
            ) from None
        os.close(fd)
        return None

    def is_open(self, gpu: Gpu, exclusive: bool) -> bool:
        if not os.path.lexists(self.path(gpu)):
            return True
        with _testing:
            fd = self.take(gpu, exclusive)
            if fd is None:
                time.sleep(0.001)  # It may be only another waiter, testing as we do.
                fd = self.take(gpu, exclusive)
            if fd is not None:
                unlock(fd)
        return fd is not None


def _stop_between_tests(number: int, frame: object) -> None:
    # It cannot wait for the test, which may be this very thread's.
    if not _testing.acquire(blocking=False):
        threading.Timer(0.01, os.kill, (os.getpid(), number)).start()
        return
    try:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    finally:
        _testing.release()
        signal.signal(number, _stop_between_tests)


def _open(path: str) -> int:
    """The file is never removed, and O_CREAT is refused on another user's file in a sticky directory."""
    with suppress(FileNotFoundError):
        return os.open(path, os.O_RDONLY | SAFELY)
    with suppress(FileExistsError):
        fd = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o666)
        os.fchmod(fd, 0o666)  # The other tool may open it for writing.
        return fd
    return os.open(path, os.O_RDONLY | SAFELY)
