"""The commands, their options and their help."""

import argparse

from ..model.terms import Terms
from ..settings.table import flags_of


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # too slow to import for every command

        print(f"gpuslots {version('snakemake-executor-plugin-gpuslots')}")
        parser.exit()


def parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Also returns the words that are no option."""
    # A batch's options may follow its file, so argparse cannot tell where its command begins.
    end = words.index("--") if words[:1] == ["batch"] and "--" in words else len(words)
    arguments, unknown = build_parser().parse_known_args(words[:end] or ["status"])
    if arguments.subcommand == "batch":
        arguments.command = words[end + 1 :]
    return arguments, unknown


def build_parser() -> argparse.ArgumentParser:
    # No abbreviations: a script that used one would break when a similar flag is added.
    parser = argparse.ArgumentParser(
        prog="gpuslots",
        description="Share this machine's GPUs. For workflows, use `snakemake --executor gpuslots -j 8`.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)

    def command(name: str, summary: str, details: str, usage: str | None = None) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {details}"
        return commands.add_parser(
            name, help=summary, description=description, usage=usage, allow_abbrev=False
        )

    status = command(
        "status",
        "show the GPUs, who holds them, and who waits and why",
        "It changes nothing. Plain `gpuslots` does the same.",
    )
    form = status.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print JSON, for scripts.")
    form.add_argument("--watch", action="store_true", help="Keep the screen up to date, until Ctrl-C.")
    form.add_argument("--free", action="store_true", help="Print the idle GPUs that you may use, like 0,2.")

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
    run.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    batch = command(
        "batch",
        "run a file of commands, a table or a job list, each job on a GPU",
        "FILE has one shell command a line. With COMMAND, it is a table whose rows become options, or a JSON "
        "object of argument lists. A second call runs only what is new or failed. It exits with 1 "
        "if a job failed.",
        "gpuslots batch FILE [options] [-- COMMAND [ARGUMENT ...]]",
    )
    batch.add_argument("file", metavar="FILE", help=argparse.SUPPRESS)
    for flags, metavar, text in (
        (["--gpus"], "N|all", "GPUs for each job. Default: 1."),
        (["--gpu-mem"], "SIZE", "Book this much of each GPU (like 8GB), and share the rest."),
        (["--threads"], "N", "Cores for each job, which also sets OMP_NUM_THREADS. Default: 1."),
        (
            ["-j", "--cores"],
            "N",
            "Cores for all jobs together. Default: the machine's with --threads, else at least 64.",
        ),
        (["--retries"], "N", "Try a failed job again, up to N times. Default: 0."),
        (["--outdir"], "DIR", "Where logs, results and the record of what is done go. Default: in batches/."),
        (["--prologue"], "LINES", "Shell lines to run before each job, like 'source venv/bin/activate'."),
        (["--columns"], "A,B", "The names of a table's columns, if it has no header."),
        (["--flags"], "A,B", "A table's columns of 1 and 0, or yes and no, that stand for a flag."),
    ):
        batch.add_argument(*flags, metavar=metavar, help=text)
    batch.add_argument("-n", "--dry-run", action="store_true", help="List what would run, and run nothing.")
    batch.add_argument("--force", action="store_true", help="Run the jobs that are done too.")

    recipe = command("recipe", "list the shipped Snakefiles, or print one", "Save it with > Snakefile.")
    recipe.add_argument("name", metavar="NAME", nargs="?", help="The recipe to print.")

    launch = command(
        "launch",
        "start one process for each visible GPU",
        "Each gets RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT, and {rank}, "
        "{world_size} and {group} are replaced in its arguments. They split the job's threads. "
        "If one fails, the rest are ended. It leases "
        "nothing: use it in a GPU rule, or under `gpuslots run`.",
        "gpuslots launch [options] -- COMMAND [ARGUMENT ...]",
    )
    launch.add_argument(
        "--all-output",
        action="store_true",
        help="Show every rank's output, not just rank 0's and the others' errors.",
    )
    launch.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    which = "It acts on the run of this directory, or else on your only run."
    queue = command("queue", "list what your live run has running, and what it will start next", which)
    queue.add_argument("--json", action="store_true", help="Print JSON, for scripts.")
    cancel = command(
        "cancel",
        "end or drop jobs of your live run, or a `gpuslots run`",
        f"They are not retried, what depends on them is skipped, and all else goes on. {which}",
    )
    prioritize = command("prioritize", "move jobs, and what they need, to the front of your live run", which)
    for steering in (cancel, prioritize):
        steering.add_argument(
            "job",
            metavar="JOB",
            nargs="+",
            help="A rule and any wildcards, like `train seed=3`, or a label as printed.",
        )
    limit = command("limit", "change how many GPUs your live run may hold", f"Running jobs finish. {which}")
    limit.add_argument("gpus", metavar="N|all", help="0 pauses its GPU work, and all lifts the limit.")
    for steering in (queue, cancel, prioritize, limit):
        steering.add_argument(
            "--run", metavar="ID", help="The run's id as `gpuslots status` shows it, or its PID."
        )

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

    usage = command("usage", "sum GPU-hours by user", "It needs usage-dir in the machine's settings file.")
    usage.add_argument(
        "--since",
        metavar="TIME",
        default="30d",
        help="A time (like 7d), a date (2026-01-31) or all. Default: 30d.",
    )
    usage.add_argument("--json", action="store_true", help="Print JSON, for scripts.")

    doctor = command(
        "doctor",
        "check that gpuslots works on this machine",
        "It tries each idle GPU for a moment, and exits with 1 if a check fails.",
    )
    doctor.add_argument("--json", action="store_true", help="Print JSON, for scripts.")
    for name, own in commands.choices.items():
        _add_settings(own, name)
    return parser


def _add_settings(parser: argparse.ArgumentParser, command: str) -> None:
    for name, setting in flags_of(command).items():
        flag = Terms.COMMAND.flag(name)
        if setting.metavar:
            parser.add_argument(flag, metavar=setting.metavar, help=setting.help)
        else:
            parser.add_argument(flag, action="store_true", help=setting.help)
