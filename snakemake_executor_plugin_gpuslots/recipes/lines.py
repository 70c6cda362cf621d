"""Reads a file of commands, for a batch or for commands.smk. Each line is a job."""

import os
import re
import signal
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..model.arguments import among, options_of, telling
from ..model.digests import digest
from ..model.errors import Refusal
from ..processes.escapes import TOKEN, WORD
from . import shell
from .adopter import MARKING
from .config import Config, refusing_plainly, require_few, require_passable
from .recipe import Recipe, RecipeJob
from .script_checks import Checks, Numbered, check_comment

_SETS_OPTIONS = re.compile(r"set((\s+[-+][a-zA-Z]+|(?<=o)\s+[a-z]+)+)\s*;?\s*(#.*)?")
_SHEBANG = re.compile(r"#!\S*sh\s+(-[euxv]+)")
_SCRIPT = re.compile(r"[\w-]+\.(py|sh|R|jl)", re.ASCII)
_NUMERIC_OPTION = re.compile(
    r"\s(?:--?|(?=[\w.]+=))([A-Za-z][\w.-]{0,19})[= ](-?[0-9]{1,4}(?:\.[0-9]{1,6})?(?:e-?[0-9])?)(?!\S)",
    re.ASCII,
)
_WORD = re.compile(r"""(?:[^\s'";&|<>]+|"[^"]*"|'[^']*')+""")
_REDIRECTION_OR_COMMENT = re.compile(r"\s[0-9&]?>+&?\s*\S+|\s\|&?\s*tee\s[^;&|]*|\s#.*")
_ASSIGNMENT = re.compile(rf"(?<![^\s;&|(])\w+\+?={WORD}")
_OURS = ("program", "id")  # We name these wildcards ourselves, so no option may.

_NO_INPUT = "exec < /dev/null\n"
_BACKGROUND = Path(__file__).with_name("background.sh").read_text()
_MAY_NEED_BACKGROUND = re.compile(r"(?<![&|<>])&(?![&>])|\bwait\b")
_SENDS_KILL = re.compile(r"kill(all)? +-(s +)?(9|(SIG)?KILL)\b")


def read_lines(values: Mapping[str, object]) -> Recipe:
    config = Config(values, "commands")
    recipe = Recipe(config, program=["bash", "-c"])
    recipe.adopts_orphans = not config.is_batch  # A batch's supervisor does that for it.
    path, text = config.file("commands", "cmds.txt")
    numbered = list(_lines(text))
    commands, shell_options = _without_shell_options(numbered)
    if not commands:
        raise Refusal(f"{path} holds no command. Write one on each line, like: python train.py --seed 1")
    require_few(len(commands), path)
    for number, line in commands:
        require_passable([line], f"{path}, line {number}")
    for comment in (line for line in numbered if line.text.startswith("#")):
        check_comment(comment, commands, path)
    Checks(path, commands, config).run()
    _add_jobs(recipe, commands, shell_options, dict(_lines(text, continues_comments=True)))
    return recipe


command_lines = refusing_plainly(read_lines)


def _lines(text: str, continues_comments: bool = False) -> Iterator[Numbered]:
    """Split the text into lines. As in a script, a backslash at its end continues a line, but no comment."""
    parts: list[str] = []
    for number, line in enumerate([*re.split(r"\r\n|\r|\n", text), ""], 1):
        line = line.rstrip(" \t")
        is_comment = not parts and line.lstrip().startswith("#")
        if not is_comment and (len(line) - len(line.rstrip("\\"))) % 2:
            line = line[:-1]
            if continues_comments or not _has_comment("".join([*parts, line])):
                parts.append(line)
                continue
        if whole := "".join([*parts, line]).strip():
            yield Numbered(number - len(parts), whole)
        parts = []


def _has_comment(text: str) -> bool:
    """The closing quotes make a # inside a quote that is still open a part of its word."""
    return "#" in text and all(
        any(token.startswith("#") for token in TOKEN.findall(text + quote)) for quote in "'\""
    )


