"""JSON that we did not write, checked against the types of a dataclass."""

import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from fractions import Fraction
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")


def decode(kind: type[T], value: object) -> T:
    """Raises ValueError unless `value` has the shape of `kind`. Unknown keys are ignored."""
    result: T = _decoder(kind)(value)  # type: ignore[arg-type]
    return result


def encode(value: Any) -> Any:
    """For `json.dumps(default=...)`."""
    return (
        str(value) if isinstance(value, Fraction) else {f.name: getattr(value, f.name) for f in fields(value)}
    )


@cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        present = _decoder(next(a for a in arguments if a is not NoneType))
        return lambda value: None if value is None else present(value)
    if origin in (list, tuple):
        item = _decoder(arguments[0])
        return lambda value: origin(map(item, _typed(value, list)))
    if origin is dict:
        item = _decoder(arguments[1])
        return lambda value: {key: item(v) for key, v in _typed(value, dict).items()}
    if is_dataclass(kind):
        return _object_decoder(kind)
    if kind is Fraction:
        return _share
    if kind in (int, float):
        return lambda value: _number(value, kind)
    return lambda value: _typed(value, kind)


def _object_decoder(kind: Any) -> Callable[[Any], Any]:
    known = {name: _decoder(hint) for name, hint in get_type_hints(kind).items()}

    def build(value: Any) -> Any:
        try:
            return kind(**{key: known[key](v) for key, v in _typed(value, dict).items() if key in known})
        except TypeError as error:
            raise ValueError(error) from None

    return build


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise ValueError(f"not a {kind.__name__}")
    return value


def _number(value: Any, kind: type) -> Any:
    if type(value) not in (int, kind) or not 0 <= value < 2**40:
        raise ValueError("not a number in range")
    return value


def _share(value: Any) -> Fraction:
    if not re.fullmatch(r"[0-9]{1,9}(/[1-9][0-9]{0,9})?", _typed(value, str)) or Fraction(value) > 1:
        raise ValueError("not a share")
    return Fraction(value)
