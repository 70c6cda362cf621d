"""The first release, installed from this repository's history, and the files that it wrote."""

import shutil
import subprocess
import sys
from pathlib import Path

from ..lab import QUICK_START, REPO

COMMIT = "3b92be9"
FIXTURES = Path(__file__).with_name("fixtures")


def install(folder):
    """Returns the variables that put the release in place of the checkout, or None without its commit."""
    if not shutil.which("git"):
        return None
    archive = subprocess.run(["git", "-C", REPO, "archive", COMMIT], capture_output=True)
    if archive.returncode:
        return None
    source, site = folder / "source", folder / "site"
    source.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True, capture_output=True)
    shutil.copy(QUICK_START / "sitecustomize.py", site)
    return {"PYTHONPATH": str(site)}
