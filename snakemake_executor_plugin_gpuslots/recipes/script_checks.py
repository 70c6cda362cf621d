"""Tells a list of independent commands from a script, which we would run wrongly."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from ..model.errors import Refusal
from ..model.text import shortened
from ..processes.escapes import check_choice_of_gpu, check_handover
from . import shell
from .config import Config

_ARRAY = re.compile(r"#(SBATCH\s([^#]*\s)?(--array|-a ?[0-9])|PBS\s+-[Jt]\b|\$\s+-t\b|BSUB\s+-J\s*\S*\[)")
_TASK_IDS = {"SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID", "SGE_TASK_ID", "LSB_JOBINDEX"}
_NUMBER = re.compile(r"(?<!=-)[0-9]+")  # It leaves out -1, which may mean no GPU.
_MAY_START_A_JOB = re.compile(r"(?<![&|<>])&(?![&>])|\b(coproc|source) |(^|\s)\. |<\(|>\(")
_LOOKED_AT = 200  # We search this many lines for a command on which to show a fix.
_SHOWN = 300  # A message shows this many characters of a command.


class Numbered(NamedTuple):
    number: int
    text: str


def check_comment(comment: Numbered, lines: Sequence[Numbered], path: str) -> None:
    if _ARRAY.match(comment.text):
        _refuse_array(f"{path}, line {comment.number}", _example(lines, 0))


class Checks:
    """Goes through a file's lines in order. Each refusal shows the fix on one of the file's own commands."""

    def __init__(self, path: str, lines: Sequence[Numbered], config: Config) -> None:
        self._path = path
        self._lines = lines
        self._config = config
        # These variables are there when a line starts.
        self._given = set(os.environ) | shell.read(config.text("prologue")).assigns
        self._set_up: Numbered | None = None  # This is the first line that sets up a shell for others.
        self._set_up_has_work = False
        self._assigned: dict[str, Numbered] = {}  # Earlier lines set these variables.
        self._assigned_alone: set[str] = set()  # The lines that set these are no jobs.
        self._folders: dict[str, Numbered] = {}  # Earlier lines make these folders, which are not there yet.
        self._makes_folders = False

    def run(self) -> None:
        passed: set[str] = set()  # A sweep's lines differ mostly in numbers, and parsing takes long.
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
        text = self._lines[index].text
        check_choice_of_gpu(text, self._where(index))
        check_handover(text, self._where(index))
        needs_a_job = "wait" in line.programs or re.search(r"(=|kill .*)\$!", text)
        if needs_a_job and not _MAY_START_A_JOB.search(text):
            self._as_script(index, "waits for other lines, but each has a shell of its own", about=0)
        if (line.reads & _TASK_IDS) - self._given:
            _refuse_array(self._where(index), _example(self._lines, index))

    def _check_against_earlier(self, line: shell.Effects, index: int) -> None:
        text = self._lines[index].text
        for name in sorted(line.reads & self._assigned.keys()):
            if name in self._assigned_alone or name not in self._given | line.assigns:
                self._refuse_set_up(self._assigned[name], index, f"sets {name}, which")
        # Lines such as `cd a && git pull` and `cd b && git pull` each set up their own shell.
        is_alike = self._set_up_has_work and line.leaves_set_up
        if self._set_up and line.work and not is_alike:
            self._refuse_set_up(self._set_up, index, "sets up a shell, which")
        for folder, maker in self._folders.items():
            if line.programs != ["mkdir"] and re.search(rf"(?<![\w/.-]){re.escape(folder)}(/|\s|$)", text):
                self._refuse_set_up(maker, index, "makes a folder, which")

    def _remember(self, line: shell.Effects, numbered: Numbered) -> None:
        self._assigned |= dict.fromkeys(line.assigns, numbered)
        if not line.is_job:
            self._assigned_alone |= line.assigns
        changes_exported = not line.is_job and not line.assigns.isdisjoint(os.environ)
        if not self._set_up and (line.leaves_set_up or changes_exported):
            self._set_up = numbered
            self._set_up_has_work = bool(line.work)
        if line.programs == ["mkdir"] and len(self._folders) < _LOOKED_AT:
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
    """Find the command that probably does the work, and return it without its choice of GPU."""
    near = [*lines[start : start + _LOOKED_AT], *lines[: min(start, _LOOKED_AT)]]
    for _, text in near:
        inner = re.sub(r"^(.*;\s*)?(do|then|else)\s+", "", text)
        line = shell.read(inner)
        chores = ("mkdir", "wait", "sleep", "disown")
        work = [own for own, name in zip(line.work, line.programs, strict=False) if name not in chores]
        if line.is_whole and line.is_job and work:
            bare = re.sub(r"^(nohup |env |\w*_VISIBLE_\w*=\S* +)+", "", max(work, key=len))
            return shortened(f"env {bare}" if re.match(r"\w+=", bare) else bare, _SHOWN)
    return "python train.py"
