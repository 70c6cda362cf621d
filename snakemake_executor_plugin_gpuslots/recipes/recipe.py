"""Every recipe makes named jobs, each with a shell command and a log."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..model.errors import Refusal
from ..model.text import plain
from ..processes.escapes import check_choice_of_gpu, check_command
from ..processes.ranks import filled
from . import adopter, shell
from .config import Config

# `activate` needs a function that only an interactive shell has. We load it when it is first called.
_HOOKS = {
    "conda": '"${CONDA_EXE:-conda}" shell.bash hook',
    "mamba": '"${MAMBA_EXE:-mamba}" shell hook -s bash',
    "micromamba": '"${MAMBA_EXE:-micromamba}" shell hook -s bash',
}
_ACTIVATE = re.compile(rf"\b({'|'.join(_HOOKS)}) +(?:de)?activate\b")


class Work(NamedTuple):
    """What a job does. A finished job counts as done only for the same work."""

    arguments: str  # This is what it runs, without its prologue, our helpers and the place of its result.
    variables: frozenset[str]  # It or its prologue reads these variables without having set them.


class RecipeJob(NamedTuple):
    command: str  # This bash code runs after the prologue.
    shown: str  # Its user knows it by this command.
    arguments: str  # See `Work`.
    setup: str  # This bash code runs before the prologue.
    public: Mapping[str, str]  # Colleagues may see these wildcards.
    log_name: str

    def script(self, prologue: str) -> str:
        """Return the job's code, for a bash that has -e and pipefail."""
        hooks = "".join(
            f'{tool}() {{ unset -f {tool}; eval "$({_HOOKS[tool]})"; {tool} "$@"; }}\n'
            for tool in set(_ACTIVATE.findall(f"{prologue}\n{self.command}"))
        )
        # Scripts such as conda's `activate` read unset variables.
        before = f"set +u\n{shell.strict_prologue(prologue)}\n" if prologue else ""
        return f"{self.setup}{hooks}{before}{self.command}"


class _Untracked:
    """Snakemake puts this text into a command but does not record it, so a change in it reruns nothing."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class Recipe:
    """The jobs of a file. Snakefiles use its methods, `outdir`, `gpus` and `threads`. The rest is ours."""

    def __init__(self, config: Config, gpus: int | None = None, program: list[str] | None = None) -> None:
        self.program = program or config.words("command", "python train.py")
        self.prologue = config.text("prologue")
        self._prologue_effects = shell.read(self.prologue)
        self.jobs: dict[str, RecipeJob] = {}
        self.settings: dict[str, dict[str, str]] = {}  # It has the wildcards of each job, by its name.
        self.outdir = _folder(config, "outdir", "results")
        self.logdir = _folder(config, "logdir", f"{self.outdir}/logs")
        # Only where nobody else can list the logs may their names hold arguments, which may be secret.
        self.has_private_logs = not config.has("logdir") and not _is_open_to_others(self.logdir)
        self.adopts_orphans = False
        self.gpus = config.number("gpus", 1, least=0) if gpus is None else gpus
        self.threads = config.number("threads", 1)
        self.fills = config.is_on("fill")
        self.extra: list[str] = []  # These arguments follow each job's own.
        if self.gpus:
            check_choice_of_gpu(self.prologue, "the prologue")
            check_command(self.program)

    @property
    def names(self) -> list[str]:
        return list(self.jobs)

    def paths(self, pattern: str, names: Iterable[str] | None = None) -> list[str]:
        """Return a path in outdir for each job. Unlike `expand`, this leaves braces in names alone."""
        before, _, after = pattern.partition("{name}")
        return [
            os.path.normpath(f"{self.outdir}/{before}{name}{after}")
            for name in (self.jobs if names is None else names)
        ]

    def path(self, pattern: str) -> str:
        return self.paths(pattern, ["{name}"])[0]

    @property
    def log(self) -> str:
        return os.path.normpath(f"{self.logdir}/{{name}}.log")

    def command(self, wildcards: Any) -> object:
        log = self.log.replace("{name}", wildcards.name)
        logging = f'export PYTHONUNBUFFERED="${{PYTHONUNBUFFERED-1}}"; exec > {shlex.quote(log)} 2>&1'
        script = self.jobs[wildcards.name].script(self.prologue)
        return _Untracked(f"{logging}\n{_under_adopter(script) if self.adopts_orphans else script}")

    def work_of(self, name: str) -> Work:
        arguments = self.jobs[name].arguments
        prologue = self._prologue_effects
        return Work(
            arguments, frozenset(prologue.reads | (shell.variables_read(arguments) - prologue.assigns))
        )

    def signature(self, wildcards: Any) -> str:
        """A rule lists this among its params, to run its jobs again when the command changes."""
        return shlex.join([*self.program, *self.extra]) + (" (filled)" if self.fills else "")

    def wildcards(self, name: str) -> dict[str, str]:
        """Return the job's settings. A batch learns by them, and its user steers by them."""
        return self.settings.get(name, {"name": name})

    def shown(self, name: str) -> str:
        """Return the job's command as its user knows it."""
        return self.jobs[name].shown

    def add(
        self,
        name: str,
        arguments: Iterable[str] = (),
        launcher: Iterable[str] = (),
        setup: str = "",
        shown: str = "",
        **fields: object,
    ) -> None:
        """Add a job. Each of `fields` replaces its name where the program has that in braces."""
        command = shlex.join([*launcher, *filled(self.program, **fields), *arguments, *self.extra])
        self.jobs[name] = RecipeJob(command, shown or command, command, setup, {"name": name}, name)


def _under_adopter(script: str) -> str:
    """Leave the script unquoted, since a batch looks for its prologue in Snakemake's record of it."""
    python = shlex.quote(sys.executable)
    return (
        f"read -rd '' script <<'END_OF_GPUSLOTS_SCRIPT' || true\n{script}\nEND_OF_GPUSLOTS_SCRIPT\n"
        f'[ ! -x {python} ] || exec {python} -P {shlex.quote(adopter.__file__)} "$script"\n'
        'eval "$script"'  # A rule's container may lack our Python.
    )


def _is_open_to_others(folder: str) -> bool:
    return os.path.isdir(folder) and bool(os.stat(folder).st_mode & 0o044)


def _folder(config: Config, key: str, default: str) -> str:
    path = os.path.normpath(os.path.expanduser(config.text(key) or default))
    if {"{", "}"} & set(path):
        raise Refusal(f"{key} '{plain(path)}' has a brace, which Snakemake reads as a wildcard. Rename it.")
    return path
