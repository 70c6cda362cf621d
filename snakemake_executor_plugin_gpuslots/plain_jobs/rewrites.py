"""Notices that a loop has rewritten a script or a settings file which earlier jobs have yet to read.

The store's table `files` has what each file held when the jobs that name it were submitted.
"""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise

from ..model.digests import digest
from ..model.text import plain
from ..processes import callers, procfs
from .store import Store
from .submission import Submission

SECONDS = 5  # No hand mends a file and submits again so fast, and a job has read its files by then.
_MAX_BYTES = 2**20  # A larger file is data.
_OUTPUTS = ("o ", "out", "save", "log", "result")  # An option that begins so names what the job writes.


def named_files(asked: Submission) -> dict[str, bytes]:
    """Return the small text files that a job names, with what they hold now."""
    text = " ".join([*asked.command[1:], *asked.assignments.values()])
    parts = ["", *re.split(r"""[\s=,;:@'"<>|&()]+""", text)]
    outputs = {part for before, part in pairwise(parts) if _names_an_output(before)}
    names = {asked.program, asked.stdin or "", *asked.command[1:], *parts} - outputs
    files = {}
    for path in map(os.path.abspath, filter(os.path.isfile, names)):
        with suppress(OSError), open(path, "rb") as file:
            if 0 < os.path.getsize(path) <= _MAX_BYTES and b"\0" not in (data := file.read()):
                files[path] = data
    return files


def find_spoilt(store: Store, files: Mapping[str, bytes]) -> list[tuple[int, str, float]]:
    """Return the jobs of this loop that name an earlier version of a file, as `Submission.spoils`."""
    spoilt = []
    for path, data in files.items():
        key = os.fsencode(path)
        last = store.database.execute(
            "SELECT size, digest FROM files WHERE path = ? ORDER BY job DESC LIMIT 1", key
        )
        if all(digest(data[:size]) == then for size, then in last):  # At most it was added to.
            continue
        # The jobs that a `wait` has reported are over, and may have written the file themselves.
        earlier = store.database.execute(
            "SELECT id FROM files JOIN jobs ON job = id WHERE path = ? AND (submitted > ? OR script = ?) "
            "AND NOT EXISTS (SELECT 1 FROM waits WHERE job = id AND waits.revision = jobs.revision)",
            *(key, time.time() - SECONDS, callers.run_of_script()),
        )
        store.database.execute("DELETE FROM files WHERE path = ?", key)
        if earlier and not _is_being_written(path):
            spoilt += [(number, path, os.stat(path).st_ctime) for (number,) in earlier]
    return spoilt


def record(store: Store, number: int, files: Mapping[str, bytes]) -> None:
    for path, data in files.items():
        values = os.fsencode(path), number, len(data), digest(data), callers.run_of_script()
        store.database.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?)", *values)


def reason(path: str) -> str:
    return (
        f"{plain(path)} was rewritten for a later job, so this one could read the wrong file. "
        "Give each job a file of its own, and submit it again"
    )


def _names_an_output(word: str) -> bool:
    return "." not in word and f"{word.lstrip('-')} ".startswith(_OUTPUTS)


def _is_being_written(path: str) -> bool:
    real_path = os.path.realpath(path)
    return any(real_path in procfs.open_files(pid, for_writing=True) for pid in procfs.all_pids())
