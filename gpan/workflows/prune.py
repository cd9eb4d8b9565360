"""`gpan prune`: deletes the old versions of a registered model, their files, and old live events."""

import re
import time
from dataclasses import dataclass
from itertools import takewhile

from gpan.core.errors import InputError
from gpan.locations import Location
from gpan.stream import streams_of
from gpan.tracking.artifacts import Artifacts
from gpan.tracking.models import MODEL
from gpan.tracking.registry import PASSED, Registry, Version
from gpan.training.progress import Progress
from gpan.workflows.request import parse_duration, validate_name
from gpan.workflows.runs import run_lock


@dataclass(frozen=True)
class Pruning:
    """What `prune` returns, and prints with --json. After a dry run, it is what would have happened."""

    kept: list[int]
    deleted: list[int]
    freed_bytes: int
    events: int = 0
    """The live events and shown lists that were deleted."""


def prune(
    name: str, keep: int, progress: Progress, age: str | None, stream: Location | None, *, dry_run: bool
) -> Pruning:
    """Run `gpan prune`. The runs stay, with their figures and decisions."""
    if not isinstance(keep, int) or keep < 0:
        raise InputError(f"--keep must be a whole number of at least 0, not {keep!r}.")
    if stream and age is None:
        raise InputError("A stream may be your only log, so its events go only past --events-older-than AGE.")
    if age is not None and not re.search("[a-z]", str(age)):  # 90 would be seconds, and take nearly all
        raise InputError(f"--events-older-than needs a unit, as in 90d, and {age!r} has none.")
    seconds = None if age is None else parse_duration(age, "--events-older-than")
    with run_lock(f"retrain-{validate_name(name)}", None) as store:
        registry = Registry(store, name)
        versions = {int(version.version): version for version in registry.require_versions()}
        events = _prune_events(name, stream, seconds, dry_run) if seconds else 0
        kept = _reasons_to_keep(registry, versions, keep)
        deleted = [number for number in versions if number not in kept]
        # A model that was registered by hand, or under another name too, is not this name's to delete.
        in_use = {run for run, names in registry.names_by_run().items() if names != {name}}
        in_use |= {str(versions[number].run_id) for number in kept}
        files = {
            number: _files_of(versions[number])
            for number in deleted
            if MODEL in versions[number].tags and versions[number].run_id not in in_use
        }
        size = sum(sum(artifacts.sizes(folder).values()) for artifacts, folder in files.values())
        for number in sorted(kept):
            progress.message(f"Keeping version {number}: {kept[number]}.")
        if deleted:
            verb = "Would delete" if dry_run else "Deleting"
            progress.message(f"{verb} {size / 1e6:,.1f} MB, of versions {', '.join(map(str, deleted))}.")
        for number in [] if dry_run else deleted:
            if number in files:  # first, since nothing leads to them once the version is gone
                artifacts, folder = files[number]
                artifacts.delete(folder)
            registry.delete(versions[number])
    return Pruning(sorted(kept), deleted, size, events)


def _prune_events(name: str, given: Location | None, seconds: float, dry_run: bool) -> int:
    """Delete the lines that arrived over `seconds` ago, and return their number."""
    before = max(0, time.time_ns() - int(seconds * 10**9))
    count = 0
    for stream in streams_of(name, given):
        count += sum(lines.count(b"\n") for _, lines in takewhile(lambda b: b[0] < before, stream.batches()))
        if not dry_run:
            stream.trim(before)
    return count


def _reasons_to_keep(registry: Registry, versions: dict[int, Version], keep: int) -> dict[int, str]:
    """The `keep` before the champion are those that rollbacks lead to, and then the nearest by number."""
    champion = registry.champion()
    current = int(champion.version) if champion else max(versions) + 1
    earlier = dict.fromkeys(registry.rollback_order(max(keep, 1)), "a rollback leads to it")
    earlier.pop(current, None)
    for number in reversed(versions):
        if number < current and len(earlier) < keep:
            earlier.setdefault(number, f"one of the last {keep}")
    passed = [
        number for number in versions if number > current and versions[number].tags.get(PASSED) == "True"
    ]
    waiting = dict.fromkeys(passed[-1:], "the newest that passed the gate")
    return waiting | earlier | {number: f"the alias {alias}" for alias, number in registry.aliases().items()}


def _files_of(version: Version) -> tuple[Artifacts, str]:
    uri, _, folder = str(version.source).rpartition("/")
    return Artifacts(uri), folder