def _without_shell_options(lines: list[Numbered]) -> tuple[list[Numbered], list[str]]:
    """Return the commands, and for each the options that the file has set by then, as with `set +e`."""
    commands = []
    options = []
    so_far = "set -e +u -o pipefail\n"
    for line in lines:
        if found := _SETS_OPTIONS.fullmatch(line.text) or _SHEBANG.match(line.text):
            setting = f"set {found[1].strip()}\n"
            so_far = so_far.replace(f"\n{setting}", "\n") + setting
        elif not line.text.startswith("#"):
            commands.append(line)
            options.append(so_far)
    return commands, options


def _add_jobs(
    recipe: Recipe, lines: Sequence[Numbered], shell_options: Sequence[str], former: Mapping[int, str]
) -> None:
    """`former` has the lines as version 0.3 read them, which let a backslash continue a comment."""
    programs = [_program(_ASSIGNMENT.sub("", line)) for _, line in lines]
    options = [_options(line, program) for (_, line), program in zip(lines, programs, strict=True)]
    tell_apart = dict.fromkeys(telling(options))
    seen = Counter[str]()
    for (number, line), program, own, setting in zip(lines, programs, options, shell_options, strict=True):
        stored = former.get(number, line)  # A job that finished under its former name keeps that name.
        if stored != line and not os.path.exists(f"{recipe.outdir}/done/{_stem(stored)}-{digest(stored)}"):
            stored = line
        seen[stored] += 1
        key = digest(stored) + (f"-{seen[stored]}" if seen[stored] > 1 else "")
        name = f"{_stem(stored)}-{key}"
        numbers = _small_numbers(line)
        telling_options = {
            option: value for option, value in among(own, tell_apart).items() if option not in _OURS
        }
        settings = numbers | telling_options
        label = _readable(program, settings if recipe.has_private_logs else numbers)
        log_name = f"{re.sub(r'[^A-Za-z0-9.,=_-]+', '_', label)[:120]}-{key}"
        setup, command = _in_bash(line, recipe.adopts_orphans)
        public = {"program": program, **numbers, "id": key}
        recipe.jobs[name] = RecipeJob(setting + command, line, line, setup, public, log_name)
        recipe.settings[name] = public if settings == numbers else {"program": program, **settings, "id": key}


def _in_bash(line: str, is_rule: bool) -> tuple[str, str]:
    """Return what runs before the prologue and what runs after it."""
    marking = MARKING if is_rule else ""
    if not _MAY_NEED_BACKGROUND.search(line):
        return _NO_INPUT, marking + line
    watched = shell.after_each_start(line, "_gpuslots_started")
    jobs = "all" if is_rule else "ended"  # A batch's supervisor sees to the jobs that still run.
    pardoned = 128 + signal.SIGKILL if _SENDS_KILL.search(line) else 0
    return _NO_INPUT + _BACKGROUND, f"{marking}{watched}\n_gpuslots_end {jobs} {pardoned}"


def _stem(line: str) -> str:
    """Folders store a job under this and its digest. Any change would make finished jobs run again."""
    return _readable(_program(line), _small_numbers(line))[:50]


def _readable(program: str, options: Mapping[str, str]) -> str:
    return ",".join([program, *map("=".join, options.items())])


def _program(line: str) -> str:
    words = [word.rpartition("/")[2] for word in line[:1000].split() if "=" not in word]
    script = next(filter(_SCRIPT.fullmatch, words), None)
    return (script or re.sub(r"[^A-Za-z0-9_]", "", next(iter(words), "")))[:30] or "job"


def _small_numbers(line: str) -> dict[str, str]:
    """Return the options that colleagues may see. Any other may be a secret."""
    return dict([pair for pair in _NUMERIC_OPTION.findall(line[:1000]) if pair[0] not in _OURS][:6])


def _options(line: str, program: str) -> dict[str, str]:
    words = _WORD.findall(_REDIRECTION_OR_COMMENT.sub("", line))
    return options_of((word.replace('"', "").replace("'", "") for word in words), program)
