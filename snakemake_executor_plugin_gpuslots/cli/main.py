"""The command line."""

import argparse
import errno
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module

from ..model.errors import Refusal
from ..model.terms import Terms
from ..model.text import plain
from ..settings.machine_file import with_machine_settings
from ..settings.table import parse_options
from . import messages
from .parser import parse

# A broken settings file must not hide the machine, or keep anyone from steering a live run.
_NEED_SOUND_SETTINGS = ("run", "batch", "submit", "usage")
_READ_NO_SETTINGS = ("launch", "recipe", "doctor")
_STEERING = ("cancel", "requeue", "prioritize", "clean")
_FOR_THE_WHOLE_QUEUE = "It would hold for all submitted jobs, so it goes into the machine's settings file."
_CANNOT_START_AGAIN = "It cannot start its command again. Use `gpuslots submit` for that."
# These are the fixes for options that other schedulers or other commands have.
_ELSEWHERE = {
    "--time": "Did you mean --time-limit?",
    **dict.fromkeys(["--cpus", "--cpus-per-task", "-c"], "Did you mean --threads?"),
    "--max-gpus": "For submitted jobs, use `gpuslots limit N --run queue`.",
    **dict.fromkeys(["--stagger", "--keep-for", "--lock-pattern"], _FOR_THE_WHOLE_QUEUE),
    **dict.fromkeys(["--retries", "--preemptible"], _CANNOT_START_AGAIN),
}


def main(argv: Sequence[str] | None = None) -> int:
    _fill_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Labels may not fit the locale.
    arguments, unknown = parse(list(sys.argv[1:] if argv is None else argv))
    try:
        return _run(arguments, unknown)
    except Refusal as refusal:
        messages.error(str(refusal))
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # That happens in `gpuslots status | head -1`.
        _drop_output()
        return 141
    except ImportError as error:
        messages.error(f"a library that we need cannot be imported ({error}). Install gpuslots again.")
        return 2
    except OSError as error:
        _drop_output()
        messages.error(_in_words(error))
        return 2


def _run(arguments: argparse.Namespace, unknown: list[str]) -> int:
    if unknown:
        raise _not_an_option(unknown[0], arguments)
    if arguments.subcommand in ("run", "launch"):
        os.getcwd()  # This fails in a directory that has been deleted, where no supervisor could start.
    options = parse_options(vars(arguments), Terms.COMMAND)
    if arguments.subcommand not in _READ_NO_SETTINGS:
        strict = arguments.subcommand in _NEED_SOUND_SETTINGS or vars(arguments).get("free", False)
        options = with_machine_settings(options, messages.warn, strict)
    module = "steer" if arguments.subcommand in _STEERING else arguments.subcommand
    # Only the chosen command is imported, so that `run` does not pay for rich or Jinja.
    command = import_module(f"{__package__}.{module}")
    with _printing_apart() if arguments.subcommand in ("run", "batch") else nullcontext():
        code: int = command.main(arguments, options)
    sys.stdout.flush()
    return code


@contextmanager
def _printing_apart() -> Iterator[None]:
    """A command that holds GPUs must not wait for a paused reader of its messages."""
    from ..processes.printer import Printer

    printer = Printer(2)

    def write(level: str, line: str) -> None:
        printer.write(f"{line}\n")
        printer.flush()

    usual = messages.write
    messages.write = write
    try:
        yield
    finally:
        printer.drain()
        messages.write = usual


def _drop_output() -> None:
    """Discard what is unprinted, or Python would try again as it exits, and print a traceback."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _in_words(error: OSError) -> str:
    try:
        os.getcwd()
    except OSError:
        return "the working directory has been deleted. Change to another with `cd`."
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    if error.filename is None and is_full:
        return f"cannot write the output: {error.strerror}. Free some space, or send it elsewhere."
    where = f"{plain(str(error.filename))}: " if error.filename else ""
    return f"{where}{error.strerror or error}."


def _fill_closed_streams() -> None:
    """After `>&-`, the next file that we open would become stdout. A command still finds it closed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        setattr(sys, ("stdin", "stdout", "stderr")[fd], open(fd, "w" if fd else "r"))  # noqa: SIM115
    os.close(fd)


def _not_an_option(word: str, arguments: argparse.Namespace) -> Refusal:
    import difflib  # It would slow the start of every command.

    command = f"gpuslots {arguments.subcommand}"
    typed = word.partition("=")[0]
    if arguments.subcommand == "batch" and not word.startswith("-"):
        return Refusal(f"give one file, and put -- before a command: {command} runs.csv -- python train.py")
    flags = [
        f"--{name.replace('_', '-')}"
        for name in vars(arguments).keys()
        - {"subcommand", "command", "file", "job", "name", "ids", "attached"}
    ]
    if fix := _ELSEWHERE.get(typed) if arguments.subcommand in ("run", "submit", "batch") else None:
        return Refusal(f"`{command}` has no option '{typed}'. {fix}")
    close = difflib.get_close_matches(typed.replace("gpuslots-", ""), flags, n=1, cutoff=0.75)
    fix = f"Did you mean {close[0]}?" if close else f"See `{command} --help`."
    return Refusal(f"`{command}` has no option '{plain(typed)}'. {fix}")
