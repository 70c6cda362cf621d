"""The commands, their options and their help."""

import argparse
from functools import cache, partial
from typing import Any

from ..model.terms import Terms
from ..settings.table import flags_of
from . import terminal_width

_GROUPS = {
    "To run commands on GPUs": ("run", "submit", "batch", "launch", "recipe"),
    "To see what is going on": ("status", "queue", "jobs", "logs", "wait"),
    "To change your mind": ("cancel", "requeue", "prioritize", "limit"),
    "To look back": ("report", "usage", "clean"),
    "To check this machine": ("doctor",),
}
_HELP = """usage: gpuslots COMMAND [options]

Share this machine's GPUs. For a workflow, use `snakemake --executor gpuslots -j 8`.

{groups}

options:
  -h, --help                   show this help; `gpuslots COMMAND --help` tells more
  --version                    show the version
  --print-completion bash|zsh  print a completion script for your shell
"""


class _Completion(argparse.Action):
    def __call__(self, parser: Any, namespace: object, shell: Any, *_: object) -> None:
        from .completion import script_for  # It is too slow to import for every command.

        print(script_for(shell, parser, parser.commands))
        parser.exit()


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # It is too slow to import for every command.

        print(f"gpuslots {version('snakemake-executor-plugin-gpuslots')}")
        parser.exit()


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # Without a width, argparse would import shutil, which is slow.
        formatter = partial(argparse.HelpFormatter, width=terminal_width() - 2)
        # We take no abbreviations, since a script that used one would break when a similar flag is added.
        super().__init__(formatter_class=formatter, allow_abbrev=False, **options)


class _MainParser(_Parser):
    """Its help groups the commands by what a user wants to do, which argparse cannot."""

    def __init__(self) -> None:
        super().__init__(prog="gpuslots", usage="gpuslots COMMAND [options]")
        self.add_argument("--version", action=_Version, nargs=0, help="show the version")
        self.add_argument("--print-completion", action=_Completion, choices=("bash", "zsh"))
        self.commands = self.add_subparsers(
            prog="gpuslots", dest="subcommand", metavar="COMMAND", required=True, parser_class=_Parser
        )

    def format_help(self) -> str:
        summaries = {action.dest: action.help for action in self.commands._get_subactions()}
        groups = (
            "\n".join([f"{title}:", *(f"  {name:11} {summaries[name]}" for name in names)])
            for title, names in _GROUPS.items()
        )
        return _HELP.format(groups="\n\n".join(groups))


def parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return the arguments, and the words that are no option."""
    # A batch's options may follow its file, so argparse cannot tell where its command begins.
    end = words.index("--") if words[:1] == ["batch"] and "--" in words else len(words)
    arguments, unknown = build_parser(*words[:1]).parse_known_args(words[:end] or ["status"])
    if arguments.subcommand == "batch":
        arguments.command = words[end + 1 :]
        arguments.attached = [word for word in words[:end] if word != "--detach"] + words[end:]
        if arguments.file is None and arguments.rerun[1:]:  # --rerun has taken it for one of its words.
            arguments.file = arguments.rerun.pop()
        if arguments.file is None:
            build_parser().error("batch needs a FILE, or - to read its commands from stdin")
    return arguments, unknown


@cache
def build_parser(command: str = "") -> argparse.ArgumentParser:
    """To add every command's options takes a while, so those that scripts call in loops get just theirs."""
    parser = _MainParser()
    commands = parser.commands
    alone = {"run": [_run], "submit": [_submit], "jobs": [_jobs], "wait": [_wait]}
    everything = [_status, _run, _submit, _jobs, _wait, _batch, _launch, _steering, _report, _for_admins]
    for add in alone.get(command, everything):
        add(commands)
    for name, own in commands.choices.items():
        _add_settings(own, name)
    return parser


def _command(
    commands: Any, name: str, summary: str, details: str, usage: str | None = None
) -> argparse.ArgumentParser:
    description = f"{summary[0].upper()}{summary[1:]}. {details}"
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=description, usage=usage
    )
    return parser


def _json(parser: Any) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON, for scripts.")


def _status(commands: Any) -> None:
    status = _command(
        commands,
        "status",
        "show the GPUs, who holds them, and who waits and why",
        "It changes nothing. Plain `gpuslots` does the same.",
    )
    form = status.add_mutually_exclusive_group()
    _json(form)
    form.add_argument("--watch", action="store_true", help="Keep the screen up to date, until Ctrl-C.")
    form.add_argument("--free", action="store_true", help="Print the idle GPUs that you may use, like 0,2.")


