"""A registered model's versions, by hand: `gpan rollback`, `gpan promote` and `gpan prune`."""

import time
from contextlib import closing
from dataclasses import dataclass
from itertools import takewhile

from gpan.core.errors import InputError
from gpan.locations import Location
from gpan.serving.loading import load_recommender
from gpan.stream import streams_of
from gpan.tracking.artifacts import Artifacts
from gpan.tracking.models import MODEL
from gpan.tracking.registry import Registry, Version, has_passed
from gpan.tracking.store import TrackingStore
from gpan.training.progress import Progress
from gpan.workflows.request import parse_age, validate_name
from gpan.workflows.runs import locked_registry


@dataclass(frozen=True)
class ChampionChange:
    """What `rollback` and `promote` return, and print with --json."""

    version: int
    """The champion now."""
    was: int | None
    """The champion before."""


def rollback(name: str) -> ChampionChange:
    """Give the alias back to the version that had it before. It stays there until `promote`."""
    with closing(TrackingStore()) as store:
        registry = Registry(store, validate_name(name))
        champion, earlier = registry.champion_and_predecessor()
        load_recommender(f"models:/{name}/{earlier}")  # a version whose files are gone must not serve
        registry.roll_back(champion, earlier)
        return ChampionChange(earlier, int(champion.version))


def promote(name: str, number: int | None) -> ChampionChange:
    """Make a version the champion, by default the newest that passed the gate, unless it was rolled back."""
    with closing(TrackingStore()) as store:
        registry = Registry(store, validate_name(name))
        versions = registry.require_versions()
        passed = [n for n, version in versions.items() if has_passed(version)]
        if (chosen := max(passed, default=0) if number is None else number) not in versions:
            missing = "no version that passed the gate" if number is None else f"no version {number}"
            raise InputError(f"{name} has {missing}. Give one of: {', '.join(map(str, versions))}.")
        if number is None and registry.was_rolled_back(versions[chosen]):
            raise InputError(
                f"Version {chosen} of {name}, the newest that passed the gate, was rolled back. Give the "
                f"number to promote, as in `gpan promote {name} N`: the champion's own keeps it and lifts "
                f"the hold. The versions are {', '.join(map(str, versions))}."
            )
        load_recommender(f"models:/{name}/{chosen}")
        return ChampionChange(chosen, registry.promote_by_hand(versions[chosen]))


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
    seconds = None if age is None else parse_age(age, "--events-older-than")
    with locked_registry(name) as registry:
        versions = registry.require_versions()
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
    passed = [number for number in versions if number > current and has_passed(versions[number])]
    waiting = dict.fromkeys(passed[-1:], "the newest that passed the gate")
    return waiting | earlier | {number: f"the alias {alias}" for alias, number in registry.aliases().items()}


def _files_of(version: Version) -> tuple[Artifacts, str]:
    uri, _, folder = str(version.source).rpartition("/")
    return Artifacts(uri), folder
