"""The file that each live run keeps in the ledger."""

import os
from collections.abc import Iterable

from ..model.digests import digest
from ..model.lease import MAX_LABEL
from ..model.run import Run
from ..model.text import plain
from .directory import Directory, OwnFile, new_id
from .ledger import user_name
from .locks import is_at
from .records import dump, load


class RunFile:
    """It comes back if somebody deletes it."""

    def __init__(self, directory: Directory, run_id: str) -> None:
        self._directory = directory
        self._run_id = run_id
        self._file: OwnFile | None = None
        self._written = b""

    def write(self, run: Run) -> None:
        data = dump(run)
        if self._file and not is_at(self._file.fd, self._file.path):
            self.remove()
        if self._file is None:
            self._directory.sweep()
            self._file = self._directory.publish(f"{self._run_id}.{new_id()}.run", data)
        elif data != self._written:
            with self._directory.explaining():
                self._file.write(data)
        self._written = data

    def remove(self) -> None:
        if self._file:
            self._file.remove()
            self._file = None


def directory_key(path: str) -> str:
    """Return a key that tells directories apart without showing colleagues their paths."""
    try:
        info = os.stat(path)
    except OSError:
        return ""
    return digest(f"{info.st_dev}:{info.st_ino}", 16)


def live_runs(directory: Directory) -> list[Run]:
    runs = []
    for file in directory.live(sorted(directory.names()), (".run",)):
        # It may be caught while it changes.
        again = (again.data for _ in range(2) for again in directory.live([file.name], (".run",)))
        if run := load(file.data, Run) or next(filter(None, (load(data, Run) for data in again)), None):
            run.id = file.name.partition(".")[0]
            run.user = user_name(file.uid)
            run.uid = file.uid
            runs.append(run)
    return runs


def suspects_of(runs: Iterable[Run]) -> dict[str, str]:
    """Say why some run prefers other GPUs to each of these, by UUID."""
    return {
        uuid: plain(f"{why[: MAX_LABEL * 2]} (user {run.user})")
        for run in runs
        for uuid, why in run.suspects.items()
    }