def _job_options(parser: argparse.ArgumentParser, has_retries: bool = True) -> None:
    parser.add_argument(
        "--gpus",
        metavar="N|all",
        help="How many GPUs. `submit` takes 0 for a script that leases its own. Default: 1.",
    )
    if has_retries:
        parser.add_argument(
            "--retries", metavar="N", help="Try a failed job again, up to N times. Default: 0."
        )
    parser.add_argument(
        "--gpu-mem", metavar="SIZE", help="Book this much of each GPU (like 8GB), and share the rest."
    )
    parser.add_argument(
        "--mem", metavar="SIZE", help="Book this much RAM (like 16GB). Default: what such jobs have taken."
    )
    parser.add_argument(
        "--threads",
        metavar="N",
        help="Set OMP_NUM_THREADS and its like. Default: the GPU's share of the cores.",
    )
    parser.add_argument(
        "--env",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="Set a variable for the command. Repeatable.",
    )
    parser.add_argument(
        "--runtime",
        metavar="TIME",
        help="How long you expect it to take (like 2h), so that it and others can fill gaps. It never ends "
        "the command.",
    )
    parser.add_argument(
        "--label", metavar="TEXT", help="What `status` calls the job. Default: its script or program."
    )


def _run(commands: Any) -> None:
    run = _command(
        commands,
        "run",
        "wait for GPUs, and run a command on them",
        "Exits as the command does; with 124 after --timeout or --time-limit; with 2 for a refusal.",
        "gpuslots run [options] -- COMMAND [ARGUMENT ...]",
    )
    _job_options(run, has_retries=False)
    run.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="What to run.")


def _submit(commands: Any) -> None:
    submit = _command(
        commands,
        "submit",
        "queue a command, print its id and return",
        "It runs later with this directory and these variables, also after you have logged out.",
        "gpuslots submit [options] [--] COMMAND [ARGUMENT ...]",
    )
    _job_options(submit)
    submit.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="What to run.")
    submit.add_argument(
        "--after",
        metavar="ID",
        action="append",
        default=[],
        help="Start once these jobs are done, like 3,5-9.",
    )
    submit.add_argument(
        "--log", metavar="FILE", help="Append its output to this file, which we never delete."
    )


def _jobs(commands: Any) -> None:
    jobs = _command(commands, "jobs", "list your submitted jobs", "It starts nothing.")
    jobs.add_argument("--all", action="store_true", help="List them all, not just the last and the next few.")
    jobs.add_argument("--failed", action="store_true", help="List those that failed or were interrupted.")
    jobs.add_argument(
        "job", metavar="JOB", nargs="*", help="List only these: ids, a label or words like seed=3."
    )
    _json(jobs)


def _wait(commands: Any) -> None:
    wait = _command(
        commands,
        "wait",
        "return when submitted jobs have ended",
        "With no id, it means those that this script or shell has submitted since its last `wait`, or else "
        "this directory's. It exits with 1 unless all are done.",
    )
    wait.add_argument("ids", metavar="ID", nargs="*", help="Ids as `submit` printed them, like 3 or 5-9.")
    wait.add_argument("--all", action="store_true", help="Wait for this directory's other jobs too.")
    wait.add_argument(
        "--timeout",
        metavar="TIME",
        help="Give up after this long (like 10m), and exit with 124. The jobs go on.",
    )


def _batch(commands: Any) -> None:
    batch = _command(
        commands,
        "batch",
        "run a file of commands, a table or a job list, each job on a GPU",
        "FILE has one shell command a line. With COMMAND, it is a table whose rows become options, or a JSON "
        "object of argument lists. A second call runs only what is new or failed. It exits with 1 "
        "if a job failed.",
        "gpuslots batch FILE [options] [-- COMMAND [ARGUMENT ...]]",
    )
    batch.add_argument("file", metavar="FILE", nargs="?", help="The file, or - for stdin.")
    _job_options(batch)
    for flags, metavar, text in (
        (
            ["-j", "--cores"],
            "N",
            "Cores for all jobs together. Default: the machine's with --threads, else at least 64.",
        ),
        (["--outdir"], "DIR", "Where logs, results and the record of what is done go. Default: in batches/."),
        (["--prologue"], "LINES", "Shell lines to run before each job, like 'source venv/bin/activate'."),
        (["--columns"], "A,B", "The names of a table's columns, if it has no header."),
        (["--flags"], "A,B", "A table's columns of 1 and 0, or yes and no, that stand for a flag."),
    ):
        batch.add_argument(*flags, metavar=metavar, help=text)
    for flags, text in (
        (["--fill"], "Replace {column} in COMMAND by the row's cell, or {} by each line of a plain list."),
        (["-n", "--dry-run"], "List what would run, and run nothing."),
        (["--detach"], "Check the file, then submit the batch and return."),
        (["--force"], "Run the jobs that are done too."),
        (
            ["--keep-done"],
            "Accept jobs as done although their prologue, arguments or variables have changed.",
        ),
    ):
        batch.add_argument(*flags, action="store_true", help=text)
    batch.add_argument(
        "--rerun",
        metavar="WORDS",
        nargs="+",
        action="extend",
        default=[],
        help="Run the jobs that match again although they are done, like seed=3.",
    )
    recipe = _command(
        commands, "recipe", "list the shipped Snakefiles, or print one", "Save it with > Snakefile."
    )
    recipe.add_argument("name", metavar="NAME", nargs="?", help="The recipe to print.")


