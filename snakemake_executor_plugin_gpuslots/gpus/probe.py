"""`gpuslots doctor` runs this under a lease. It uses its GPU as a job would, with no framework.

It prints one line of JSON, then holds its memory until its stdin is closed.
"""

import ctypes
import json
import sys
import uuid
from typing import Any

MIB = 64
_STUB_LIBRARY = 34


class _Stub(Exception):
    """The toolkit's libcuda, which is only for linking, was found before the driver's."""


def _loaded(name: str) -> str:
    with open("/proc/self/maps") as maps:
        return next((line.split(maxsplit=5)[-1].strip() for line in maps if f"/{name}." in line), name)


def _call(library: Any, name: str, *arguments: Any) -> None:
    code = getattr(library, name)(*arguments)
    if name == "cuInit" and code == _STUB_LIBRARY:
        raise _Stub(_loaded("libcuda"))
    if code:
        raise RuntimeError(f"{name} gave error {code}")


def cuda() -> tuple[int, str]:
    library = ctypes.CDLL("libcuda.so.1")
    count = ctypes.c_int()
    raw = ctypes.create_string_buffer(16)
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    memory = ctypes.c_uint64()
    _call(library, "cuInit", 0)
    _call(library, "cuDeviceGetCount", ctypes.byref(count))
    _call(library, "cuDeviceGet", ctypes.byref(device), 0)
    # Only the second version gives a MIG instance's own UUID.
    get_uuid = "cuDeviceGetUuid_v2" if hasattr(library, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    _call(library, get_uuid, raw, device)
    _call(library, "cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    _call(library, "cuCtxSetCurrent", context)
    _call(library, "cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(MIB << 20))
    return count.value, str(uuid.UUID(bytes=raw.raw))


def hip() -> tuple[int, str]:
    try:
        library = ctypes.CDLL("libamdhip64.so")
    except OSError:
        library = ctypes.CDLL("/opt/rocm/lib/libamdhip64.so")
    count = ctypes.c_int()
    bus = ctypes.create_string_buffer(32)
    memory = ctypes.c_void_p()
    _call(library, "hipGetDeviceCount", ctypes.byref(count))
    _call(library, "hipDeviceGetPCIBusId", bus, len(bus), 0)
    _call(library, "hipMalloc", ctypes.byref(memory), ctypes.c_size_t(MIB << 20))
    return count.value, bus.value.decode().lower().partition(".")[0]


def main() -> None:
    try:
        count, name = {"cuda": cuda, "hip": hip}[sys.argv[1]]()
        answer: dict[str, object] = {"count": count, "name": name}
    except _Stub as stub:
        answer = {
            "error": f"it loaded {stub}, which is the CUDA toolkit's stub and not the driver's library",
            "fix": "Take that folder out of LD_LIBRARY_PATH. The GPU is not at fault",
        }
    except OSError as error:
        answer = {"missing": str(error)}
    except (RuntimeError, AttributeError) as error:
        answer = {"error": str(error)}
    print(json.dumps(answer), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
