"""The releases, installed from this repository's history, and the files that they wrote."""

import shutil
import subprocess
import sys
from pathlib import Path

from ..lab import QUICK_START, REPO

COMMITS = {"0.1": "3b92be9", "0.2": "77d609e"}
FIXTURES = Path(__file__).with_name("fixtures")


def install(folder, version):
    """Returns the variables that put the release in place of the checkout, or None without its commit."""
    if not shutil.which("git"):
        return None
    archive = subprocess.run(["git", "-C", REPO, "archive", COMMITS[version]], capture_output=True)
    if archive.returncode:
        return None
    source = folder / "source"
    site = folder / "site"
    source.mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True, capture_output=True)
    shutil.copy(QUICK_START / "sitecustomize.py", site)
    return {"PYTHONPATH": str(site)}
