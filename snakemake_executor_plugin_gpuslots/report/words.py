"""What the report says, for the terminal and the page alike."""

import signal
import textwrap
import time
from collections import Counter
from contextlib import suppress

from ..history.file import PastRun
from ..model.failure import Failure
from ..model.job import Outcome
from ..model.run import Run
from ..model.terms import Terms
from ..model.text import MIB, counted, duration, plain, roughly, size
from ..model.waiting import SUMMARIES, WaitCause
from . import versions
from .summary import RuleSummary, Summary, has_waited_for_others, result, waited_for, waits_of

COLUMNS = ("Rule", "Done", "Failed", "Ran", "Waited", "Peak memory", "Utilisation", "Peak RAM")

_BROKEN_PIPE = (
    "killed by SIGPIPE, as when it prints into `head`, which stops reading. "
    "Use `sed -n 1,10p` instead, or put `set +o pipefail;` in front"
)
_MAX_NAMED = 5
_MAX_NOTICES = 20
_STATES = {"ended": "took", "running": "is still going after", "killed": "was killed after at least"}
_VERBS = {"done": "finished", "unfinished": "is unfinished", "never started": "never started"}
_FAILURES: dict[str | None, str] = {
    Failure.OUT_OF_MEMORY: "out of GPU memory",
    Failure.OUT_OF_RAM: "the kernel killed it, since RAM had run out",
    Failure.TIME_LIMIT: "it reached its time limit",
    Failure.IDLE_LIMIT: "it reached its idle limit",
    Failure.BROKEN_GPU: "the GPU seems to be broken",
}


