"""`gpuslots batch`: run the jobs of a file that are not done yet."""

import gc
import os
import re
import shlex
import stat
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..broker.broker import Broker
from ..engine.loop import PATIENCE_FOR_A_GPU
from ..history.file import of_batch
from ..model.digests import digest
from ..model.errors import Refusal, about
from ..model.job import Spec
from ..model.steering import Selection
from ..model.text import counted, job_label, plain, shortened, some_of
from ..plain_jobs.batch import Batch, Pace
from ..plain_jobs.batch_folder import BatchFolder
from ..plain_jobs.submission import Asked
from ..plain_jobs.user_queue import UserQueue
from ..processes.output import prepare_log_dir
from ..recipes import Recipe
from ..recipes.config import MAX_FILE_BYTES
from ..recipes.experiments import read_table
from ..recipes.job_list import read_job_list
from ..recipes.lines import read_lines
from ..report import words
from ..settings.table import Options
from . import messages
from .asking import cannot_start, count_of, read, resolved
from .submit import submission_of, submit

_LEAST_CORES = 64  # Unless threads are declared, GPUs should be what limits a batch.
_QUIET_SECONDS = 2  # We read a pipe for this long before we say that we are waiting for it.
_MAX_SHOWN = 200  # A message shows this many characters of a command.


class _Kind(NamedTuple):
    read: Callable[[Mapping[str, object]], Recipe]
    key: str  # This setting of the recipe names the file.
    rule: str


_LINES = _Kind(read_lines, "commands", "command")
_TABLE = _Kind(read_table, "experiments", "experiment")
_JOB_LIST = _Kind(read_job_list, "jobs", "job")


def main(arguments: Namespace, options: Options) -> int:
    # All that we make until the jobs are queued stays, so to search it for garbage would only cost time.
    gc.disable()
    call = _Call(arguments, options)
    program = arguments.command[0] if arguments.command else None
    if program and not (arguments.prologue or arguments.fill) and (code := cannot_start(program, os.environ)):
        return code
    if arguments.dry_run:
        return call.list_what_would_run()
    return call.detach() if arguments.detach else call.run()


class _Call:
    """One call of a batch. Making it reads the file, and refuses all that can be known to be wrong."""

    def __init__(self, arguments: Namespace, options: Options) -> None:
        self._arguments = arguments
        self._options = options
        self._kind = _kind(arguments)
        self._asked = read(arguments, options, arguments.command)
        self._pace = _pace(arguments)
        self._piped = _read_if_piped(arguments.file)
        self._file_stamp = _stamp(arguments.file)
        self._recipe = self._read()
        self._folder = BatchFolder(
            self._recipe,
            of_batch(self._recipe.outdir, messages),
            self._asked.assignments,
            self._kind is _JOB_LIST,
            self._kind is _TABLE,
        )
        self._again = self._to_run_again()
        self._refuse_other_work()
        self._broker = Broker(options, messages, PATIENCE_FOR_A_GPU)

    def list_what_would_run(self) -> int:
        again = set(self._again)
        names = [name for name in self._recipe.jobs if name in again or not self._folder.is_done(name)]
        sys.stdout.writelines(f"{plain(self._recipe.shown(name))}\n" for name in names)
        messages.say(f"{len(names)} of {counted(len(self._recipe.jobs), 'job')} would run.")
        return 0

    def detach(self) -> int:
        self._spec()
        command = [sys.executable, "-P", "-m", __name__.partition(".")[0], *self._arguments.attached]
        if self._piped is not None:
            saved = self._folder.save(self._piped)
            command[command.index(self._arguments.file, 5)] = "-"
            command = ["sh", "-c", 'exec "$@" < "$0"', saved, *command]
        label = self._asked.label or f"batch {'-' if self._piped else os.path.basename(self._arguments.file)}"
        queue = UserQueue(self._options)
        submission = submission_of(command, Asked(label=label), queue, self._options)
        return submit(submission, self._arguments, self._options, queue)

    def run(self) -> int:
        recipe = self._recipe
        folder = self._folder
        spec = self._spec() if self._again or not all(map(folder.is_done, recipe.jobs)) else None
        with folder.entered(is_shared=self._piped is not None):
            folder.reopen(self._again)
            folder.settle_earlier_starts(recipe.jobs)
            names = [name for name in recipe.jobs if not folder.is_done(name)]
            if not names:
                total = counted(len(recipe.jobs), "job")
                messages.say(
                    f"nothing to do: {plain(recipe.outdir)} has {total} as done. --force runs all again."
                )
                return 0
            prepare_log_dir(recipe.logdir, "--log-dir", mode=0o700)  # The logs' names hold arguments.
            batch = Batch(recipe, folder, self._broker, self._pace, self._asked)
            if not batch.run(names, self._kind.rule, spec or self._spec()):
                return _explain(batch)
        self._tell_of_success()
        return 0

    def _read(self) -> Recipe:
        arguments = self._arguments
        config = {
            "batch": True,
            self._kind.key: arguments.file,
            "piped": self._piped,
            "command": shlex.join(arguments.command),
            "outdir": arguments.outdir or _outdir(arguments, is_piped=self._piped is not None),
            "logdir": self._options.log_dir,
        }
        given = {name: getattr(arguments, name) for name in ("prologue", "columns", "flags", "fill")}
        return self._kind.read(config | {name: value for name, value in given.items() if value})

    def _to_run_again(self) -> list[str]:
        recipe = self._recipe
        if self._arguments.force:
            return recipe.names
        if not self._arguments.rerun:
            return []
        rule = self._kind.rule
        selection = Selection.of(self._arguments.rerun)
        names = [
            name for name in recipe.jobs if selection.matches(rule, recipe.wildcards(name), is_command=True)
        ]
        if not names:
            example = job_label(rule, recipe.wildcards(recipe.names[0]))
            raise Refusal(
                f"--rerun '{plain(selection.text)}' matches no job. Write NAME=VALUE, as in the label "
                f"{example}."
            )
        return names

    def _spec(self) -> Spec:
        with about(f"the jobs of {plain(self._arguments.file)} cannot run"):
            spec = self._asked.spec(resolved(self._asked, self._arguments, self._broker))
        return replace(spec, threads=spec.threads and self._pace.threads)  # -j may allow fewer.

    def _refuse_other_work(self) -> None:
        """A job that is done counts only for the work that it did."""
        if self._arguments.keep_done:
            return
        again = set(self._again)
        done = (name for name in self._recipe.jobs if name not in again and self._folder.is_done(name))
        changed = {name: change for name in done if (change := self._folder.what_has_changed(name))}
        if changed:
            example = shortened(self._recipe.shown(next(iter(changed))), _MAX_SHOWN)
            raise Refusal(
                f"{some_of(sorted(set(changed.values())))} has changed since {counted(len(changed), 'job')} "
                f"ran, such as `{example}`. Add --force to run all again, or --keep-done to accept what is "
                "done. Another --outdir keeps both."
            )

    def _tell_of_success(self) -> None:
        logs = f"The logs are in {plain(self._recipe.logdir)}."
        if self._piped is not None or _stamp(self._arguments.file) == self._file_stamp:
            messages.say(f"all is done. {logs}")
            return
        news = "has changed"
        with suppress(Refusal):
            if count := len(self._read().jobs.keys() - self._recipe.jobs.keys()):
                news = f"has {counted(count, 'new line' if self._kind is _LINES else 'new job')}"
        messages.say(
            f"the jobs that this call began with are done, but {plain(self._arguments.file)} {news} since. "
            f"Call it again to run what is new. {logs}"
        )


