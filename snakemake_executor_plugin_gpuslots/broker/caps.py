"""How many GPUs a run may hold: by `max-gpus`, by `gpuslots limit` and by `max-gpus-per-user`."""

from ..model.errors import Refusal
from ..model.lease import Ticket
from ..model.messages import Messages
from ..settings.machine_file import Follower
from ..settings.table import Options


class Caps:
    """Keeps the caps that are in force on our ticket, where planning finds them."""

    def __init__(self, options: Options, me: Ticket, messages: Messages) -> None:
        self._options = options
        self._me = me
        self._follower = Follower(options, messages.warn)
        self._limit: int | None = None  # `gpuslots limit` has set this in the place of max-gpus.
        self.apply()
        self._at_start = self._in_force()

    @property
    def most(self) -> int | None:
        return min(self._in_force().values(), default=None)

    @property
    def ceilings(self) -> dict[str, int]:
        """Above these a job is refused. A cap that was lowered in mid-run only makes it wait."""
        now = self._in_force()
        return {name: max(most, now[name]) for name, most in self._at_start.items() if name in now}

    def require(self, count: int) -> None:
        for name, most in self.ceilings.items():
            if count > most:
                fix = "ask to have it raised"
                if name == "max_gpus":
                    fix = f"set {self._options.flag(name)} higher"
                raise Refusal(
                    f"it asks for {count} GPUs, and {self._options.origin(name)} allows {most}. "
                    f"Ask for fewer, or {fix}."
                )

    def set_limit(self, limit: int | None) -> None:
        self._limit = limit
        self.apply()

    def follow(self) -> None:
        """Take in what has changed in the machine's file."""
        self._follower.update()
        self.apply()

    def apply(self) -> None:
        options = self._options
        me = self._me
        me.max_gpus = options.max_gpus if self._limit is None else self._limit
        # The GPUs of an enclosing lease have been counted already.
        me.user_max_gpus = None if me.parents else options.max_gpus_per_user

    def _in_force(self) -> dict[str, int]:
        caps = {"max_gpus_per_user": self._me.user_max_gpus, "max_gpus": self._me.max_gpus}
        return {name: most for name, most in caps.items() if most is not None}
