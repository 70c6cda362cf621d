"""The command line."""

import argparse
import difflib
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ..broker.settings import SETTINGS, parse_options
from ..model.errors import Refusal
from ..model.text import plain
from . import messages


def main(argv: Sequence[str] | None = None) -> int:
    _fill_closed_streams()
    arguments, unknown = _parser().parse_known_args(argv)
    try:
        if unknown:
            raise _not_an_option(unknown[0], arguments)
        options = parse_options(vars(arguments), prefix="--")
        # Only the chosen command is imported, so that `run` does not pay for rich or Jinja.
        code: int = import_module(f"{__package__}.{arguments.subcommand}").main(arguments, options)
        sys.stdout.flush()
    except Refusal as refusal:
        messages.error(str(refusal))
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `gpuslots status | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    return code


def _fill_closed_streams() -> None:
    """After `>&-`, the next file that we open would become stdout. A command still finds it closed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        setattr(sys, ("stdin", "stdout", "stderr")[fd], open(fd, "w" if fd else "r"))  # noqa: SIM115
    os.close(fd)


def _not_an_option(word: str, arguments: argparse.Namespace) -> Refusal:
    command, typed = f"gpuslots {arguments.subcommand}", word.partition("=")[0]
    flags = [f"--{name.replace('_', '-')}" for name in vars(arguments).keys() - {"subcommand", "command"}]
    close = difflib.get_close_matches(typed.replace("gpuslots-", ""), flags, n=1, cutoff=0.75)
    fix = f"Did you mean {close[0]}?" if close else f"See `{command} --help`."
    return Refusal(f"`{command}` has no option '{plain(typed)}'. {fix}")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # too slow to import for every command

        print(f"gpuslots {version('snakemake-executor-plugin-gpuslots')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    # No abbreviations: a script that used one would break when a similar flag is added.
    parser = argparse.ArgumentParser(
        prog="gpuslots",
        description="Share this machine's GPUs. For workflows, use `snakemake --executor gpuslots -j 8`.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(
        dest="subcommand", metavar="status|run|launch|report|doctor", required=True
    )

    def command(name: str, summary: str, details: str, usage: str | None = None) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {details}"
        return commands.add_parser(
            name, help=summary, description=description, usage=usage, allow_abbrev=False
        )

    status = command("status", "show the GPUs, who holds them, and who waits and why", "It changes nothing.")
    form = status.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print JSON, for scripts.")
    form.add_argument("--watch", action="store_true", help="Keep the screen up to date, until Ctrl-C.")
    form.add_argument("--free", action="store_true", help="Print the idle GPUs that you may use, like 0,2.")
    _add_settings(status, "devices", "busy_mem", "lock_dir", "lock_pattern", "fallback_gpus")

    run = command(
        "run",
        "wait for GPUs, and run a command on them",
        "Exits as the command does; with 124 after --timeout or --time-limit; with 2 for a refusal.",
        "gpuslots run [options] -- COMMAND [ARGUMENT ...]",
    )
    run.add_argument("--gpus", metavar="N|all", help="How many GPUs. Default: 1.")
    run.add_argument(
        "--gpu-mem", metavar="SIZE", help="Book this much of each GPU (like 8GB), and share the rest."
    )
    run.add_argument(
        "--jobs-per-gpu",
        metavar="N",
        help="Take 1/N of each GPU, and share the rest. Default: 1, the whole GPU.",
    )
    run.add_argument(
        "--env",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="Set a variable for the command. Repeatable.",
    )
    run.add_argument(
        "--runtime",
        metavar="TIME",
        help="How long you expect it to take (like 2h), so that it and others can fill gaps. It never ends "
        "the command.",
    )
    run.add_argument(
        "--label", metavar="TEXT", help="What `status` calls the job. Default: the program's name."
    )
    _add_settings(
        run,
        "devices",
        "timeout",
        "time_limit",
        "keep_for",
        "stagger",
        "busy_mem",
        "ignore_busy",
        "lock_dir",
        "lock_pattern",
        "fallback_gpus",
    )
    run.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    launch = command(
        "launch",
        "start one process for each visible GPU",
        "Each gets RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT, and {rank}, "
        "{world_size} and {group} are replaced in its arguments. If one fails, the rest are ended. It leases "
        "nothing: use it in a GPU rule, or under `gpuslots run`.",
        "gpuslots launch [options] -- COMMAND [ARGUMENT ...]",
    )
    launch.add_argument(
        "--all-output",
        action="store_true",
        help="Show every rank's output, not just rank 0's and the others' errors.",
    )
    _add_settings(launch, "fallback_gpus")
    launch.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    report = command(
        "report",
        "show where the last run's time went, and what to declare",
        "Run it in the workflow's working directory. It needs no GPU.",
    )
    form = report.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print JSON, for scripts.")
    form.add_argument("--html", metavar="FILE", help="Write one self-contained page with a timeline.")
    form.add_argument("--csv", action="store_true", help="Print a row for each job, for a spreadsheet.")
    report.add_argument("--failed", action="store_true", help="Show why jobs failed, with their last lines.")
    report.add_argument("--by", metavar="WILDCARD", help="Show the figures for each value of this wildcard.")
    report.add_argument("--runs", action="store_true", help="List the runs in this directory.")
    report.add_argument("--run", metavar="N", help="Show that run of the list. Default: the last.")

    doctor = command(
        "doctor",
        "check that gpuslots works on this machine",
        "It tries each idle GPU for a moment, and exits with 1 if a check fails.",
    )
    doctor.add_argument("--json", action="store_true", help="Print JSON, for scripts.")
    _add_settings(doctor, "devices", "busy_mem", "lock_dir", "lock_pattern", "fallback_gpus")
    return parser


def _add_settings(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        flag, (metavar, _, text) = f"--{name.replace('_', '-')}", SETTINGS[name]
        if metavar:
            parser.add_argument(flag, metavar=metavar, help=text)
        else:
            parser.add_argument(flag, action="store_true", help=text)
