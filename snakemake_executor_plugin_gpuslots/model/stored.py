"""Values as JSON. What others wrote is checked against the types that these names stand for."""

import json
import re
from fractions import Fraction
from functools import lru_cache
from typing import Annotated, Any, TypeVar

import msgspec

VERSION = 1  # All that users keep has this version. The ledger has one of its own.

Whole = Annotated[int, msgspec.Meta(ge=0, lt=2**40)]
Bytes = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
Real = Annotated[float, msgspec.Meta(ge=0, lt=2**40)]

T = TypeVar("T")


def to_json(fields: dict[str, Any], version: int = VERSION) -> bytes:
    # We use Python's json, since msgspec's refuses the surrogates of a file name that is not UTF-8.
    return json.dumps({"version": version, **fields}, separators=(",", ":")).encode() + b"\n"


def fields_of(value: msgspec.Struct) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(value, enc_hook=str)
    return fields


def from_json(data: bytes, kind: type[T], version: int | None = VERSION) -> T | None:
    """Return None unless the data has this shape and this version. Unknown keys are ignored."""
    try:
        fields = json.loads(data)
        if isinstance(fields, dict) and version in (None, fields.get("version")):
            return converted(fields, kind)
    except (ValueError, RecursionError, msgspec.ValidationError):
        pass
    return None


def converted(value: object, kind: type[T]) -> T:
    """Raise ValueError unless the value has this shape."""
    return msgspec.convert(value, kind, dec_hook=lambda _, text: _share(text))


@lru_cache  # Records repeat a few shares, and Fraction parses slowly.
def _share(text: str) -> Fraction:
    if not re.fullmatch(r"[0-9]{1,9}(/[1-9][0-9]{0,9})?", text) or (share := Fraction(text)) > 1:
        raise ValueError("not a share")
    return share
