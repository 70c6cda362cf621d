"""What Snakemake has recorded of a batch's jobs: under version 0.2, or for a Snakefile from a recipe."""

import base64
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from ..model.stored import from_json
from ..recipes.shell import strict_prologue

_FOLDERS = (Path(".snakemake/incomplete"), Path(".snakemake/metadata"))
_NAME_MAX = 255


class Record(Struct):
    """What Snakemake has recorded of one output."""

    incomplete: bool | None = None
    params: list[Any] | None = None
    shellcmd: str | None = None

    def has_signature(self, signature: str | None) -> bool:
        return signature is None or not self.params or repr(signature) in self.params

    def has_prologue(self, prologue: str) -> bool:
        if self.shellcmd is None:
            return True
        if not prologue:
            return "\nset +u\n" not in self.shellcmd
        return any(f"\nset +u\n{text}\n" in self.shellcmd for text in (prologue, strict_prologue(prologue)))


class SnakemakeRecords:
    """Snakemake's records in the working directory."""

    def __init__(self) -> None:
        self._exist = any(map(os.path.isdir, _FOLDERS))

    def of(self, output: str) -> Record | None:
        if not self._exist:
            return None
        incomplete, metadata = _paths(output)
        if os.path.exists(incomplete):
            return Record(incomplete=True)
        with suppress(OSError):
            return from_json(metadata.read_bytes(), Record, version=None)
        return None

    def forget(self, output: str) -> None:
        """Remove the records of an output that we are about to make anew."""
        for path in _paths(output) if self._exist else ():
            with suppress(FileNotFoundError, NotADirectoryError):
                path.unlink()


def _paths(output: str) -> list[Path]:
    """A name that is too long is cut into folders, each with an @ in front."""
    name = base64.urlsafe_b64encode(os.fsencode(output)).decode()
    *folders, last = (name[start : start + _NAME_MAX - 1] for start in range(0, len(name), _NAME_MAX - 1))
    return [root.joinpath(*(f"@{folder}" for folder in folders), last) for root in _FOLDERS]
