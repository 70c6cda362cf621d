"""A job whose run is gone: how to stop it, and how to record its end."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from ..history.file import Entry, History, PastRun, runs_in
from ..model.failure import Failure
from ..model.job import Outcome
from ..model.messages import Messages
from . import procfs
from .causes import note_ending
from .end_file import EndFile, Opening
from .fallback import end_without_supervisor
from .output import Log
from .protocol import STOP_SIGNALS, Ending


def stop_orphan(supervisor: int | None, lock_path: str, cause: Failure) -> None:
    """Stop it through its supervisor, or else by the lock that it holds. This does not wait."""
    if supervisor:
        procfs.send([supervisor], STOP_SIGNALS[cause])
        return

    def end() -> None:
        with suppress(OSError), open(lock_path, "rb") as lock:
            end_without_supervisor([], lock.fileno())

    threading.Thread(target=end).start()  # Python waits for it at its exit.


def fold_in(folder: str, history: History) -> list[EndFile]:
    """Record the ends of the attempts in this folder that a killed run has left. Return their end files."""
    ended = [own for path in Path(folder).glob("*") if not (own := EndFile(str(path))).is_alive()]
    for end_file in ended:
        if (opening := end_file.opening()) and (ending := end_file.ending()):
            end_file.forget_opening()  # The next to look must not record it again.
            history.append(Entry(opening.run, job=_completed(opening, ending)))
    return ended


def runs_with_their_ends(directory: Path, messages: Messages) -> list[PastRun]:
    """Return a directory's runs, with the ends of the jobs that went on after their run was killed."""
    runs = runs_in(directory, messages)
    folders = {(run.begin.end_files, run.folder) for run in runs if run.state == "killed"}
    folded = [
        fold_in(end_files, History(folder, messages)) for end_files, folder in folders if end_files and folder
    ]
    return runs_in(directory, messages) if any(folded) else runs


def _completed(opening: Opening, ending: Ending) -> Outcome:
    outcome = opening.outcome
    our_log = outcome.log if outcome.log not in opening.own_logs else None
    outcome.seconds = round(max(0, ending.time - outcome.started), 3)
    note_ending(outcome, ending, [os.path.join(opening.directory, log) for log in opening.own_logs])
    if our_log:
        with suppress(OSError):
            Log(os.path.join(opening.directory, our_log)).close(outcome)
    return outcome
