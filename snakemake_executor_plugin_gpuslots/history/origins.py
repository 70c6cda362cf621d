"""What we note of an attempt's command, scripts and outputs."""

import os
import re
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache

from ..model.arguments import is_script, without_secrets
from ..model.digests import digest
from ..model.origin import Origin

_MAX_SCRIPTS = 8
_MAX_READ_BYTES = 2**22  # A larger file is known by its size and time, so that reading delays no job.
_MAX_COMMAND = 4000  # characters
_LEAST_SECRET = 8  # A shorter value is a setting like "1" or "bash", which any command may have by chance.


def origin_of(scripts: Mapping[str, str], outputs: Iterable[str], command: str | None = None) -> Origin:
    """`scripts` has the path of each by its name. They are read now, just before the job starts."""
    digests = {name: own for name, path in scripts.items() if (own := digest_of(path))}
    shown = command and _without_values(command)[:_MAX_COMMAND]
    return Origin(os.uname().nodename, shown, digests, outputs=dict.fromkeys(outputs))


def scripts_named_in(command: str, directory: str = "") -> dict[str, str]:
    """Return the path of each script in a command, by the word that names it."""
    words = words_in(command)
    names = [word for word in words if is_script(word) or word.startswith("./")]
    paths = {name: os.path.join(directory, name) for name in [*words[:1], *names]}
    found = [name for name, path in paths.items() if _is_code(name, path)]
    return {name: paths[name] for name in found[:_MAX_SCRIPTS]}


def words_in(command: str) -> list[str]:
    """Split a command at whatever can stand beside a file's name."""
    return re.findall(r"""[^\s;&|()<>'"=]+""", command)


def stamp_of(path: str) -> str | None:
    """Return a file's size and time, by which we tell later whether it has changed."""
    with suppress(OSError, ValueError):
        info = os.stat(path)
        return f"{info.st_size} {info.st_mtime_ns}"
    return None


def digest_of(path: str) -> str | None:
    with suppress(OSError, ValueError):
        info = os.stat(path)
        if stat.S_ISREG(info.st_mode) and info.st_size <= _MAX_READ_BYTES:
            with open(path, "rb") as file:
                return digest(file.read())
        return digest(f"{info.st_size} {info.st_mtime_ns}")
    return None


def _is_code(name: str, path: str) -> bool:
    """A word like ./model may name data too, so a file with no telling suffix must be executable."""
    return os.path.isfile(path) and (is_script(name) or ("/" in name and os.access(path, os.X_OK)))


def _without_values(command: str) -> str:
    """A Snakefile may put a variable's value into its command, and that may be a secret."""
    pattern, names = _values_of_variables()
    return without_secrets(f" {pattern.sub(lambda found: f'${{{names[found[0]]}}}', command)}")[1:]


@cache
def _values_of_variables() -> tuple[re.Pattern[str], dict[str, str]]:
    names = {
        value: name
        for name, value in os.environ.items()
        if len(value) >= _LEAST_SECRET and not value.startswith("/")
    }
    values = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    return re.compile(rf"(?<!\w)(?:{values})(?!\w)"), names
