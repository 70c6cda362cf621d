"""The file that each live Snakemake run keeps in the ledger."""

from ..model.run import Run
from .directory import Directory, OwnFile
from .ledger import user_name
from .locks import is_at
from .records import dump_run, load_run


class RunFile:
    def __init__(self, directory: Directory, run_id: str) -> None:
        self._directory, self._name = directory, f"{run_id}.run"
        self._file: OwnFile | None = None
        self._written = b""

    def write(self, run: Run) -> None:
        data = dump_run(run)
        if self._file and not is_at(self._file.fd, self._file.path):
            self.remove()
        if self._file is None:
            live_runs(self._directory)  # which removes what our killed runs have left
            self._file = self._directory.publish(self._name, data)
        elif data != self._written:
            with self._directory.explaining():
                self._file.write(data)
        self._written = data

    def remove(self) -> None:
        if self._file:
            self._file.remove()
            self._file = None


def live_runs(directory: Directory) -> list[Run]:
    runs = []
    for file in directory.live(sorted(directory.names()), (".run",)):
        # It may be caught while it changes.
        again = (again.data for _ in range(2) for again in directory.live([file.name], (".run",)))
        if run := load_run(file.data) or next(filter(None, map(load_run, again)), None):
            run.id, run.user = file.name.removesuffix(".run"), user_name(file.uid)
            runs.append(run)
    return runs
