"""`gpan prune`: deletes the old versions of a registered model, and their files."""

from dataclasses import dataclass

from gpan.core.errors import InputError
from gpan.core.progress import Progress
from gpan.tracking.artifacts import Artifacts
from gpan.tracking.models import MODEL
from gpan.tracking.registry import PASSED, Registry, Version
from gpan.workflows.request import validate_name
from gpan.workflows.runs import run_lock


@dataclass(frozen=True)
class Pruning:
    """What `prune` returns, and prints with --json. After a dry run, it is what would have happened."""

    kept: list[int]
    deleted: list[int]
    freed_bytes: int


def prune(name: str, keep: int, progress: Progress, *, dry_run: bool) -> Pruning:
    """Run `gpan prune`. The runs stay, with their figures and decisions."""
    if not isinstance(keep, int) or keep < 0:
        raise InputError(f"--keep must be a whole number of at least 0, not {keep!r}.")
    with run_lock(f"retrain-{validate_name(name)}", None) as store:
        registry = Registry(store, name)
        versions = {int(version.version): version for version in registry.require_versions()}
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
    return Pruning(sorted(kept), deleted, size)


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
