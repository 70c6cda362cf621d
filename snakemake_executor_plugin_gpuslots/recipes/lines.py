"""commands.smk: one job for each line of a file."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ..model.arguments import among, options_of, telling
from ..model.errors import Refusal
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
_OURS = ("program", "id")  # wildcards


def read_lines(values: Mapping[str, object]) -> Recipe:
    config = Config(values, "commands")
    recipe = Recipe(config, program=["bash", "-c"])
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
    _add_jobs(recipe, [line for _, line in commands], shell_options)
    return recipe


command_lines = refusing_plainly(read_lines)


def _lines(text: str) -> Iterator[Numbered]:
    """As in a script, a backslash at its end continues a line."""
    parts: list[str] = []
    for number, line in enumerate([*re.split(r"\r\n|\r|\n", text), ""], 1):
        line = line.rstrip(" \t")
        is_comment = not parts and line.lstrip().startswith("#")
        if not is_comment and (len(line) - len(line.rstrip("\\"))) % 2:
            parts.append(line[:-1])
            continue
        if whole := "".join([*parts, line]).strip():
            yield Numbered(number - len(parts), whole)
        parts = []


def _without_shell_options(lines: list[Numbered]) -> tuple[list[Numbered], list[str]]:
    """The commands, and for each the options that the file has set by then, as with `set -e`."""
    commands = []
    options = []
    so_far = "set +eu -o pipefail\n"
    for line in lines:
        if found := _SETS_OPTIONS.fullmatch(line.text) or _SHEBANG.match(line.text):
            setting = f"set {found[1].strip()}\n"
            so_far = so_far.replace(f"\n{setting}", "\n") + setting
        elif not line.text.startswith("#"):
            commands.append(line)
            options.append(so_far)
    return commands, options


def _add_jobs(recipe: Recipe, lines: Sequence[str], shell_options: Sequence[str]) -> None:
    programs = list(map(_program, lines))
    options = list(map(_options, lines, programs))
    tell_apart = dict.fromkeys(telling(options))
    seen = Counter[str]()
    for line, program, own, setup in zip(lines, programs, options, shell_options, strict=True):
        seen[line] += 1
        key = hashlib.sha256(line.encode()).hexdigest()[:10] + (f"-{seen[line]}" if seen[line] > 1 else "")
        numbers = _small_numbers(line)
        settings = numbers | {
            name: value for name, value in among(own, tell_apart).items() if name not in _OURS
        }
        name = f"{_readable(program, numbers)[:50]}-{key}"  # it depends on this line alone
        log_name = name
        if settings != numbers:
            log_name = f"{re.sub(r'[^A-Za-z0-9.,=_-]+', '_', _readable(program, settings))[:120]}-{key}"
        public = {"program": program, **numbers, "id": key}
        recipe.jobs[name] = RecipeJob(setup + line, line, "exec < /dev/null\n", public, log_name)
        recipe.settings[name] = public if settings == numbers else {"program": program, **settings, "id": key}


def _readable(program: str, options: Mapping[str, str]) -> str:
    return ",".join([program, *map("=".join, options.items())])


def _program(line: str) -> str:
    """A part of a job's name, so it must stay as it is. So must `_small_numbers`."""
    words = [word.rpartition("/")[2] for word in line[:1000].split() if "=" not in word]
    script = next(filter(_SCRIPT.fullmatch, words), None)
    return (script or re.sub(r"[^A-Za-z0-9_]", "", next(iter(words), "")))[:30] or "job"


def _small_numbers(line: str) -> dict[str, str]:
    """Colleagues see these. Other options may be secret."""
    return dict([pair for pair in _NUMERIC_OPTION.findall(line[:1000]) if pair[0] not in _OURS][:6])


def _options(line: str, program: str) -> dict[str, str]:
    words = _WORD.findall(_REDIRECTION_OR_COMMENT.sub("", line))
    return options_of((word.replace('"', "").replace("'", "") for word in words), program)
