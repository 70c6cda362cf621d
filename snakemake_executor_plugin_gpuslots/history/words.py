"""What the report says, for the terminal and the page alike."""

import textwrap
import time

from ..model.text import counted, duration, plain
from ..model.waiting import SUMMARIES
from .file import PastRun
from .summary import Summary

COLUMNS = ("Rule", "Jobs", "Failed", "Ran", "Waited", "Peak memory", "Utilisation")

_STATES = {"ended": "took", "running": "is still going after", "killed": "was killed after at least"}


def overview(run: PastRun, summary: Summary) -> list[str]:
    began = time.strftime("%Y-%m-%d %H:%M", time.localtime(min(run.begin.started, 2**35)))
    unfinished = sum(rule.unfinished for rule in summary.rules)
    lines = [
        f"The run of {began} {_STATES[run.state]} {duration(summary.seconds)}: "
        f"{counted(len(run.jobs), 'job')}{f', {unfinished} of them unfinished' if unfinished else ''}."
    ]
    used, idle = summary.gpu_seconds_used, summary.gpu_seconds_idle
    if not used + idle:
        return [*lines, "No job used a GPU."]
    share = f"{used / (used + idle):.0%} used"
    lines.append(f"GPU-hours: {_hours(used)} used, {_hours(idle)} idle or with others ({share}).")
    return lines + ["The GPUs were pretend, so memory and utilisation are unknown."] * run.begin.pretend


def rows(summary: Summary) -> list[tuple[str, ...]]:
    return [
        (
            plain(rule.name),
            str(rule.jobs),
            str(rule.failures),
            duration(rule.run_seconds),
            duration(rule.wait_seconds),
            _measured(rule.gpus, rule.peak_memory_mb and rule.peak_memory_mb * 1e6 / 2**30, "{:.1f} GiB"),
            _measured(rule.gpus, rule.utilisation, "{:.0f}%"),
        )
        for rule in summary.rules
    ]


def waits(summary: Summary) -> list[tuple[str, str]]:
    return [(reason(cause), duration(seconds)) for cause, seconds in summary.waits.items() if seconds >= 0.05]


def reason(cause: str) -> str:
    return SUMMARIES.get(cause) or plain(cause)


def advice(summary: Summary) -> str:
    """As it would stand in a Snakefile."""
    lines = []
    for rule in (rule for rule in summary.rules if rule.advice):
        lines.append(f"rule {plain(rule.name)}:")
        lines += textwrap.wrap(rule.advice or "", 78, initial_indent="    # ", subsequent_indent="    # ")
        lines += [f"    {rule.resources}"] if rule.resources else []
    return "\n".join(lines)


def _measured(gpus: int, value: float | None, form: str) -> str:
    return "-" if not gpus else "unknown" if value is None else form.format(value)


def _hours(seconds: float) -> str:
    hours = seconds / 3600
    return f"{hours:.1f}" if hours >= 1 else f"{hours:.4f}" if hours < 0.01 else f"{hours:.2f}"
