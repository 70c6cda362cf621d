"""This module turns our refusals into errors that Snakemake knows."""

from collections.abc import Iterator
from contextlib import contextmanager

from snakemake_interface_common.exceptions import ApiError

from ..model.errors import Refusal

# We have tested these versions of Snakemake.
OLDEST = "8.30"
NEWEST = "9.27"


@contextmanager
def as_api_error() -> Iterator[None]:
    """Raise a refusal as the one kind of error that Snakemake prints without a traceback."""
    try:
        yield
    except Refusal as refusal:
        raise ApiError(f"gpuslots: {refusal}") from None


class Unsupported(ApiError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"gpuslots: this Snakemake {what}. We support Snakemake {OLDEST} to {NEWEST}: "
            "install one of those, or a newer gpuslots."
        )
