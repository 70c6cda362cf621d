"""The parts of the layout that `lint-imports` cannot see."""

import re

from .lab import PACKAGE, REPO


def test_only_the_back_ends_name_a_vendors_library_or_variable():
    vendor = re.compile(r"(?i:nvml|libcuda)|\b(CUDA|NVIDIA|ROCR|HIP)_[A-Z]")
    files = [path for path in (REPO / PACKAGE).rglob("*.py") if vendor.search(path.read_text())]
    assert {path.parent.name for path in files} == {"gpus"}


def test_the_tests_mirror_the_folders():
    folders = {path.parent.name for path in (REPO / PACKAGE).glob("*/__init__.py")}
    assert folders <= {path.parent.name for path in REPO.glob("tests/*/test_*.py")}
