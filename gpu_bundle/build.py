"""Builds build/gpu-bundle: all that it takes to try gpuslots on a GPU machine with no network."""

import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests import standin
from tests.lab import REPO

BUNDLE = REPO / "build/gpu-bundle"
MOST_BYTES = 40 * 10**6
_TOOLS = ("pip", "pytest", "pytest-timeout", "hypothesis")
_OF_THE_TESTS = ("__init__.py", "conftest.py", "job.sh", "lab.py", "users.py", "standin", "quick_start")
_OF_THE_GPU_TESTS = ("gpus/__init__.py", "gpus/test_real_gpu.py")


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def wheels(folder):
    glibcs = ("2014", "_2_17", "_2_24", "_2_27", "_2_28")
    platforms = [f"--platform=manylinux{glibc}_{platform.machine()}" for glibc in glibcs]
    with tempfile.TemporaryDirectory() as built:
        pip(
            "wheel", "--no-deps", "--wheel-dir", built, REPO, "connection-pool"
        )  # which is published with none
        target = ("--python-version=3.12", "--only-binary=:all:", *platforms)
        pip("download", "--dest", folder, "--find-links", built, *target, *Path(built).iterdir(), *_TOOLS)


def copy(name):
    target = BUNDLE / name
    target.parent.mkdir(parents=True, exist_ok=True)
    if (REPO / name).is_dir():
        shutil.copytree(REPO / name, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(REPO / name, target)


def main():
    shutil.rmtree(BUNDLE, ignore_errors=True)
    wheels(BUNDLE / "wheels")
    for name in (
        "pyproject.toml",
        "benchmarks",
        *(f"tests/{own}" for own in _OF_THE_TESTS + _OF_THE_GPU_TESTS),
    ):
        copy(name)
    standin.build(BUNDLE / "tests/standin/prebuilt")
    for name in ("run.py", "trials.py"):
        shutil.copy(Path(__file__).with_name(name), BUNDLE)
    size = sum(path.stat().st_size for path in BUNDLE.rglob("*") if path.is_file())
    print(
        f"{BUNDLE.relative_to(REPO)} has {size / 1e6:.1f} MB. Copy it over, and run `python3 run.py` in it."
    )
    if size > MOST_BYTES:
        sys.exit(f"That is over the limit of {MOST_BYTES / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
