"""Short SHA-256 digests.

To load OpenSSL, as hashlib does, takes a tenth of a submit's time. So we prefer Python's own, like `random`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hashlib import sha256
else:
    try:
        from _sha2 import sha256
    except ImportError:
        try:
            from _sha256 import sha256  # It had this name until Python 3.12.
        except ImportError:
            from hashlib import sha256


def digest(data: str | bytes, length: int = 10) -> str:
    return sha256(data.encode(errors="replace") if isinstance(data, str) else data).hexdigest()[:length]