def _explain(batch: Batch) -> int:
    messages.say("a second call without --force or --rerun runs only what is not done.")
    for job, outcome in batch.failures.items():
        log = f" Its log is {plain(outcome.log)}" if outcome.log else ""
        messages.error(
            f"`{shortened(job.command or '', _MAX_SHOWN)}` {words.what_happened(outcome).rstrip('.')}.{log}"
        )
    return 130 if batch.engine.interrupts else 1


def _kind(arguments: Namespace) -> _Kind:
    path = plain(arguments.file)
    suffix = Path(arguments.file).suffix.lower()
    if not arguments.command:
        if suffix in (".csv", ".tsv", ".json") or arguments.fill:
            raise Refusal(
                f"{path} holds arguments, so name their program: gpuslots batch {path} -- python train.py"
            )
        kind = _LINES
    else:
        kind = _JOB_LIST if suffix == ".json" else _TABLE
    if kind is not _TABLE and (arguments.columns or arguments.flags or arguments.fill):
        raise Refusal("--columns, --flags and --fill are only for a table. Leave them out.")
    return kind


def _pace(arguments: Namespace) -> Pace:
    threads = count_of("--threads", arguments.threads, 0)
    cores = count_of("--cores", arguments.cores, max(len(os.sched_getaffinity(0)), threads or _LEAST_CORES))
    return Pace(cores, min(threads or 1, cores))


def _read_if_piped(path: str) -> bytes | None:
    if path != "-" and os.path.isfile(path):
        return None
    if path != "-" and not (os.path.exists(path) and stat.S_ISFIFO(os.stat(path).st_mode)):
        raise Refusal(f"there is no file '{plain(path)}'. Check the path.")
    notice = (
        "waiting for the end of the input, before any job starts. To add jobs one by one, use `gpuslots "
        "submit`."
    )
    timer = threading.Timer(_QUIET_SECONDS, messages.say, [notice])
    timer.daemon = True
    timer.start()
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as pipe:
        data = pipe.read(MAX_FILE_BYTES + 1)
    timer.cancel()
    return data


def _stamp(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns, os.stat(path).st_size
    return None


def _outdir(arguments: Namespace, is_piped: bool) -> str:
    """Each file and program gets a folder, so that no batch takes another's results for its own."""

    def for_path(path: str) -> str:
        name = re.sub(r"[^\w.-]+", "_", os.path.basename(path))[:50]
        if arguments.command or name != path:
            identity = [path, arguments.command, *(["fill"] if arguments.fill else [])]
            name += "-" + digest(ascii(identity), 6)
        return os.path.join("batches", name)

    if is_piped:
        return for_path("piped")
    as_typed = for_path(os.path.relpath(arguments.file))  # Version 0.2 did not follow links.
    return (
        as_typed if os.path.isdir(as_typed) else for_path(os.path.relpath(os.path.realpath(arguments.file)))
    )
