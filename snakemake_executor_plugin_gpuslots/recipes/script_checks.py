"""Tells a list of independent commands from a script, which we would run wrongly."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from ..model.errors import Refusal
from ..model.text import shortened
from . import shell
from .config import Config

_ARRAY = re.compile(r"#\s*(SBATCH\s.*(--array|-a ?[0-9])|PBS\s+-[Jt]\b|\$\s+-t\b|BSUB\s+-J.*\[)")
_TASK_IDS = {"SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID", "SGE_TASK_ID", "LSB_JOBINDEX"}
_NUMBER = re.compile(r"(?<!=-)[0-9]+")  # but -1 may mean no GPU
_LOOKED_AT = 200  # lines after a fault, for a command to show the fix on
_SHOWN = 300  # characters of a command


class Numbered(NamedTuple):
    number: int
    text: str


def check_comment(comment: Numbered, lines: Sequence[Numbered], path: str) -> None:
    if _ARRAY.match(comment.text):
        _refuse_array(f"{path}, line {comment.number}", _example(lines, 0))


def check_choice_of_gpu(code: str, what: str) -> None:
    if variable := shell.read(code).chooses_gpu:
        raise Refusal(
            f"{what} sets {variable}, which would send jobs to GPUs that are not theirs. Take that out."
        )


class Checks:
    """Goes through a file's lines in order. Each refusal shows the fix on one of the file's own commands."""

    def __init__(self, path: str, lines: Sequence[Numbered], config: Config) -> None:
        self._path = path
        self._lines = lines
        self._config = config
        self._given = set(os.environ)  # variables
        if prologue := config.text("prologue"):
            self._given |= shell.read(prologue).assigns
        self._set_up: Numbered | None = None  # the first line that only sets up a shell
        self._assigned: dict[str, Numbered] = {}  # by earlier lines
        self._assigned_alone: set[str] = set()  # by lines that do nothing else
        self._folders: dict[str, Numbered] = {}  # that earlier lines make
        self._makes_folders = False  # also those that are there already

    def run(self) -> None:
        passed: set[str] = set()  # a sweep's lines differ mostly in numbers, and parsing takes long
        for index, numbered in enumerate(self._lines):
            shape = _NUMBER.sub("0", numbered.text)
            if shape in passed and self._are_independent_so_far():
                continue
            passed.add(shape)
            line = shell.read(numbered.text)
            self._check_alone(line, index)
            self._check_against_earlier(line, index)
            self._remember(line, numbered)

    def _are_independent_so_far(self) -> bool:
        return not (self._assigned or self._set_up or self._makes_folders)

    def _check_alone(self, line: shell.Effects, index: int) -> None:
        if not line.is_whole:
            self._as_script(index, "is no whole command: a loop, an `if` or a quote must fit on one line")
        if line.chooses_gpu:
            raise Refusal(
                f"{self._where(index)} sets {line.chooses_gpu}, which would send it to a GPU that is not its "
                f"own. Take that out, since each line gets a GPU:\n    {_example(self._lines, index)}"
            )
        if line.leaves_running:
            raise Refusal(
                f"{self._where(index)} leaves a command in the background, where it would lose its GPU at "
                f"once. Lines run side by side anyway, so write:\n    {_example(self._lines, index)}"
            )
        if line.waits_for_others:
            self._as_script(index, "waits for other lines, but each has a shell of its own", about=0)
        if (line.reads & _TASK_IDS) - line.assigns - self._given:
            _refuse_array(self._where(index), _example(self._lines, index))

    def _check_against_earlier(self, line: shell.Effects, index: int) -> None:
        text = self._lines[index].text
        for name in sorted((line.reads & self._assigned.keys()) - line.assigns):
            if name not in self._given or name in self._assigned_alone:
                self._refuse_set_up(self._assigned[name], index, f"sets {name}, which")
        if self._set_up and line.work:
            self._refuse_set_up(self._set_up, index, "sets up a shell, which")
        for folder, maker in self._folders.items():
            if line.programs != ["mkdir"] and re.search(rf"(?<![\w/.-]){re.escape(folder)}(/|\s|$)", text):
                self._refuse_set_up(maker, index, "makes a folder, which")

    def _remember(self, line: shell.Effects, numbered: Numbered) -> None:
        self._assigned |= dict.fromkeys(line.assigns, numbered)
        if not line.work:
            self._assigned_alone |= line.assigns
            changes_exported = not line.assigns.isdisjoint(os.environ)
            if not self._set_up and (line.sets_up or changes_exported):
                self._set_up = numbered
        elif line.programs == ["mkdir"] and len(self._folders) < _LOOKED_AT:
            self._makes_folders = True
            folders = (word.strip("'\"/") for word in line.work[0].split()[1:] if not word.startswith("-"))
            self._folders |= {folder: numbered for folder in folders if folder and not os.path.isdir(folder)}

    def _where(self, index: int) -> str:
        return f"{self._path}, line {self._lines[index].number}"

    def _refuse_set_up(self, earlier: Numbered, index: int, deed: str) -> NoReturn:
        prologue = self._config.asking("prologue", shortened(earlier.text, _SHOWN))
        raise Refusal(
            f"{self._path}, line {earlier.number} {deed} line {self._lines[index].number} may rely on. But "
            f"each line has a shell of its own, and all start at once. Take it out and add {prologue}, or "
            f"{_with_submit(_example(self._lines, index), self._path)}"
        )

    def _as_script(self, index: int, problem: str, about: int | None = None) -> NoReturn:
        example = _example(self._lines, index if about is None else about)
        raise Refusal(
            f"{self._where(index)} {problem}. If the file is a script, {_with_submit(example, self._path)}"
        )


def _refuse_array(where: str, example: str) -> NoReturn:
    variable = next((name for name in sorted(_TASK_IDS) if name in example), "SLURM_ARRAY_TASK_ID")
    raise Refusal(
        f"{where} is for a job array, which would run once and with no task id. Submit each task instead:\n"
        f"    for task in 1 2 3; do\n"
        f"        export {variable}=$task\n"
        f"        gpuslots submit {example}\n"
        f"    done"
    )


def _with_submit(example: str, path: str) -> str:
    return (
        f"put `gpuslots submit` before each long command, and run `bash {shlex.quote(path)}`:\n"
        f"    gpuslots submit {example}\n"
        "Write `gpuslots wait` where it must wait for them."
    )


def _example(lines: Sequence[Numbered], start: int) -> str:
    """The command that probably does the work, without its choice of GPU."""
    near = [*lines[start : start + _LOOKED_AT], *lines[: min(start, _LOOKED_AT)]]
    for _, text in near:
        inner = re.sub(r"^(.*;\s*)?(do|then|else)\s+", "", text)
        line = shell.read(inner)
        chores = ("mkdir", "wait", "sleep", "disown")
        work = [own for own, name in zip(line.work, line.programs, strict=False) if name not in chores]
        if line.is_whole and work:
            bare = re.sub(r"^(nohup |env |\w*_VISIBLE_\w*=\S* +)+", "", max(work, key=len))
            return shortened(f"env {bare}" if re.match(r"\w+=", bare) else bare, _SHOWN)
    return "python train.py"
