"""Refuses a command that would escape its lease, by choosing a GPU itself or by handing its work to a server.

`gpuslots submit` must start fast, so this splits shell code by patterns and loads no parser.
"""

import os
import re
import shlex
from collections.abc import Iterator
from itertools import pairwise

from ..gpus.machine import CHOOSING_VARIABLES
from ..model.arguments import may_name_server
from ..model.errors import Refusal

_DOUBLE_QUOTED = r'"(?:\\.|\$\([^()]*\)|[^"\\])*+"'
_BRACKETED = r"\$\{[^}]*\}|(?:\$|(?<==))\((?:[^()]|\([^()]*\))*+\)"
WORD = rf"""(?:[^\s'"`\\$;&|<>()]++|\\.|'[^']*'|`[^`]*`|{_DOUBLE_QUOTED}|{_BRACKETED}|\$)++"""
# The group is empty for a redirection, and else holds a comment, a word or what ends a command.
TOKEN = re.compile(rf"[0-9&]?[<>]++&? *{WORD}|(#[^\n]*|{WORD}|[;&|()\n])", re.DOTALL)
_SUBSTITUTION = re.compile(r"(?:\$\(|`)(.+)[)`]", re.DOTALL)
_SHELL = re.compile(r"(.*/)?((ba|da|z|k)?sh|su|flock|env)")
# After a wrapper, a keyword, an assignment, an option or a number, the program is still to come.
_LEADS_IN = re.compile(
    r"(\S*/)?(env|nohup|nice|ionice|time|timeout|setsid|stdbuf|taskset|numactl|sudo|xargs|make|srun|mpirun)"
    r"|conda|uv|pixi|poetry|run|exec|command|eval"
    r"|if|then|elif|else|while|until|do|[!{]|\w+\+?=.*|[-0-9].*",
    re.DOTALL,
)
_PASSES_A_VARIABLE = ("-e", "-x", "--env")
_ONLY_READS = ("echo", "printf", "grep", "egrep", "sed", "awk")

_NAME = f"(?:{'|'.join(CHOOSING_VARIABLES)})"
# To pass on the job's own list, or to hide all GPUs, takes no GPU from others.
_HARMLESS = rf"(?:-1|\${_NAME}|\$\{{{_NAME}(?:(?::?[-=?]|[%#])[^}}]*)?\}})?"
_SETTER = r"--env=|--export=\S*?|(?:export|declare|typeset|local|readonly) (?:.*? )?"
_CHOICE = (
    rf"(?:{_SETTER})?({_NAME})\+?=(?!{_HARMLESS}(?: |$))"
    rf"|(?:unset .*?|-u ?|--unset[= ])({_NAME})\b"
)

_OPTIONS = r"(?: -\S+(?: [^-\s]\S*)?)*"
# These end at the program that screen or docker is to run, whose own -d means something else.
_SCREEN_OPTIONS = r"(?> -(?:\w*[cehpsStT]|Logfile) \S+| -\S+)*"
_DOCKER_SWITCH = r"-[itP]+|--(?:rm|init|privileged|read-only|interactive|tty|publish-all)|-\S+=\S*"
_DOCKER_OPTIONS = rf"(?> (?:{_DOCKER_SWITCH})(?!\S)| -\S+(?: [^-\s]\S*)?)*"
_DOCKER = rf"(?:nvidia-docker|docker|podman|nerdctl){_OPTIONS}(?: container|[ -]compose{_OPTIONS})?"
_TMUX = rf"tmux(?:{_OPTIONS}| .*;)"
_HANDOVERS = (
    rf"screen{_SCREEN_OPTIONS} -\w*X",
    rf"screen(?={_SCREEN_OPTIONS} -[A-Zamq]*d)(?={_SCREEN_OPTIONS} -[A-Zadq]*m)",
    rf"{_TMUX} new(?:-session)?{_OPTIONS} -[A-Z]*d",
    rf"{_TMUX} (?:send|neww|new-window|split|respawn|run|paste)",
    rf"{_DOCKER} (?:(?:run|exec){_DOCKER_OPTIONS}|up.*) (?:-[itP]*d[itP]*|--detach(?:=true)?)(?: |$)",
    rf"{_DOCKER} start(?!.* (?:-i?a|--attach))",
    r"systemd-run (?!(?:.* )?(?:--(?:scope|wait|pty|pipe)|-[tP])\b)",
    r"(?:sbatch|qsub|bsub)(?: |$)(?!(?:.* )?(?:--wait|-W|-K|-sync|-I)\b)",
    r"pueue add |tsp (?:-[A-Z] \S+ )*[^-]|at (?:-f|now|[0-9])",
)


