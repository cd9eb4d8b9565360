"""`gpan rollback` and `gpan promote`: moving the champion by hand."""

from contextlib import closing
from dataclasses import dataclass

from gpan.core.errors import InputError
from gpan.serving.loading import load_recommender
from gpan.tracking.registry import PASSED, Registry
from gpan.tracking.store import TrackingStore
from gpan.workflows.request import validate_name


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
        versions = {int(version.version): version for version in registry.require_versions()}
        passed = [n for n, version in versions.items() if version.tags.get(PASSED) == "True"]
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
