"""What every recipe makes: named jobs, each with a shell command and a log."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..model.errors import Refusal
from ..model.text import plain
from ..processes.ranks import filled
from .config import Config
from .script_checks import check_choice_of_gpu

# `activate` needs a function that only an interactive shell has. This gets it when it is first called.
_HOOKS = {
    "conda": '"${CONDA_EXE:-conda}" shell.bash hook',
    "mamba": '"${MAMBA_EXE:-mamba}" shell hook -s bash',
    "micromamba": '"${MAMBA_EXE:-micromamba}" shell hook -s bash',
}
_ACTIVATE = re.compile(rf"\b({'|'.join(_HOOKS)}) +(?:de)?activate\b")


class RecipeJob(NamedTuple):
    command: str  # in bash
    shown: str  # as its user would know it
    setup: str  # what comes before the prologue
    public: Mapping[str, str]  # the wildcards that colleagues may see
    log_name: str

    def script(self, prologue: str) -> str:
        """For a bash that has -e and pipefail."""
        hooks = "".join(
            f'{tool}() {{ unset -f {tool}; eval "$({_HOOKS[tool]})"; {tool} "$@"; }}\n'
            for tool in set(_ACTIVATE.findall(f"{prologue}\n{self.command}"))
        )
        # Scripts such as conda's `activate` read unset variables.
        before = f"set +u\n{prologue}\n" if prologue else ""
        return f"{self.setup}{hooks}{before}{self.command}"


class _Untracked:
    """Text that Snakemake puts into a command but does not record, so a change in it reruns nothing."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class Recipe:
    """Snakefiles use its methods, and `outdir`, `gpus` and `threads`. The other attributes are ours."""

    def __init__(self, config: Config, gpus: int | None = None, program: list[str] | None = None) -> None:
        self.program = program or config.words("command", "python train.py")
        self.prologue = config.text("prologue")
        self.jobs: dict[str, RecipeJob] = {}
        self.settings: dict[str, dict[str, str]] = {}  # by name
        self.outdir = _folder(config, "outdir", "results")
        self.logdir = _folder(config, "logdir", f"{self.outdir}/logs")
        self.gpus = config.number("gpus", 1, least=0) if gpus is None else gpus
        self.threads = config.number("threads", 1)
        self.fills = config.is_on("fill")
        self.extra: list[str] = []  # arguments that follow each job's own
        if self.gpus:
            check_choice_of_gpu(self.prologue, "the prologue")
            check_choice_of_gpu(shlex.join(self.program), "the command")

    @property
    def names(self) -> list[str]:
        return list(self.jobs)

    def paths(self, pattern: str, names: Iterable[str] | None = None) -> list[str]:
        """Unlike `expand`, this leaves braces in names alone."""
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
        return _Untracked(f"{logging}\n{self.jobs[wildcards.name].script(self.prologue)}")

    def signature(self, wildcards: Any) -> str:
        """A rule lists this among its params, to run its jobs again when the command changes."""
        return shlex.join([*self.program, *self.extra]) + (" (filled)" if self.fills else "")

    def wildcards(self, name: str) -> dict[str, str]:
        """What a batch calls a job, so that gpuslots can learn, and its user steer, by each setting."""
        return self.settings.get(name, {"name": name})

    def shown(self, name: str) -> str:
        """The job as its user would know it."""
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
        """`fields` replace their names in braces in the program."""
        command = shlex.join([*launcher, *filled(self.program, **fields), *arguments, *self.extra])
        self.jobs[name] = RecipeJob(command, shown or command, setup, {"name": name}, name)


def _folder(config: Config, key: str, default: str) -> str:
    path = os.path.normpath(os.path.expanduser(config.text(key) or default))
    if {"{", "}"} & set(path):
        raise Refusal(f"{key} '{plain(path)}' has a brace, which Snakemake reads as a wildcard. Rename it.")
    return path
