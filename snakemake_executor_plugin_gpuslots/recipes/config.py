"""Reads a recipe's settings, which come from --config, --configfile or a batch's options."""

import difflib
import functools
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from typing import TypeVar

from ..model.errors import Refusal
from ..model.messages import Messages
from ..model.text import plain

MAX_FILE_BYTES = 16 * 2**20
MAX_JOBS = 100_000
MAX_COMMAND_BYTES = 100_000

_COMMON = ("command", "outdir", "logdir", "prologue", "gpus", "threads")

T = TypeVar("T")

messages = Messages(lambda _, line: print(line, file=sys.stderr))


class Config:
    def __init__(self, values: Mapping[str, object], *own: str) -> None:
        self._values = values
        self.is_batch = values.get("batch") is True
        known = [*_COMMON, *own]
        for key in values:
            close = difflib.get_close_matches(str(key).lower(), known, n=1, cutoff=0.8)
            if key not in known and close:
                raise Refusal(f"this recipe has no setting '{plain(str(key))}'. Did you mean '{close[0]}'?")

    def spell(self, key: str) -> str:
        return f"--{key}" if self.is_batch else f"{key}="

    def asking(self, key: str, value: str | None = None) -> str:
        """Return a setting as its user would type it. With no value, it is a switch."""
        if value is None:
            return f"--{key}" if self.is_batch else f"{key}=true"
        return f"{self.spell(key)}{' ' if self.is_batch else ''}{shlex.quote(value)}"

    def is_on(self, key: str) -> bool:
        return str(self._values.get(key)).lower() in ("true", "1", "yes")

    def text(self, key: str, example: str | None = None) -> str:
        """Return a setting's text. With an `example` to show, a missing setting is refused."""
        value = self._values.get(key)
        if value is None or value == "":
            if example:
                raise Refusal(f"'{key}' is missing. Add it like this: --config {key}={shlex.quote(example)}")
            return ""
        if not isinstance(value, str):
            raise Refusal(
                f"'{key}' must be text, but Snakemake read it as the {type(value).__name__} {value!r}. "
                "Put it in quotes in a YAML file, and pass that with --configfile."
            )
        return value if self.is_batch else _as_typed(key) or value

    def words(self, key: str, example: str | None = None) -> list[str]:
        try:
            words = shlex.split(self.text(key, example))
        except ValueError as error:
            raise Refusal(f"'{key}' cannot be split as a shell would: {error}. Check its quotes.") from None
        if example and not words:
            raise Refusal(f"'{key}' is blank. Give it like this: --config {key}={shlex.quote(example)}")
        return words

    def names(self, key: str) -> list[str]:
        value = self._values.get(key)
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return value
        return self.text(key).replace(",", " ").split()

    def number(self, key: str, default: int | None, least: int = 1) -> int:
        value = self._values.get(key, default)
        if value is None:
            raise Refusal(f"'{key}' is missing. Add it like this: --config {key}=4")
        if (
            not (str(value).isascii() and str(value).isdecimal())
            or not least <= int(str(value)[:12]) <= 10**9
        ):
            raise Refusal(f"'{key}' is {value!r}. Give a whole number, {least} or more.")
        return int(str(value))

    def has(self, key: str) -> bool:
        return self._values.get(key) is not None

    def file(self, key: str, example: str) -> tuple[str, str]:
        """Return the name and the text of the file that this setting names."""
        path = self.text(key, example)
        try:
            data = self._bytes_of(path)
            if len(data) > MAX_FILE_BYTES:
                raise Refusal(f"{plain(path)} is over the limit of {MAX_FILE_BYTES // 2**20} MiB. Split it.")
            return plain(path), data.decode("utf-8-sig")
        except OSError as error:
            raise Refusal(
                f"cannot read {'' if self.is_batch else f'{key}='}{plain(path)}: {error.strerror}. Check "
                f"the path."
            ) from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise Refusal(f"{plain(path)}, line {line}: this is not UTF-8 text. Save it as UTF-8.") from None

    def _bytes_of(self, path: str) -> bytes:
        if isinstance(piped := self._values.get("piped"), bytes):  # A batch has read it already.
            return piped
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(MAX_FILE_BYTES + 1)


def _as_typed(key: str) -> str | None:
    """Read a setting from the command line, as --config strips a quote, folds lines and cuts at ` #`."""
    typed = None
    in_config = False
    for argument in sys.argv[1:]:
        if argument.startswith("-"):
            flag, _, argument = argument.partition("=")
            in_config = flag in ("--config", "-C")
        if in_config and argument.startswith(f"{key}="):
            typed = argument.partition("=")[2]
    # Quotes around the whole are for Snakemake, as its manual advises.
    return typed[1:-1] if typed and re.fullmatch("'[^']*'|\"[^\"]*\"", typed) else typed


def require_few(count: int, where: str) -> None:
    if count > MAX_JOBS:
        raise Refusal(
            f"{where} makes more jobs than the limit of {MAX_JOBS:,}. Split it, or do more in each job."
        )


def require_passable(words: list[str], where: str) -> None:
    text = "".join(words)
    # The surrogates that are left out stand for the bytes of an argument that is not UTF-8.
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
        raise Refusal(f"{where}: holds a NUL or a broken character, which no argument can. Save it as UTF-8.")
    if len(text.encode(errors="replace")) > MAX_COMMAND_BYTES:
        raise Refusal(
            f"{where}: its arguments are over {MAX_COMMAND_BYTES:,} bytes. Pass long text in a file."
        )


def refusing_plainly(read: Callable[[Mapping[str, object]], T]) -> Callable[[Mapping[str, object]], T]:
    """Turn a reader's Refusal into SystemExit, since Snakemake prints a traceback for any other error."""

    @functools.wraps(read)
    def wrapper(config: Mapping[str, object]) -> T:
        try:
            return read(config)
        except Refusal as refusal:
            raise SystemExit(f"gpuslots: {refusal}") from None

    return wrapper
