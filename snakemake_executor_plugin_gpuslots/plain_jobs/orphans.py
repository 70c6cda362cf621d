"""Submitted jobs whose runner has gone while they ran."""

from ..model.job import Failure, Outcome, State
from ..processes.trace import Trace
from ..report.words import what_happened
from .store import Store, as_wished
from .submission import End, Submitted, Wish


def trace_of(job: Submitted, store: Store) -> Trace:
    return Trace(store.trace(job.id, job.attempts))


def pass_on_wish(job: Submitted, store: Store) -> None:
    if job.wish:
        trace_of(job, store).stop(at_once=job.wish is Wish.KILL)


def end_of(job: Submitted, store: Store) -> End | None:
    """None while it runs."""
    trace = trace_of(job, store)
    if trace.is_live():
        return None
    if not (ending := trace.ending()):
        return End(State.INTERRUPTED, "its start or its end was not recorded, as after a reboot")
    seconds = round(max(0, ending.time - (job.started or 0)), 3)
    if ending.succeeded:
        return End(State.DONE, None, 0, seconds)
    cause = Failure.TIME_LIMIT if ending.timed_out else None
    if ending.was_stopped and not cause:
        return End(State.INTERRUPTED, "it was stopped, and its runner has gone", ending.exit_code, seconds)
    if job.retries_spent < job.submission.retries:
        return End(State.WAITING, spends_retry=True)
    reason = what_happened(Outcome("", {}, 0, exit_code=ending.exit_code, cause=cause))
    return End(State.FAILED, reason, ending.exit_code, seconds)


def as_it_stands(job: Submitted, store: Store) -> Submitted:
    """While there is no runner to write down that it has ended."""
    if job.state is not State.RUNNING or not (end := end_of(job, store)):
        return job
    if (now := store.find(job.id)) and now.revision != job.revision:  # a runner has come after all
        return now
    end = as_wished(job, end)
    return job._replace(state=end.state, reason=end.reason, exit_code=end.exit_code, seconds=end.seconds)