def _launch(commands: Any) -> None:
    launch = _command(
        commands,
        "launch",
        "start one process for each visible GPU",
        "Each gets RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT, and {rank}, "
        "{world_size} and {group} are replaced in its arguments. They split the job's threads. If one fails, "
        "the rest are ended. It leases nothing: use it in a GPU rule, or under `gpuslots run`.",
        "gpuslots launch [options] -- COMMAND [ARGUMENT ...]",
    )
    launch.add_argument(
        "--all-output",
        action="store_true",
        help="Show every rank's output, not just rank 0's and the others' errors.",
    )
    launch.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER, help="What to run.")


def _steering(commands: Any) -> None:
    def add(name: str, summary: str, details: str = "", takes_job: bool = True) -> argparse.ArgumentParser:
        which = "Words mean the jobs of this directory and below, in all your runs." if takes_job else ""
        parser = _command(commands, name, summary, f"{details} {which}".strip())
        parser.add_argument(
            "--run", metavar="ID", help="The run's id as `gpuslots status` shows it, its PID, or `queue`."
        )
        if takes_job:
            parser.add_argument(
                "job",
                metavar="JOB",
                nargs="+" if name == "prioritize" else "*",
                help="Ids, like 3 or 5-9; a rule and any wildcards, like `train seed=3`; or a label.",
            )
        return parser

    _json(add("queue", "list what you have running, and what will start next", takes_job=False))
    logs = add("logs", "print a job's output")
    logs.add_argument("-f", "--follow", action="store_true", help="Go on until the job has ended.")
    logs.add_argument("-n", "--lines", metavar="N", help="Print only its last N lines.")
    cancel = add(
        "cancel",
        "end or drop jobs, or a `gpuslots run`",
        "They are not retried, what depends on them is skipped, and all else goes on.",
    )
    cancel.add_argument("--all", action="store_true", help="All jobs of this directory and below.")
    requeue = add(
        "requeue", "stop a job and start it again, or run an ended submitted job again", "It spends no retry."
    )
    clean = add(
        "clean",
        "forget the submitted jobs that have ended, with their logs",
        "With no JOB, it means all of this directory and below. It deletes no file that you have named.",
    )
    clean.add_argument("--older-than", metavar="TIME", help="Only those that ended this long ago, like 30d.")
    clean.add_argument("--dry-run", action="store_true", help="Say what would go, and remove nothing.")
    for parser in (logs, requeue, clean):
        parser.add_argument(
            "--failed", action="store_true", help="The submitted jobs that failed or were interrupted."
        )
    add("prioritize", "move jobs, and what they need, to the front of their run")
    limit = add(
        "limit",
        "change how many GPUs a run may hold",
        "Running jobs finish. It means the run of this directory, or else your only run, or else your queue.",
        takes_job=False,
    )
    limit.add_argument("gpus", metavar="N|all", help="0 pauses its GPU work, and all lifts the limit.")


def _report(commands: Any) -> None:
    report = _command(
        commands,
        "report",
        "show where the last run's time went, or how a result was made",
        "Run it in the directory of a workflow, a batch or submitted jobs. It needs no GPU.",
    )
    report.add_argument(
        "job",
        metavar="FILE|JOB",
        nargs="*",
        help="Tell how this output was made, or this job by its id or label.",
    )
    form = report.add_mutually_exclusive_group()
    _json(form)
    form.add_argument("--html", metavar="FILE", help="Write one self-contained page with a timeline.")
    form.add_argument("--csv", action="store_true", help="Print a row for each job, for a spreadsheet.")
    form.add_argument(
        "--slurm-profile", action="store_true", help="Print a profile that runs this workflow under Slurm."
    )
    report.add_argument("--failed", action="store_true", help="Show why jobs failed, with their last lines.")
    report.add_argument("--by", metavar="WILDCARD", help="Show the figures for each value of this wildcard.")
    report.add_argument("--runs", action="store_true", help="List the runs in this directory.")
    report.add_argument("--run", metavar="N", help="Show that run, by its number or id. Default: the last.")


def _for_admins(commands: Any) -> None:
    usage = _command(
        commands, "usage", "sum GPU-hours by user", "It needs usage-dir in the machine's settings file."
    )
    usage.add_argument(
        "--since",
        metavar="TIME",
        default="30d",
        help="A time (like 7d), a date (2026-01-31) or all. Default: 30d.",
    )
    _json(usage)
    doctor = _command(
        commands,
        "doctor",
        "check that gpuslots works on this machine",
        "It tries each idle GPU for a moment, and exits with 1 if a check fails.",
    )
    _json(doctor)


def _add_settings(parser: argparse.ArgumentParser, command: str) -> None:
    for name, setting in flags_of(command).items():
        flag = Terms.COMMAND.flag(name)
        if setting.metavar:
            parser.add_argument(flag, metavar=setting.metavar, help=setting.help)
        else:
            parser.add_argument(flag, action="store_true", help=setting.help)
