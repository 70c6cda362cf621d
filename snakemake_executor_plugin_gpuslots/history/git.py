"""One look at a git repository. It takes no lock there, and writes nothing."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

from ..model.digests import digest
from ..model.origin import Checkout
from .origins import digest_of

_PATIENCE_SECONDS = 10
_FRESH_SECONDS = 5  # We trust that nobody has changed a file twice within this time.
_GIT = ("git", "--no-optional-locks", "-c", "core.fsmonitor=false")
_STATUS = ("status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--no-renames", "-uno", "-z")
_FIELDS_BEFORE_PATH = {"1": 8, "u": 10}  # These are the lines for a changed file and for an unmerged one.


class Repository(NamedTuple):
    root: str
    git_folder: str


class Look(NamedTuple):
    repository: Repository
    began: float
    commit: str
    changes: dict[str, str | None]  # Each changed file has a digest, unless it was deleted.

    @property
    def checkout(self) -> Checkout:
        return Checkout(self.commit, digest(ascii(sorted(self.changes.items()))) if self.changes else None)


class Git:
    """One thread asks, and another may `close`."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def repository_of(self, directory: str) -> Repository | None:
        lines = self._ask(directory, "rev-parse", "--show-toplevel", "--absolute-git-dir").splitlines()
        return Repository(*lines) if len(lines) == 2 else None

    def look_at(self, repository: Repository) -> Look | None:
        began = time.time()
        commit = None
        changes = {}
        for line in self._ask(repository.root, *_STATUS).split("\0"):
            if line.startswith("# branch.oid ") and not line.endswith("(initial)"):
                commit = line.split()[-1]
            elif fields := _FIELDS_BEFORE_PATH.get(line[:1]):
                path = line.split(" ", fields)[-1]
                changes[path] = digest_of(os.path.join(repository.root, path))
        return Look(repository, began, commit, changes) if commit else None

    def close(self) -> None:
        self._is_closed = True
        self._kill()

    def _ask(self, directory: str, *arguments: str) -> str:
        """Return nothing if there is no git, or if it fails or is slow."""
        with (
            suppress(OSError, subprocess.TimeoutExpired),
            subprocess.Popen(
                [*_GIT, *arguments],
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            ) as process,
        ):
            self._process = process
            try:
                output, _ = process.communicate(timeout=0 if self._is_closed else _PATIENCE_SECONDS)
            finally:
                self._kill()
            return "" if process.returncode else os.fsdecode(output)
        return ""

    def _kill(self) -> None:
        if (process := self._process) and process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)


def checkout_at(moment: float, before: Look | None, after: Look) -> Checkout | None:
    """Tell how the repository stood at a moment between two looks, or return None if that is unsure."""
    times = list(map(_last_change, _differences(before, after)))
    if all(changed <= moment for changed in times):
        return after.checkout
    if before and moment - before.began < _FRESH_SECONDS and all(changed > moment for changed in times):
        return before.checkout
    return None


def _differences(before: Look | None, after: Look) -> list[list[str]]:
    """List what may have changed between the looks. Each thing has the paths whose times show when."""
    root, git_folder = after.repository
    files = {path for path, _ in after.changes.items() ^ (before.changes if before else {}).items()}
    if before and before.commit == after.commit:
        return [[os.path.join(root, path)] for path in files]
    head = [f"{git_folder}/HEAD", f"{git_folder}/logs/HEAD"]
    return [head, *([os.path.join(root, path)] for path in files & after.changes.keys())]


def _last_change(paths: list[str]) -> float:
    return max(map(_change_time, paths))


def _change_time(path: str) -> float:
    """For a file that was deleted, its folder tells."""
    try:
        return os.lstat(path).st_ctime
    except OSError:
        return _change_time(os.path.dirname(path))
