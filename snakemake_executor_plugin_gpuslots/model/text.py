"""Numbers and users' text, as we print them."""

from collections.abc import Callable, Mapping, Sequence

MIB = 2**20


def plain(text: str) -> str:
    """Spell out control characters, so that the text cannot steer a terminal or forge a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def job_label(rule: str, wildcards: Mapping[str, str]) -> str:
    values = ", ".join(f"{name}={value}" for name, value in wildcards.items())
    return plain(f"{rule}[{values}]" if values else rule)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def some_of(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def megabytes(mib: float, rounding: Callable[[float], int] = round) -> int:
    """Return decimal MB, as Snakemake counts them."""
    return rounding(mib * MIB / 1e6)


def size(mib: float) -> str:
    """Write a size in the binary units that GPUs are sold and measured in."""
    return f"{mib:.0f} MiB" if mib < 1024 else f"{mib / 1024:.1f} GiB"


def roughly(seconds: float) -> str:
    """Write an estimated time, with no false precision."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 72:
        return f"{hours / 24:.1f} days"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes} min"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"


def shortened(text: str, most: int) -> str:
    return plain(text if len(text) <= most else f"{text[: most - 3]}...")
