"""The one error that users see."""

from collections.abc import Iterator
from contextlib import contextmanager


class Refusal(Exception):
    """Something that cannot work as asked. The message names the cause and the fix."""


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Put what a refusal is about, such as a flag or a job, in front of its message."""
    try:
        yield
    except Refusal as refusal:
        raise type(refusal)(f"{subject}: {refusal}") from None
