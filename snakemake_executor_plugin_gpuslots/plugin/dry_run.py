"""A dry run refuses what the real run would, and shows what each rule will ask for."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..broker.broker import Broker
from ..engine.loop import PATIENCE_FOR_A_GPU
from ..engine.strays import Strays
from ..gpus.backend import NoGpuAtAll
from ..history.file import FOLDER, History
from ..model.job import Job, Spec
from ..model.messages import Messages
from ..model.text import duration, size, some_of
from ..processes.output import prepare_log_dir
from ..settings.machine_file import with_machine_settings
from ..settings.table import Options
from . import internals
from .errors import as_api_error
from .resources import NAMES
from .rules import Rules

_MOST_VALUES = 3  # A cell shows so many of the values that a rule's jobs have.


def prepare(options: Options, dag: Any, logger: Any) -> Callable[[], None]:
    """Check the DAG, and return a function that prints the table."""
    messages = Messages(lambda level, line: getattr(logger, level)(line))
    title = "the rules will ask for this"
    with as_api_error():
        broker = Broker(with_machine_settings(options, messages.warn), messages, PATIENCE_FOR_A_GPU)
        if options.log_dir and os.path.exists(options.log_dir):  # A dry run makes no folder.
            prepare_log_dir(options.log_dir, options.flag("log_dir"))
        try:
            rows = _rows(dag, Rules(broker), broker)
        except NoGpuAtAll:
            rows = _rows(dag, Rules(broker, checks_gpus=False), broker)
            title = f"this machine has no GPU, so a real run would be refused here. Elsewhere, {title}"
        finally:
            broker.ledger.close()
    return partial(messages.say, f"{title}:\n{_aligned([['rule', 'jobs', *_COLUMNS], *rows])}\n")


def _rows(dag: Any, rules: Rules, broker: Broker) -> list[list[str]]:
    foreseen = rules.foresee_jobs(dag)
    by_rule: defaultdict[str, list[Spec | None]] = defaultdict(list)
    for handle in sorted(internals.jobs_to_run(dag), key=lambda handle: handle.jobid):
        if not internals.runs_nothing(handle):
            is_known = handle in foreseen and not internals.has_unknown(handle, NAMES)
            by_rule[handle.rule.name].append(foreseen[handle] if is_known else None)
    strays = _strays_of_history(broker)
    rows = [[rule, str(len(specs)), *_cells(rule, specs, strays)] for rule, specs in by_rule.items()]
    for rule, spec in rules.foresee_later_rules(dag).items():
        rows.append([rule, "?", *_cells(rule, [spec], strays)])
    return sorted(rows)


def _strays_of_history(broker: Broker) -> Strays:
    strays = Strays(broker)
    for run in History(Path.cwd() / FOLDER, broker.messages).runs(time.time()):
        for outcome in run.jobs:
            strays.learn(outcome)
    return strays


def _cells(rule: str, specs: Sequence[Spec | None], strays: Strays) -> list[str]:
    """None stands for a job whose request is not known until it is ready."""
    job = Job(rule)
    adapted = [spec and strays.adapt({job: spec})[job] for spec in dict.fromkeys(specs)]
    columns = ([column(spec) if spec else "?" for spec in adapted] for column in _COLUMNS.values())
    return [some_of(list(dict.fromkeys(values)), _MOST_VALUES) for values in columns]


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _gpus(spec: Spec) -> str:
    if not spec.request:
        return "0"
    return "1 (not declared, but used before)" if spec.is_learnt else str(spec.request.count)


def _share(spec: Spec) -> str:
    if not spec.request:
        return "-"
    if spec.request.memory_mib:
        return spec.request.declared or size(spec.request.memory_mib)
    if spec.auto:
        return "auto"
    return "all" if spec.request.share == 1 else str(spec.request.share)


def _ram(spec: Spec) -> str:
    return size(spec.ram_mib) if spec.ram_mib else "auto"


def _time_limit(spec: Spec) -> str:
    return duration(spec.time_limit) if spec.time_limit else "-"


_COLUMNS: dict[str, Callable[[Spec], str]] = {
    "GPUs": _gpus,
    "of each GPU": _share,
    "RAM": _ram,
    "time limit": _time_limit,
}
