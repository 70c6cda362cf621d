"""Two real unprivileged users, and a Python that they can run."""

import functools
import os
import shutil
import subprocess
import sys
import sysconfig

from .lab import PACKAGE, QUICK_START, REPO

# They need no account: the kernel knows only numbers.
ALICE, BOB = 61001, 61002


def as_user(uid, umask=0o077):
    return {"user": uid, "group": uid, "extra_groups": [], "umask": umask}


@functools.cache
def shared_python(folder):
    """Our own Python and checkout may lie in a private home. Returns a command and its variables, or None."""
    if os.geteuid():
        return None
    site = folder / "site"
    skip = shutil.ignore_patterns(
        "torch*", "scipy*", "sklearn", "matplotlib", "mypy*", "jedi", "sympy", "*.pth"
    )
    for source, target in ((sysconfig.get_path("purelib"), site), (REPO / PACKAGE, site / PACKAGE)):
        shutil.copytree(source, target, ignore=skip, dirs_exist_ok=True, copy_function=_link_or_copy)
    shutil.copy(QUICK_START / "sitecustomize.py", site)
    env = {"PYTHONPATH": str(site), "PATH": "/usr/bin:/bin"}
    same_version = f"import sys, psutil; assert sys.version_info[:2] == {sys.version_info[:2]}"
    for python in (sys.executable, "/usr/bin/python3"):
        probe = ["env", python, "-c", same_version]
        if subprocess.run(probe, env=env, cwd="/", capture_output=True, **as_user(ALICE)).returncode == 0:
            return python, env
    return None


def open_to_users(lab, python):
    """Returns a function that starts `gpuslots`, or another module, as a real user."""
    for path in (lab.root, lab.work, lab.events, lab.gpus.folder / "procs"):
        path.chmod(0o1777)
    (lab.events / "log").chmod(0o666)
    lab.env |= python[1] | {"HOME": str(lab.work), "USER": "tester"}
    lab.env["PATH"] += f":{os.path.dirname(sys.executable)}"  # for the test's own commands

    def start(uid, *arguments, module=PACKAGE, **options):
        return lab.start(python[0], "-m", module, *arguments, **as_user(uid), **options)

    return start


def _link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
