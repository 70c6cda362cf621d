"""A stand-in for a dataclass, for the values that `gpuslots submit` and `gpuslots jobs` need.

Scripts call those in loops, and to import dataclasses or msgspec would take longer than all their work.
"""

from typing import Any, Self, dataclass_transform


@dataclass_transform(kw_only_default=True)
class Record:
    """A subclass lists its fields, with their defaults. `vars` gives those that were set."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def replaced(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)
