"""`gpuslots batch`: Snakemake with our executor and a shipped recipe, for a file of jobs."""

import fcntl
import hashlib
import json
import os
import re
import shlex
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stderr
from pathlib import Path
from typing import NamedTuple

from .. import recipes
from ..broker.broker import Broker
from ..ledger.locks import try_lock
from ..model.errors import Refusal
from ..model.text import plain
from ..recipes.config import MAX_FILE_BYTES
from ..settings.parsing import parse_count, parse_flag, parse_mib
from ..settings.table import Options, flags_of
from . import messages
from .batch_output import BatchOutput, in_our_flags
from .children import cannot_start
from .run import gpu_count

_LEAST_CORES = 64  # unless threads are declared, GPUs should be what limits a batch
# Snakemake's own lock would outlive a kill, and a profile is meant for another workflow.
_ALWAYS = """--executor gpuslots --keep-going --rerun-incomplete --rerun-triggers mtime params
    --nolock --profile none --workflow-profile none"""


class _Kind(NamedTuple):
    recipe: str
    read: Callable[[Mapping[str, object]], recipes.Recipe]
    key: str  # the setting that names the file
    rule: str


_LINES = _Kind("commands", recipes.command_lines, "commands", "command")
_TABLE = _Kind("experiments_csv", recipes.experiments, "experiments", "experiment")
_JOB_LIST = _Kind("jobs_json", recipes.job_list, "jobs", "job")


def main(arguments: Namespace, options: Options) -> int:
    kind = _kind(arguments)
    flags = _snakemake_flags(arguments, kind)
    with tempfile.TemporaryDirectory(prefix="gpuslots-batch-") as scratch:
        config = _config(arguments, options, kind, scratch)
        output = BatchOutput(options, arguments.dry_run)
        try:
            with redirect_stderr(output):
                recipe = kind.read(config)
        except SystemExit as refusal:
            raise Refusal(in_our_flags(str(refusal).removeprefix("gpuslots: "))) from None
        program = arguments.command and not arguments.prologue and arguments.command[0]
        if program and (code := cannot_start(program, os.environ)):
            return code
        Path(scratch, "config.json").write_text(json.dumps(config))
        with nullcontext() if arguments.dry_run else _alone_in(recipe.outdir):
            return output.run(recipe, kind.rule, [*flags, "--configfile", f"{scratch}/config.json"])


def _kind(arguments: Namespace) -> _Kind:
    path = plain(arguments.file)
    suffix = Path(arguments.file).suffix.lower()
    if not arguments.command and suffix in (".csv", ".tsv", ".json"):
        raise Refusal(
            f"{path} holds arguments, so name their program: gpuslots batch {path} -- python train.py"
        )
    kind = _LINES if not arguments.command else _JOB_LIST if suffix == ".json" else _TABLE
    if kind is not _TABLE and (arguments.columns or arguments.flags):
        raise Refusal("--columns and --flags are only for a table. Leave them out.")
    return kind


def _config(arguments: Namespace, options: Options, kind: _Kind, scratch: str) -> dict[str, object]:
    path = arguments.file
    if path == "-" or Path(path).is_fifo():  # Snakemake will read it again
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as pipe:
            Path(path := f"{scratch}/piped").write_bytes(pipe.read(MAX_FILE_BYTES + 1))
    elif not os.path.isfile(path):
        raise Refusal(f"there is no file '{plain(path)}'. Check the path.")
    given = {
        "batch": True,
        kind.key: path,
        "command": shlex.join(arguments.command),
        "outdir": arguments.outdir or _outdir(arguments),
        "gpus": gpu_count(arguments.gpus or "1", Broker(options, messages)),
        "logdir": options.log_dir,
    }
    return given | {
        name: getattr(arguments, name)
        for name in ("threads", "prologue", "columns", "flags")
        if getattr(arguments, name)
    }


def _outdir(arguments: Namespace) -> str:
    """One for each file and program, so that no batch takes another's results for its own."""
    path = os.path.relpath(arguments.file) if os.path.isfile(arguments.file) else "piped"
    name = re.sub(r"[^\w.-]+", "_", os.path.basename(path))[:50]
    if arguments.command or name != path:
        name += "-" + hashlib.sha256(ascii([path, arguments.command]).encode()).hexdigest()[:6]
    return os.path.join("batches", name)


def _snakemake_flags(arguments: Namespace, kind: _Kind) -> list[str]:
    def count(name: str, least: int = 1) -> int:
        text = getattr(arguments, name)
        return (
            0 if text is None else int(parse_flag(f"--{name}", text, lambda t: parse_count(t, 10_000, least)))
        )

    threads = count("threads")
    cores = count("cores") or max(len(os.sched_getaffinity(0)), threads or _LEAST_CORES)
    flags = [f"--snakefile={recipes.SNAKEFILES[kind.recipe]}", f"--cores={cores}", *_ALWAYS.split()]
    flags += [f"--retries={count('retries', least=0)}", *["--forceall"] * arguments.force]
    flags += ["--dry-run"] * arguments.dry_run
    if arguments.gpu_mem is not None:
        parse_flag("--gpu-mem", arguments.gpu_mem, parse_mib)
        flags += ["--set-resources", f"{kind.rule}:gpu_mem='{arguments.gpu_mem.strip()}'"]
    for name, setting in flags_of("batch").items():
        if (value := getattr(arguments, name, None)) not in (None, False) and name != "log_dir":
            flags.append(f"--gpuslots-{name.replace('_', '-')}" + (f"={value}" if setting.metavar else ""))
    return flags


@contextmanager
def _alone_in(outdir: str) -> Iterator[None]:
    try:
        os.makedirs(outdir, exist_ok=True)
        fd = os.open(os.path.join(outdir, ".lock"), os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise Refusal(
            f"cannot write to {plain(outdir)}: {error.strerror}. Give --outdir another folder."
        ) from None
    with open(fd):
        if not try_lock(fd, fcntl.LOCK_EX):
            raise Refusal(
                f"a batch is running in {plain(outdir)} already. Let it end, or give --outdir another folder."
            )
        yield
