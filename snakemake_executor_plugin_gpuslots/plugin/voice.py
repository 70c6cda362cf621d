"""Our lines in Snakemake's log."""

from typing import Any


class Voice:
    def __init__(self, logger: Any) -> None:
        self._logger = logger
        self._warned: set[str] = set()

    def say(self, text: str) -> None:
        self._logger.info(f"gpuslots: {text}")

    def warn(self, text: str) -> None:
        """Each warning once."""
        if text not in self._warned:
            self._warned.add(text)
            self._logger.warning(f"gpuslots: warning: {text}")

    def error(self, text: str) -> None:
        self._logger.error(f"gpuslots: {text}")
