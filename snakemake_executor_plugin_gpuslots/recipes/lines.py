"""commands.smk: one job for each line of a file."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from ..gpus.machine import CHOOSING_VARIABLES
from ..model.errors import Refusal
from .config import Config, messages, refusing_plainly, require_few, require_passable
from .recipe import Recipe

_ASSIGNMENTS = r"(?:(?:export|env)\s+)?(?:\w+=\S*\s+)*"
_CHOOSES_GPU = re.compile(rf"(?:^|[;&|]\s*){_ASSIGNMENTS}({'|'.join(CHOOSING_VARIABLES)})=[\"']?[0-9G]")
_ONLY_SETS_UP = re.compile(r"(cd|export|source|\.|set|module|(conda|mamba) activate)\s[^;&|]*|\w+=[^\s;&|]*")
_CLOSES_BLOCK = re.compile(r"(do|done|then|fi|esac)(\s|;|$)")
_SCRIPT = re.compile(r"[\w-]+\.(py|sh|R|jl)", re.ASCII)
_NUMERIC_OPTION = re.compile(
    r"\s(?:--?|(?=[\w.]+=))([A-Za-z][\w.-]{0,19})[= ](-?[0-9]{1,4}(?:\.[0-9]{1,6})?(?:e-?[0-9])?)(?!\S)",
    re.ASCII,
)


@refusing_plainly
def command_lines(values: Mapping[str, object]) -> Recipe:
    config = Config(values, "commands")
    recipe = Recipe(config, program=["bash", "-c"])
    seen = Counter[str]()
    path, text = config.file("commands", "cmds.txt")
    for count, (number, line) in enumerate(_lines(text), 1):
        require_few(count, path)
        _check(line, f"{path}, line {number}")
        seen[line] += 1
        program, options = _harmless(line)
        key = hashlib.sha256(line.encode()).hexdigest()[:10] + (f"-{seen[line]}" if seen[line] > 1 else "")
        # It depends on this line alone.
        name = f"{','.join([program, *map('='.join, options.items())])[:50]}-{key}"
        recipe.settings[name] = {"program": program} | options | {"id": key}
        recipe.add(name, [line], setup="exec < /dev/null\n", shown=line)
    if not seen:
        raise Refusal(f"{path} holds no command. Write one on each line, like: python train.py --seed 1")
    return recipe


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """With their numbers. As in a script, a backslash at its end continues a line."""
    parts: list[str] = []
    for number, line in enumerate([*re.split(r"\r\n|\r|\n", text), ""], 1):
        if not parts and line.lstrip().startswith("#"):
            continue
        line = line.rstrip(" \t")
        if (len(line) - len(line.rstrip("\\"))) % 2:
            parts.append(line[:-1])
            continue
        if whole := "".join([*parts, line]).strip():
            yield number - len(parts), whole
        parts = []


def _check(line: str, where: str) -> None:
    require_passable([line], where)
    if choice := _CHOOSES_GPU.search(line[:1000]):
        raise Refusal(
            f"{where} sets {choice[1]}, which would send it to a GPU that is not its own. Take that out."
        )
    if re.search(r"(?<![&\\])&$", line) and " #" not in line:
        raise Refusal(
            f"{where} ends with &, so it would lose its GPU at once. Take that out: lines run side by side."
        )
    if _CLOSES_BLOCK.match(line):
        raise Refusal(
            f"{where} is part of a loop or an `if`, but each line must be a whole command. "
            "Let the script `echo` its commands into a file, and give that."
        )
    if _ONLY_SETS_UP.fullmatch(line):
        messages.warn(
            f"{where} has no effect on other lines, since each has a shell of its own. "
            "Use prologue='...' instead."
        )


def _harmless(line: str) -> tuple[str, dict[str, str]]:
    """The program, and the options that are small numbers. Colleagues see these, and others may be secret."""
    words = [os.path.basename(word) for word in line[:1000].split() if "=" not in word]
    program = next(filter(_SCRIPT.fullmatch, words), re.sub(r"[^A-Za-z0-9_]", "", next(iter(words), "")))
    options = [pair for pair in _NUMERIC_OPTION.findall(line[:1000]) if pair[0] not in ("program", "id")]
    return program[:30] or "job", dict(options[:6])
