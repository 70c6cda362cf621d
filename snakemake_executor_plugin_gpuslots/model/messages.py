"""What we tell the user, in Snakemake's log or on stderr."""

from collections.abc import Callable


class Messages:
    """Any thread may use it."""

    def __init__(self, write: Callable[[str, str], None]) -> None:
        """`write` takes a level of Python's logging, such as "info", and a line."""
        self.write = write
        self._warned: set[str] = set()

    def say(self, text: str) -> None:
        self.write("info", f"gpuslots: {text}")

    def warn(self, text: str) -> None:
        """Say each warning only once."""
        if text not in self._warned:
            self._warned.add(text)
            self.write("warning", f"gpuslots: warning: {text}")

    def warn_of_gpu(self, text: str) -> None:
        """Warn of a GPU's health. `gpuslots doctor` drops these, since it checks each GPU itself."""
        self.warn(text)

    def error(self, text: str) -> None:
        self.write("error", f"gpuslots: {text}")


SILENT = Messages(lambda level, line: None)
