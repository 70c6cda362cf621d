"""Which jobs of one rule or sweep ran different code."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..history.file import PastRun
from ..model.job import Outcome
from ..model.origin import Checkout, Origin
from ..model.text import counted, plain, some_of

_SHORT = 10  # We show so many digits of a commit.
_MOST_SHOWN = 5  # versions of one rule


class Version(NamedTuple):
    checkout: Checkout | None
    scripts: tuple[tuple[str, str], ...]

    def in_words(self) -> str:
        scripts = [f"{plain(name)} as {plain(digest)}" for name, digest in self.scripts]
        return ", ".join([commit_in_words(self.checkout), *scripts])


Versions = dict[str, dict[Version, list[str]]]  # Each rule has its versions, and each of those its jobs.


def different_code(run: PastRun, earlier: Sequence[PastRun]) -> Versions:
    """Results that earlier runs have left count too, since a resumed sweep mixes them with the new ones."""
    same_work = [past for past in earlier if past.folder == run.folder and past.id]
    latest = {job.label: job for past in [*same_work, run] for job in past.last_attempts if job.origin}
    rules = {job.rule for job in run.jobs}
    by_rule: defaultdict[str, list[Outcome]] = defaultdict(list)
    for job in latest.values():
        if job.rule in rules and not job.failure:
            by_rule[job.rule].append(job)
    found = {rule: _versions(jobs) for rule, jobs in by_rule.items()}
    return {rule: versions for rule, versions in found.items() if versions}


def in_words(versions: Versions) -> list[str]:
    lines = []
    for rule, own in versions.items():
        lines.append(f"The jobs of {plain(rule)} ran different code:")
        for version, labels in list(own.items())[:_MOST_SHOWN]:
            lines.append(f"  {counted(len(labels), 'job')} with {version.in_words()}: {some_of(labels)}")
        if len(own) > _MOST_SHOWN:
            lines.append(f"  and {counted(len(own) - _MOST_SHOWN, 'further version')}, which --json lists")
    return lines


def as_json(versions: Versions) -> list[dict[str, object]]:
    return [
        {"rule": rule, **checkout_as_json(version.checkout), "scripts": dict(version.scripts), "jobs": labels}
        for rule, own in versions.items()
        for version, labels in own.items()
    ]


def checkout_as_json(checkout: Checkout | None) -> dict[str, str | None]:
    if not checkout:
        return {"commit": None, "uncommitted": None}
    return {"commit": checkout.commit, "uncommitted": checkout.uncommitted}


def commit_in_words(checkout: Checkout | None) -> str:
    if not checkout:
        return "an unknown commit"
    changes = f" and uncommitted changes {checkout.uncommitted}" if checkout.uncommitted else ""
    return plain(f"commit {checkout.commit[:_SHORT]}{changes}")


def _versions(jobs: list[Outcome]) -> dict[Version, list[str]]:
    """Return nothing unless some are known to differ. Jobs that name different scripts are meant to."""
    origins = [(job.label, job.origin) for job in jobs if job.origin]
    changed = _changed_scripts(origin for _, origin in origins)
    if not changed and len({origin.checkout for _, origin in origins} - {None}) < 2:
        return {}
    versions: defaultdict[Version, list[str]] = defaultdict(list)
    for label, origin in origins:
        scripts = tuple(pair for pair in origin.scripts.items() if pair[0] in changed)
        versions[Version(origin.checkout, scripts)].append(label)
    return dict(versions)


def _changed_scripts(origins: Iterable[Origin]) -> set[str]:
    digests: defaultdict[str, set[str]] = defaultdict(set)
    for origin in origins:
        for name, digest in origin.scripts.items():
            digests[name].add(digest)
    return {name for name, own in digests.items() if len(own) > 1}
