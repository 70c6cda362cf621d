"""The machine's own settings, from /etc/gpuslots.toml. docs/admin.md describes the file."""

import os
import re
import time
from collections.abc import Callable
from typing import Any

from ..model.errors import Refusal, about
from ..model.text import plain
from .parsing import parse_flag
from .table import SETTINGS, InFile, Options

VARIABLE = "GPUSLOTS_CONFIG"
DEFAULT_PATH = "/etc/gpuslots.toml"
MAX_BYTES = 64 * 1024
NAMES = [name for name, setting in SETTINGS.items() if setting.in_file is not InFile.NO]
_BLANK_SECONDS = 1  # An editor may empty or remove the file for a moment as it saves.


def path() -> str:
    return os.path.abspath(os.environ.get(VARIABLE) or DEFAULT_PATH)


def with_machine_settings(options: Options, warn: Callable[[str], None], strict: bool = True) -> Options:
    """Unless `strict`, a broken file draws a warning, and what can be understood of it counts."""
    file = path()
    errors = list[str]()
    data = _read(file, errors)
    values = {}
    if data is None and os.environ.get(VARIABLE) and not errors:
        warn(f"{VARIABLE} names {plain(file)}, which does not exist, so the machine has no settings.")
    elif data:
        values = _parse(file, data, errors)
    if errors and strict and "GPUSLOTS_LEASE" not in os.environ:  # A broken file must not fail a live job.
        raise Refusal(errors[0])
    for error in errors[:1]:
        warn(f"{error} Until then no new run starts.")
    taken = {name: value for name, value in values.items() if name not in options.sources}
    return options.replaced(**taken, sources=options.sources | dict.fromkeys(taken, file), config=file)


class Follower:
    """Keeps a live run's caps, and the GPUs that are out of service, in step with the file."""

    def __init__(self, options: Options, warn: Callable[[str], None]) -> None:
        self._options = options
        self._warn = warn
        self._data: bytes | None = None
        self._blank_since: float | None = None

    def update(self) -> None:
        file = self._options.config
        if not file:
            return
        errors: list[str] = []
        data = _read(file, errors) or b""
        if self._may_be_saving(is_blank=not data and not errors):
            return
        if data == self._data and not errors:
            return
        values = _parse(file, data, errors) if data else {}
        self._data = None if errors else data
        if errors:
            self._warn(f"{errors[0]} This run keeps the settings that it has.")
        else:
            self._take(values, file)

    def _may_be_saving(self, is_blank: bool) -> bool:
        if not is_blank:
            self._blank_since = None
            return False
        self._blank_since = self._blank_since or time.monotonic()
        return time.monotonic() - self._blank_since < _BLANK_SECONDS

    def _take(self, values: dict[str, Any], file: str) -> None:
        options = self._options
        for name, setting in SETTINGS.items():
            is_set_by_user = options.sources.get(name, file) != file
            if setting.in_file is InFile.LIVE and not is_set_by_user:
                setattr(options, name, values.get(name, getattr(Options(), name)))
                options.sources[name] = file


def _read(file: str, errors: list[str]) -> bytes | None:
    try:
        with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as opened:
            data = opened.read(MAX_BYTES + 1) or b""
    except FileNotFoundError:
        return None
    except OSError as error:
        errors.append(f"cannot read {plain(file)}: {error.strerror}. Make it a file that everyone can read.")
        return None
    if len(data) > MAX_BYTES:
        errors.append(f"{plain(file)} is larger than {MAX_BYTES // 1024} KiB. Keep only settings in it.")
        return None
    return data


def _parse(file: str, data: bytes, errors: list[str]) -> dict[str, Any]:
    import tomllib  # Most machines have no such file, and need not pay for this.

    try:
        table = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        errors.append(f"{plain(file)} is not UTF-8 text. Save it as that.")
        return {}
    except (ValueError, RecursionError) as error:
        fix = 'Write each setting like busy-mem = "3GB", with quotes around all but whole numbers.'
        errors.append(f"{plain(file)} is not valid TOML: {plain(str(error))}. {fix}")
        return {}
    values: dict[str, Any] = {}
    for key, value in table.items():
        try:
            with about(plain(file)):
                if (name := _name(key)) in values:
                    raise Refusal(f"'{plain(key)}' is set twice. Keep one.")
                values[name] = _value(key, name, value)
        except Refusal as refusal:
            errors.append(str(refusal))
    return values


def _name(key: str) -> str:
    return re.sub(r"[- ]", "_", key.lower()).removeprefix("gpuslots_")


def _value(key: str, name: str, value: object) -> Any:
    if name == "out_of_service":
        return _out_of_service(value)
    if name not in NAMES:
        raise Refusal(f"'{plain(key)}' is not a setting of this file. {_hint(name)}")
    if isinstance(value, bool | dict | list):
        raise Refusal(f"'{plain(key)}' takes one number, or one text in quotes.")
    if SETTINGS[name].is_path and (not str(value).startswith("/") or "\0" in str(value)):
        raise Refusal(
            f"{plain(key)} '{plain(str(value))}': give a whole path, so that it is the same for everyone."
        )
    return parse_flag(plain(key), str(value), SETTINGS[name].parse)


def _hint(name: str) -> str:
    import difflib  # It would slow the start of every command.

    keys = [known.replace("_", "-") for known in NAMES]
    close = difflib.get_close_matches(name.replace("_", "-"), keys, n=1, cutoff=0.5)
    if close and name not in SETTINGS:
        return f"Did you mean {close[0]}?"
    return f"It takes {', '.join(keys)}."


def _out_of_service(table: object) -> dict[str, str]:
    example = 'Under [out-of-service], write a GPU\'s index or UUID and the reason, like 3 = "fan".'
    if not isinstance(table, dict):
        raise Refusal(f"out-of-service is a table. {example}")
    for key, reason in table.items():
        if _name(key) in NAMES:
            raise Refusal(
                f"'{plain(key)}' stands below [out-of-service], and so belongs to it. Move it above."
            )
        names_a_gpu = re.fullmatch(r"[0-9]{1,4}(:[0-9]{1,2})?|(?i:GPU|MIG|AMD)-\S+", key)
        if not names_a_gpu or not isinstance(reason, str):
            raise Refusal(f"'{plain(key)}' is not a GPU with a reason. {example}")
    return {key: plain(reason[:200]) or "no reason is given" for key, reason in table.items()}
