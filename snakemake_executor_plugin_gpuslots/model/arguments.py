"""Reads a command's words for its script and options, and hides what may be secret."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from .digests import digest

# These are compiled on first use, since `gpuslots submit` needs none of them.
_SCRIPT = r"(?a)[\w.-]{1,60}\.(py|sh|R|jl|ipynb)"
_RUNS_A_SCRIPT = (
    r"python[0-9.]*|pypy3?|(ba|da|z)?sh|Rscript|julia|torchrun|accelerate|deepspeed|papermill"
    r"|uv|poetry|pixi|conda|mamba|env|nohup|nice|time|timeout|mpirun|gpuslots"
)
_OPTION = r"(?s)(?:--?|[+~]*(?=[\w./-]+=))([A-Za-z_][\w./-]*)(=.*)?"
_SMALL_NUMBER = r"-?[0-9]{1,4}(\.[0-9]{1,6})?(e-?[0-9])?"
_ASSIGNMENT = r"""(?<![\w./-])([A-Z_][A-Z0-9_]*)=((?:"[^"]*"|'[^']*'|[^\s;&|)])*)"""
_SERVERS = "screen tmux docker podman nerdctl systemd sbatch qsub bsub pueue tsp at"
_FEW_OPTIONS = 4  # With more options, we leave out those that are the same for every job.
_MOST_OPTIONS = 12


def script_of(words: Sequence[str]) -> str:
    """Return the script that an interpreter runs, or else the program. Colleagues may see it."""
    program = _last_part(words[0])
    if not re.fullmatch(_RUNS_A_SCRIPT, program):
        return program
    for before, word in pairwise(words):
        if before == "-c":
            break
        is_module = before == "-m" and re.fullmatch(r"[\w.]{1,60}", word)
        if is_module or ("=" not in word and is_script(word)):
            return _last_part(word)
    return program


def is_script(path: str) -> bool:
    return bool(re.fullmatch(_SCRIPT, _last_part(path)))


def options_of(words: Iterable[str], script: str) -> dict[str, str]:
    """Return the options by name. A flag is "true", and the other arguments are arg1, arg2 and so on."""
    options: dict[str, str] = {}
    others = []
    awaits_value = None
    as_option = re.compile(_OPTION).fullmatch
    for word in words:
        if option := as_option(word):
            options[option[1]] = abbreviated(option[2][1:]) if option[2] else "true"
            awaits_value = None if option[2] else option[1]
        elif awaits_value:
            options[awaits_value] = abbreviated(word)
            awaits_value = None
        else:
            others.append(word)
    first = next((number for number, word in enumerate(others) if _last_part(word) == script), 0)
    return options | {f"arg{number}": abbreviated(word) for number, word in enumerate(others[first + 1 :], 1)}


def telling(jobs: Sequence[Mapping[str, str]]) -> list[str]:
    """Return the options that tell these jobs apart, or all if there are few."""
    values: defaultdict[str, list[str]] = defaultdict(list)
    for options in jobs:
        for name, value in options.items():
            values[name].append(value)
    if len(values) <= _FEW_OPTIONS:
        return list(values)
    differ = (name for name, own in values.items() if len(own) < len(jobs) or len(set(own)) > 1)
    return list(differ)


def among(options: Mapping[str, str], names: Mapping[str, object]) -> dict[str, str]:
    """Return the options that have these names, but no more than a label can show."""
    return dict([(name, value) for name, value in options.items() if name in names][:_MOST_OPTIONS])


def harmless(options: Mapping[str, str]) -> dict[str, str]:
    """Keep the small numbers, which colleagues may see. Anything else may be a secret."""
    return {name: value for name, value in options.items() if re.fullmatch(_SMALL_NUMBER, value)}


def may_name_gpu_variable(text: str) -> bool:
    """Tell, without the back ends, whether it may name a variable that confines a job to some GPUs."""
    return "_VISIBLE_DEVICES" in text or "_DEVICE_ORD" in text


def may_name_server(text: str) -> bool:
    """Tell, without parsing it, whether it may name a program that hands work to a server."""
    return any(name in text and re.search(rf"\b{name}\b", text) for name in _SERVERS.split())


def assignment(name: str, value: str) -> str:
    """Write a variable as we may print it. Its value may be a secret, unless it is a short number."""
    return f"{name}={value if re.fullmatch(_SMALL_NUMBER, value) else '...'}"


def without_secrets(word: str) -> str:
    """Hide the values of the variables that this argument sets, as after `env` or inside `bash -c`."""
    if whole := re.fullmatch(r"([A-Z_][A-Z0-9_]*)=(.*)", word, re.DOTALL):
        return assignment(whole[1], whole[2])
    return re.sub(_ASSIGNMENT, lambda found: assignment(found[1], found[2]), word)


def abbreviated(value: str) -> str:
    if len(value) <= 40:
        return value
    return f"{value[:24]}...{digest(value)}"


def _last_part(path: str) -> str:
    return path.rpartition("/")[2]