def moment(seconds: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return time.strftime(form, time.localtime(min(seconds, 2**35)))


def overview(run: PastRun, summary: Summary) -> list[str]:
    began = moment(run.begin.started, "%Y-%m-%d %H:%M")
    lines = [
        _of_run(run, began, summary.seconds),
        f"{counted(len(run.last_attempts), 'job')}: {tally(run)}.",
    ]
    if run.live:
        lines.append(progress(run.live))
    lines += [
        f"At {moment(notice.time, '%H:%M')}, {plain(notice.text)}." for notice in run.notices[:_MAX_NOTICES]
    ]
    lines += versions.in_words(summary.versions)
    used = summary.gpu_seconds_used
    idle = summary.gpu_seconds_idle
    if not used + idle:
        return [*lines, "No job used a GPU."]
    share = f"{used / (used + idle):.0%} used"
    lines.append(f"GPU-hours: {hours(used)} used, {hours(idle)} idle or with others ({share}).")
    if run.begin.pretend:
        lines.append("The GPUs were pretend, so memory and utilisation are unknown.")
    return lines


def _of_run(run: PastRun, began: str, seconds: float) -> str:
    if host := run.other_host:
        return f"The run of {began} is on host {plain(host)}, and had not ended after {duration(seconds)}."
    return f"The run of {began} {_STATES[run.state]} {duration(seconds)}."


def progress(run: Run) -> str:
    done = f"{run.jobs_done} of {counted(run.jobs_total, 'job')} done"
    left = run.seconds_left(time.monotonic())
    rules = f"{'rules' if run.untimed[1:] else 'rule'} {plain(', '.join(run.untimed)[:200])}"
    if left is None:
        why = f"until more is known of {rules}" if run.untimed else "while the run can use no GPU"
        return f"{done}; the time left is unknown {why}."
    end = moment(time.time() + left, "%H:%M" if left < 43200 else "%Y-%m-%d %H:%M")
    more = f", plus the unknown time of {rules}" if run.untimed else ""
    return f"{done}; about {roughly(left)} left (until {end}){more}."


def tally(run: PastRun) -> str:
    """Count the jobs by their results. A job's attempts count as one."""
    counts = Counter(map(result, run.last_attempts))
    tries = Counter(job.label for job in run.jobs if job.failure != Failure.REQUEUED)
    order = ("done", "failed", "cancelled", "interrupted", "requeued", "unfinished", "never started")
    parts = [f"{counts[name]} {name}" for name in order if counts[name]]
    if again := [tries[job.label] for job in run.last_attempts if job.succeeded and tries[job.label] > 1]:
        parts[0] += f", {len(again)} of them on a {'second' if max(again) == 2 else 'later'} try"
    return "; ".join(parts)


def what_happened(job: Outcome, where: str = "") -> str:
    """Return a text such as "failed with exit code 139 on GPU 0: killed by SIGSEGV"."""
    name = result(job)
    details = [_FAILURES.get(job.failure), job.note and plain(job.note)]
    if name != "failed":
        return _VERBS.get(name, f"was {name}") + where + (f": {plain(job.note)}" if job.note else "")
    if job.exit_code == 128 + signal.SIGPIPE and not job.note:
        details[0] = _BROKEN_PIPE
    elif job.failure == Failure.SIGNAL and not job.note:
        with suppress(ValueError):  # Real-time signals have no name.
            number = signal.Signals((job.exit_code or 0) - 128)
            hint = ", perhaps because the machine ran out of memory (its RAM, not the GPU's)"
            details[0] = f"killed by {number.name}{hint if number == signal.SIGKILL else ''}"
    verb = f"failed with exit code {job.exit_code}" if job.exit_code else "failed"
    text = "; ".join(filter(None, details))
    return f"{verb}{where}{f': {text}' if text else ''}"


def failures(run: PastRun) -> tuple[list[Outcome], list[Outcome]]:
    """Return the jobs that ended badly, and the failed attempts that others followed."""
    final = [job for job in run.last_attempts if job.failure not in (None, Failure.REQUEUED)]
    final.sort(key=lambda job: (job.failure == Failure.INTERRUPTED, job.started))
    last = set(map(id, final))
    return final, [job for job in run.jobs if job.failure and id(job) not in last]


def where(job: Outcome) -> str:
    return f" on GPU{'s' if len(job.gpus) > 1 else ''} {plain(','.join(job.gpus))}" if job.gpus else ""


def facts(job: Outcome) -> list[str]:
    """Say when and where an attempt ran, and where to read more."""
    if job.seconds is None:
        return [f"It left the queue at {moment(job.started)}, after {duration(sum(job.waits.values()))}."]
    ran = f"It started at {moment(job.started)}{where(job)}, and ran for {duration(job.seconds)}."
    more = {"Command": job.command, "Log": job.log}
    return [ran, *(f"{name}: {plain(text)}" for name, text in more.items() if text)]


def last_lines(job: Outcome) -> list[str]:
    return [plain(line.expandtabs()) for line in job.last_lines.split("\n")] if job.last_lines else []


def rows(rules: list[RuleSummary]) -> list[tuple[str, ...]]:
    return [
        (
            plain(rule.name),
            str(rule.jobs_done),
            str(rule.jobs_failed),
            duration(rule.run_seconds),
            duration(rule.wait_seconds),
            _measured(rule.gpus, rule.peak_memory_mb and rule.peak_memory_mb * 1e6 / 2**30, "{:.1f} GiB"),
            _measured(rule.gpus, rule.utilisation, "{:.0f}%"),
            size(rule.peak_ram_mb * 1e6 / MIB) if rule.peak_ram_mb else "-",
        )
        for rule in rules
    ]


def waits(run: PastRun) -> list[tuple[str, str]]:
    lines = []
    for jobs, note in (
        (list(filter(has_waited_for_others, run.jobs)), ""),
        (run.unstarted, " (jobs that never started)"),
    ):
        for cause, seconds in waits_of(jobs).items():
            lines.append((reason(cause) + note, seconds))
            named = list(waited_for(jobs).items())[:_MAX_NAMED] if cause == WaitCause.OTHERS else []
            lines += [(f"  of that, {plain(who)}", part) for who, part in named]
    return [(text, duration(seconds)) for text, seconds in lines if seconds >= 0.05]


def reason(cause: str) -> str:
    return SUMMARIES.get(cause) or plain(cause)


def advice(summary: Summary) -> str:
    """Write the advice as it would stand in a Snakefile, or for a batch on the command line."""
    lines = []
    for rule in (rule for rule in summary.rules if rule.advice):
        if summary.terms is Terms.RULE:
            lines.append(f"rule {plain(rule.name)}:")
        for text in filter(None, (rule.sharing, rule.advice)):
            lines += textwrap.wrap(plain(text), 78, initial_indent="    # ", subsequent_indent="    # ")
        if rule.resources:
            lines.append(f"    {rule.resources}")
    return "\n".join(lines)


def _measured(gpus: int, value: float | None, form: str) -> str:
    if not gpus:
        return "-"
    return "unknown" if value is None else form.format(value)


def hours(seconds: float) -> str:
    value = seconds / 3600
    if value >= 1:
        return f"{value:.1f}"
    return f"{value:.2f}" if value >= 0.01 else f"{value:.4f}"
