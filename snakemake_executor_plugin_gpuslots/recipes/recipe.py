"""What every recipe makes: named jobs, each with a shell command and a log."""

import os
import shlex
from collections.abc import Iterable
from typing import Any

from ..jobs.ranks import filled
from ..model.errors import Refusal
from ..model.text import plain
from .config import Config


class _Untracked:
    """Text that Snakemake puts into a command but does not record, so a change in it reruns nothing."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class Recipe:
    def __init__(self, config: Config, gpus: int | None = None, program: list[str] | None = None) -> None:
        self._program = program or config.words("command", "python train.py")
        self._prologue = config.text("prologue")
        self._jobs: dict[str, tuple[list[str], str, str]] = {}
        self.settings: dict[str, dict[str, str]] = {}  # by name
        self.is_batch = config.has("batch")
        self.outdir = _folder(config, "outdir", "results")
        self._logdir = _folder(config, "logdir", f"{self.outdir}/logs")
        self.gpus = config.number("gpus", 1, least=0) if gpus is None else gpus
        self.threads = config.number("threads", 1)
        self.extra: list[str] = []  # arguments that follow each job's own

    @property
    def names(self) -> list[str]:
        return list(self._jobs)

    def paths(self, pattern: str, names: Iterable[str] | None = None) -> list[str]:
        """Unlike `expand`, this leaves braces in names alone."""
        before, _, after = pattern.partition("{name}")
        return [
            os.path.normpath(f"{self.outdir}/{before}{name}{after}")
            for name in (self._jobs if names is None else names)
        ]

    def path(self, pattern: str) -> str:
        return self.paths(pattern, ["{name}"])[0]

    @property
    def log(self) -> str:
        return os.path.normpath(f"{self._logdir}/{{name}}.log")

    def command(self, wildcards: Any) -> object:
        words, setup, _ = self._jobs[wildcards.name]
        log = self.log.replace("{name}", wildcards.name)
        # Scripts such as conda's `activate` read unset variables.
        prologue = f"set +u\n{self._prologue}\n" if self._prologue else ""
        return _Untracked(f"exec > {shlex.quote(log)} 2>&1\n{setup}{prologue}{shlex.join(words)}")

    def signature(self, wildcards: Any) -> str:
        """A rule lists this among its params, to run its jobs again when the command changes."""
        return shlex.join([*self._program, *self.extra])

    def wildcards(self, name: str) -> dict[str, str]:
        """What a batch calls a job, so that gpuslots can learn, and its user steer, by each setting."""
        return self.settings.get(name, {"name": name})

    def shown(self, name: str) -> str:
        """The job as its user would know it."""
        words, _, shown = self._jobs[name]
        return shown or shlex.join(words)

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
        self._jobs[name] = (
            [*launcher, *filled(self._program, **fields), *arguments, *self.extra],
            setup,
            shown,
        )


def _folder(config: Config, key: str, default: str) -> str:
    path = os.path.normpath(os.path.expanduser(config.text(key) or default))
    if {"{", "}"} & set(path):
        raise Refusal(f"{key} '{plain(path)}' has a brace, which Snakemake reads as a wildcard. Rename it.")
    return path
