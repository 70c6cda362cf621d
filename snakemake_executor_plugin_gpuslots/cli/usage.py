"""`gpuslots usage`: GPU-hours by user."""

import json
import time
from argparse import Namespace
from contextlib import suppress
from datetime import datetime

from ..ledger.ledger import user_name
from ..ledger.usage import totals
from ..model.errors import Refusal
from ..model.text import plain
from ..report.words import hours, moment
from ..settings.parsing import parse_flag, parse_limit
from ..settings.table import Options
from . import messages
from .terminal import plain_console, table_of


def main(arguments: Namespace, options: Options) -> int:
    since = parse_flag("--since", arguments.since, _start)
    if not options.usage_dir:
        raise Refusal(
            f'this machine records no usage. To begin, put usage-dir = "/var/lib/gpuslots" in '
            f"{options.config}, and make that directory with `install -d -m 1777`."
        )
    try:
        by_user = totals(options.usage_dir, since, messages.warn)
    except FileNotFoundError:
        by_user = {}
    except OSError as error:
        raise Refusal(
            f"cannot read {plain(options.usage_dir)}: {error.strerror}. Run `chmod 1777` on it."
        ) from None
    uses = sorted(
        ((user_name(uid), use) for uid, use in by_user.items()), key=lambda pair: -pair[1].gpu_seconds
    )
    if arguments.json:
        users = [
            {
                "user": user,
                "gpu_hours": use.gpu_seconds / 3600,
                "idle_gpu_hours": use.idle_gpu_seconds / 3600,
                "jobs": use.jobs,
            }
            for user, use in uses
        ]
        print(json.dumps({"version": 1, "users": users}, indent=2))
        return 0
    columns = ("User", "GPU-hours", "Seen idle", "Jobs")
    table = table_of(columns, wrapping=columns[:1], figures=columns[1:])
    for user, use in uses:
        table.add_row(user, hours(use.gpu_seconds), hours(use.idle_gpu_seconds), str(use.jobs))
    period = f" since {moment(since, '%Y-%m-%d %H:%M')}" if since else ""
    plain_console().print(
        *([f"Jobs that have ended{period}:\n", table] if uses else [f"No job has ended{period}."])
    )
    return 0


def _start(text: str) -> float:
    if text.lower() == "all":
        return 0
    with suppress(ValueError, OverflowError):
        return max(0, datetime.fromisoformat(text).timestamp())
    try:
        return max(0, time.time() - (parse_limit(text) or 0))
    except Refusal:
        raise Refusal("write a time like 12h, 30d or 1y, a date like 2026-01-31, or all.") from None
