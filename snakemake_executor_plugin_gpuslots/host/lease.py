"""A lease that this process owns."""

import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..policy.device import Device
from .directory import new_id
from .ledger import STALE_SECONDS, Ledger
from .locks import unlock
from .other_locks import OtherLocks
from .records import LeaseRecord, dump
from .witness import Witness


class Lease:
    """Starts as a claim, and counts for good once confirmed."""

    def __init__(self, ledger: Ledger, record: LeaseRecord, devices: list[Device]) -> None:
        self.id, self.devices = new_id(), devices
        self.record = replace(record, claimed=time.monotonic(), confirmed=False)
        self.memory_mib: int | None = None  # its share, on a shared card
        self.released = False
        self._lock = threading.Lock()
        self._other_fds: list[int] = []
        self.ledger = ledger
        self._file = ledger.directory.publish(f"{self.id}.lease", dump(self.record))
        try:
            self._witness = Witness(ledger.real_path, self.id, (device.uuid for device in devices))
        except OSError:
            self._file.remove()
            with ledger.directory.explaining():
                raise

    @property
    def fds(self) -> list[int]:
        """A job inherits these. Else a killed Snakemake would free a card that is still in use."""
        return [self._file.fd, self._witness.fd, *self._other_fds]

    def take(self, locks: OtherLocks) -> bool:
        for device, holding in zip(self.devices, self.record.cards, strict=True):
            fd = locks.take(device, exclusive=holding.share == 1)
            if fd is None:
                return False
            self._other_fds.append(fd)
        return True

    def confirm(self) -> bool:
        """False if we were held up so long that others may have taken the claim for lapsed."""
        self.record = replace(self.record, confirmed=True)
        with self.ledger.directory.explaining():
            self._file.write(dump(self.record))
        return time.monotonic() - self.record.claimed < STALE_SECONDS - 1

    def update(self, **changes: Any) -> None:
        with self._lock:
            self.record = replace(self.record, **changes)
            if not self.released:
                with suppress(OSError):  # these details are not worth a job's life
                    self._file.write(dump(self.record))

    def release(self) -> None:
        """Frees the cards even if a stray child of the job still has the descriptors."""
        with self._lock:
            if not self.released:
                self.released = True
                for fd in self._other_fds:
                    unlock(fd)
                self._witness.close()
                self._file.remove()
