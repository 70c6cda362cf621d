"""Headless Chromium on a local file."""

import os
import subprocess
import tempfile


def chromium(page, width, height, *flags):
    quiet = "--no-first-run --disable-background-networking --disable-component-update --disable-sync"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [
            "chromium",
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--hide-scrollbars",
            *quiet.split(),
            *flags,
        ]
        command += [f"--user-data-dir={profile}", f"--window-size={width},{height}"]
        command += ["--no-sandbox"] if os.geteuid() == 0 else []  # it will not start as root otherwise
        return subprocess.run([*command, page.as_uri()], capture_output=True, text=True, check=True).stdout
