"""What a live run tells `gpuslots status` and its history of itself."""

import os
from contextlib import suppress
from pathlib import Path

from ..broker.broker import Broker
from ..ledger.runs import RunFile
from ..model.errors import Refusal
from ..model.lease import MAX_LABEL, Run
from .failures import Failures
from .journal import Journal


class Bulletin:
    def __init__(self, broker: Broker, failures: Failures, journal: Journal) -> None:
        self._broker, self._failures, self._journal = broker, failures, journal
        self._file = RunFile(broker.ledger.directory, broker.me.run)
        self._run = Run(os.getpid(), Path.cwd().name[:MAX_LABEL])
        self._troubles: dict[str, str] = {}

    def update(self) -> None:
        self._run.suspects = self._failures.suspects
        self._note_troubles()
        with suppress(Refusal):  # a job that needs the ledger will say what is wrong with it
            self._file.write(self._run)

    def close(self) -> None:
        if self._broker.pool_size:
            self._note_troubles()
        self._file.remove()

    def _note_troubles(self) -> None:
        machine = self._broker.machine
        labels = {gpu.uuid: gpu.label for gpu in machine.gpus}
        suspected = {u: f"GPU {labels[u]} is avoided: {why}" for u, why in self._failures.suspects.items()}
        before, self._troubles = self._troubles, suspected | machine.lost
        for uuid in sorted(before.keys() ^ self._troubles.keys()):
            self._journal.notice(self._troubles.get(uuid, f"GPU {labels[uuid]} is in use again"))
