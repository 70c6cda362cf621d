"""Whether a path's file system suits locks that the whole machine must see."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

_NETWORK = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse.sshfs", "9p")


class Mount(NamedTuple):
    point: str = "/"
    source_path: str = "/"  # This folder of the file system is mounted there.
    kind: str = ""
    options: str = ""

    @property
    def is_network(self) -> bool:
        return self.kind.startswith(_NETWORK)

    @property
    def needs_kerberos(self) -> bool:
        return self.kind in ("afs", "auristorfs") or "sec=krb5" in self.options


def mount_of(path: str) -> Mount:
    path = os.path.realpath(path)
    found = Mount()
    with suppress(OSError), open("/proc/self/mountinfo", errors="replace") as file:
        for fields in map(str.split, file):
            point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), fields[4])
            if os.path.commonpath([path, point]) == point and len(point) >= len(found.point):
                found = Mount(point, fields[3], fields[fields.index("-") + 1], fields[-1])
    return found
