"""The one error that users see."""


class Refusal(Exception):
    """Something that cannot work as asked. The message names the cause and the fix."""
