"""The history of a queue, which holds the jobs of all directories."""

import time
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from ..history.file import Entry, History, PastRun
from ..ledger.directory import new_id
from ..model.failure import Failure
from ..model.job import Outcome, RunStart, State
from ..model.messages import Messages
from ..model.terms import Terms
from .submission import Submitted

_PAUSE_SECONDS = 3600  # In a report, a new run begins once a directory has had no job for this long.


class QueueHistory(History):
    """Only the holder of the runner's lock writes to it."""

    def __init__(self, folder: str, messages: Messages) -> None:
        super().__init__(Path(folder), messages)
        self._run = new_id()

    def append(self, *lines: Entry) -> None:
        """Each runner is a run of its own here, although all have one id in the ledger."""
        super().append(*(replace(line, run=self._run) for line in lines))

    def keep_only_jobs(self, jobs: Collection[Submitted]) -> None:
        numbers = {None, *(job.id for job in jobs)}
        commands = {job.submission.shown for job in jobs}

        def is_kept(entry: Entry) -> bool:
            about = entry.job or entry.unstarted or entry.notice
            if isinstance(about, Outcome) and not about.job_id:  # Version 0.3 recorded no ids.
                return about.command in commands
            return not about or about.job_id in numbers

        self.keep_only(is_kept)

    def runs_of(self, jobs: Collection[Submitted]) -> list[PastRun]:
        """Return these jobs' runs for a report. Runners come and go, so one run may span several."""
        rows = {job.id: job for job in jobs}
        entries = self.read()
        # An attempt's later entry replaces its earlier one, which an earlier runner may have written.
        outcomes = filter(None, (entry.job or entry.unstarted for entry in entries))
        latest = {
            (own.job_id, own.started): _for_report(own, rows[own.job_id])
            for own in outcomes
            if own.job_id in rows
        }
        stretches: list[list[Outcome]] = []
        end = 0.0
        for outcome in sorted(latest.values(), key=_queued):
            if _queued(outcome) > end + _PAUSE_SECONDS:
                stretches.append([])
            stretches[-1].append(outcome)
            end = max(end, _end(outcome))
        is_running = any(not job.state.is_final for job in jobs)
        return [self._run_of(own, entries, is_running and own is stretches[-1]) for own in stretches]

    def _run_of(self, outcomes: list[Outcome], entries: list[Entry], is_running: bool) -> PastRun:
        since = _queued(outcomes[0])
        until = time.time() if is_running else max(map(_end, outcomes))
        begins = [entry.begin for entry in entries if entry.begin and entry.begin.started <= until]
        begin = next((own for own in reversed(begins) if own.gpus), RunStart(0, 0, terms=Terms.COMMAND))
        numbers = {None, *(outcome.job_id for outcome in outcomes)}
        notices = [entry.notice for entry in entries if entry.notice and entry.notice.job_id in numbers]
        return PastRun(
            replace(begin, started=since),
            [outcome for outcome in outcomes if _has_started(outcome)],
            [outcome for outcome in outcomes if not _has_started(outcome)],
            until,
            "running" if is_running else "ended",
            [notice for notice in notices if since <= notice.time <= until + 1],
            folder=self.folder,
        )


def _for_report(outcome: Outcome, row: Submitted) -> Outcome:
    """Two jobs may have one command, so each gets its id. A job that was done may have failed since."""
    outcome = replace(
        outcome, rule=row.submission.name, wildcards={"job id": str(row.id), **outcome.wildcards}
    )
    if outcome.succeeded and row.rewritten and row.state is State.FAILED:
        return replace(outcome, cause=Failure.ERROR, note=row.reason)
    return outcome


def _has_started(outcome: Outcome) -> bool:
    return bool(outcome.log or outcome.gpus) or outcome.seconds is not None


def _queued(outcome: Outcome) -> float:
    return outcome.started - sum(outcome.waits.values())


def _end(outcome: Outcome) -> float:
    return outcome.started + (outcome.seconds or 0)
