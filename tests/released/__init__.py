"""The files that each release wrote, and the names that it offered."""

from pathlib import Path

VERSIONS = ("0.1", "0.2", "0.3")
FIXTURES = Path(__file__).with_name("fixtures")