def check_command(words: list[str]) -> None:
    """Raise a Refusal if this command would escape its lease."""
    code = shlex.join(words)
    check_choice_of_gpu(code, "the command")
    check_handover(code, "the command")


def check_choice_of_gpu(code: str, what: str) -> None:
    """Refuse shell code that chooses its GPU itself. The message calls it `what`."""
    if any(name in code for name in CHOOSING_VARIABLES) and (choice := _find(_CHOICE, code)):
        raise Refusal(
            f"{what} sets {choice[1] or choice[2]}, which would send a job to GPUs that it has not leased. "
            "Take that out. To choose among the GPUs, use --devices (in a workflow, --gpuslots-devices)."
        )


def check_handover(code: str, what: str) -> None:
    """Refuse shell code that leaves its work to another program's server, where we cannot follow it."""
    if may_name_server(code) and (handover := _find("|".join(_HANDOVERS), code)):
        raise Refusal(
            f"{what} hands its work to a server through {handover.string.split()[0]}, so it would count as "
            "done at once and lose its GPU. Run the program in the foreground instead. To log out "
            "meanwhile, use `gpuslots submit` or `gpuslots batch --detach`."
        )


def scripts_in(command: str) -> Iterator[str]:
    """Yield the code that this simple command hands to a shell, as `bash -c` and `eval` do."""
    words = [_unquoted(token) for token in TOKEN.findall(command) if token]
    for index, (before, word) in enumerate(pairwise(words), 1):
        follows_a_shell = re.fullmatch(r"-\w*c|-S", before) and any(map(_SHELL.fullmatch, words[:index]))
        if follows_a_shell or words[0] in ("eval", "parallel"):
            yield word


def _find(pattern: str, code: str) -> re.Match[str] | None:
    """Match the pattern at each word of the code that may be a program or may set a variable."""
    for command in _commands(code):
        words = [re.sub(r"\s", "_", _unquoted(word)) for word in command]
        if words and words[0] in _ONLY_READS:
            continue
        is_leading = True
        for index, (before, word) in enumerate(pairwise(["", *words])):
            name = word if "=" in word else os.path.basename(word)
            is_leading |= name == "env"
            is_candidate = is_leading or before in _PASSES_A_VARIABLE or word.startswith("--env=")
            if is_candidate and (found := re.match(pattern, " ".join([name, *words[index + 1 :]]))):
                return found
            is_leading &= bool(_LEADS_IN.fullmatch(word)) or before.startswith("-")
            is_leading &= (before, word) != ("command", "-v")
    return None


def _commands(code: str) -> Iterator[list[str]]:
    """Yield the words of each simple command as they are written, also of those inside another."""
    words: list[str] = []
    for token in [*TOKEN.findall(code), ";"]:
        if token and token in ";&|()\n":
            yield words
            for script in scripts_in(" ".join(words)):
                yield from _commands(script)
            words = []
        elif token and not token.startswith("#"):
            words.append(token)
            if not token.startswith("'") and (substitution := _SUBSTITUTION.search(token)):
                yield from _commands(substitution[1])


def _unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word))
    except ValueError:
        return word
