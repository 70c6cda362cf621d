"""Why a job failed, from its exit code and its last words."""

import re
import signal
from collections.abc import Sequence

from ..gpus.errors import BROKEN_HARDWARE, OUT_OF_MEMORY
from ..model.failure import Failure
from ..model.job import Outcome
from ..model.text import duration
from .output import tail_of
from .protocol import Ending

# The history keeps this much of a failed job's output.
MAX_LINES = 60
MAX_CHARACTERS = 4000
_MAX_SOURCES = 4

TERMINATED = 128 + signal.SIGTERM
_KILLED = 128 + signal.SIGKILL
_TELLS_OF_A_KILL = re.compile(r"\bKilled\b|SIGKILL|signal:? 9\b|exit ?code:? -9\b|terminated abruptly")


def shell_code(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


def note_ending(outcome: Outcome, ending: Ending, logs: Sequence[str]) -> None:
    """Fill in the exit code and, unless the job succeeded, why not. `logs` are the rule's own."""
    cause = Failure(ending.stopped_for) if ending.stopped_for else None
    outcome.exit_code = shell_code(ending.returncode) or (TERMINATED if cause else 0)
    if cause is Failure.TIME_LIMIT:
        outcome.add_note(f"its limit was {duration(outcome.time_limit or 0)}")
    if ending.grace_ran_out and cause:
        outcome.add_note("its grace ran out, so it was killed")
    if ending.leftover_failed:
        outcome.add_note("a process that it had left running failed")
    if ending.output_error:
        outcome.add_note(f"some of its output could not be written ({ending.output_error})")
    if ending.is_lost:
        cause = cause or Failure.SIGNAL
        outcome.add_note("its supervisor was killed, so we ended it")
    if outcome.exit_code:
        explain(outcome, ending.tails, logs, cause)
    # The kernel's victim may be a loader's worker, and then the program tells of that.
    was_killed = outcome.exit_code == _KILLED or _TELLS_OF_A_KILL.search(outcome.last_lines)
    if ending.ram_ran_out and was_killed and not cause:
        outcome.cause = Failure.OUT_OF_RAM


def explain(outcome: Outcome, tails: Sequence[bytes], logs: Sequence[str], known: Failure | None) -> None:
    """Fill in a failed job's cause, unless it is `known`, and its last lines. `logs` are the rule's own."""
    own_logs = {path: tail for path in logs if (tail := tail_of(path)) is not None}
    # Errors come last, where they are sure to be shown: the last tail is that of stderr.
    texts = [text for text in [*tails[:-1], *own_logs.values(), *tails[-1:]] if text.strip()]
    if outcome.log is None or outcome.log in logs:
        outcome.log = max(own_logs, key=lambda path: bool(own_logs[path]), default=None)
    shown = texts[-_MAX_SOURCES:]
    outcome.last_lines = "\n".join(_last_lines(text, 1 / len(shown)) for text in shown)
    evidence = [] if known else texts
    outcome.out_of_memory = any(map(OUT_OF_MEMORY.search, evidence))
    found = next(filter(None, map(BROKEN_HARDWARE.search, evidence)), None)
    outcome.hardware_error = found[0].decode() if found else None
    outcome.cause = known or outcome.failure or Failure.ERROR


def _last_lines(data: bytes, part: float) -> str:
    text = re.sub(r"\x1b\[[0-9;]*m", "", data.decode(errors="replace"))  # These codes set colours.
    # We keep only the last state of a progress bar.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n")]
    return "\n".join(lines[-int(MAX_LINES * part) :])[-int(MAX_CHARACTERS * part) + 1 :]
