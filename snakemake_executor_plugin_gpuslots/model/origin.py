"""How an attempt was made: where it ran, and what code it had. It holds digests, never a file's contents."""

from msgspec import Struct

from .stored import Real


class UsedGpu(Struct, frozen=True):
    index: int
    uuid: str
    name: str


class Checkout(Struct, frozen=True, omit_defaults=True):
    """The state of a git repository."""

    commit: str
    uncommitted: str | None = None  # This is a digest of the changes to its tracked files.


class Origin(Struct, omit_defaults=True):
    host: str
    command: str | None = None  # Only a rule's is here, since a plain command is in its outcome.
    scripts: dict[str, str] = {}  # Each script that it names has a digest.
    gpus: list[UsedGpu] = []
    driver: str | None = None
    outputs: dict[str, str | None] = {}  # Once the job is done, each path has its file's size and time.
    checkout: Checkout | None = None  # This is filled in from a `CheckoutSeen` when the history is read.


class CheckoutSeen(Struct, frozen=True):
    """Git answers only after jobs have started, so its answer is a line of its own in the history."""

    checkout: Checkout
    starts: list[Real]  # It holds for the attempts that started at these times.
