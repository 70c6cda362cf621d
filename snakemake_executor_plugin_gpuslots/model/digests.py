"""Short names for long values."""

from hashlib import sha256


def digest(data: str | bytes, length: int = 10) -> str:
    return sha256(data.encode(errors="replace") if isinstance(data, str) else data).hexdigest()[:length]
