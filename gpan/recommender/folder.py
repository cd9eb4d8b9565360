"""The one saved format: a JSON manifest that names a vocabulary and safetensors weights. No pickle.

The files are named after their checksums and the manifest is replaced last, so a folder holds the
old model or the new one, whenever the writer dies.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors.torch import load_file
from torch import Tensor

from gpan.catalog.models import configure, model_class
from gpan.catalog.plugins import running_digest
from gpan.core.dataset import Vocabulary
from gpan.core.errors import InputError
from gpan.core.files import atomic_write, make_private, make_writable, sha256
from gpan.core.migrations import FORMAT
from gpan.core.model import Model
from gpan.events.learned import LearnedEvents
from gpan.items.catalogue import ItemCatalogue
from gpan.ranking.upgrade import upgraded
from gpan.recommender.record import TrainingRecord
from gpan.training.checkpoint import save_tensors
from gpan.training.layers import SparseEmbedding
from gpan.training.trainer import build_model

MANIFEST = "manifest.json"
Contents = tuple[
    Model[Any], dict[str, Vocabulary], dict[str, Any], TrainingRecord | None, ItemCatalogue | None
]
_OWN_FILE = re.compile(r"(weights|vocabulary|record|items|columns)-[0-9a-f]{12}\.(safetensors|json)")


def check_writable(folder: Path) -> None:
    """Refuse a folder where `write_model` would fail, or would replace somebody else's manifest."""
    make_writable(folder, "a model")
    if (folder / MANIFEST).exists() and b'"gpan_format"' not in (folder / MANIFEST).read_bytes():
        raise InputError(f"{folder} has a {MANIFEST} that is not a gpan model's. Choose another folder.")


def write_model(
    folder: Path,
    model: Model[Any],
    vocabularies: Mapping[str, Vocabulary],
    trained_on: Mapping[str, Any],
    record: TrainingRecord | None,
    items: ItemCatalogue | None,
) -> None:
    """Save a model to `folder`, replacing any earlier one atomically."""
    check_writable(folder)
    if code := running_digest(type(model)):
        trained_on = {"code": code, **trained_on}
    with FileLock(folder / ".lock"):
        save_tensors(model.state_dict(), weights := folder / ".weights.safetensors")
        ids = {name: known.ids.tolist() for name, known in vocabularies.items()}
        files = {
            "weights": _name_by_content(weights),
            "vocabulary": _write_json(ids, folder / ".vocabulary.json"),
        }
        if record:
            save_tensors(record.tensors(), hidden := folder / ".record.safetensors")
            files["record"] = _name_by_content(hidden)
        if items:
            columns, tensors = items.stored()
            save_tensors(tensors, hidden := folder / ".items.safetensors")
            files |= {
                "items": _name_by_content(hidden),
                "columns": _write_json(columns, folder / ".columns.json"),
            }
        in_use = {entry["name"] for entry in files.values()}
        if "users" in vocabularies:
            make_private(*(folder / name for name in in_use))
        manifest = {
            "gpan_format": FORMAT,
            "config": model.config.flat(),
            "sizes": model.sizes,
            "trained_on": trained_on,
            "files": files,
        }
        with atomic_write(folder / MANIFEST) as scratch:
            scratch.write_text(json.dumps(manifest, indent=2) + "\n")
        for path in folder.iterdir():
            if _OWN_FILE.fullmatch(path.name) and path.name not in in_use:
                path.unlink()


def read_model(folder: Path) -> Contents:
    """The model, on the CPU and ready to score; its vocabularies; its origin, record and item table.

    A save in another process deletes the files of the manifest that it replaces. The read then starts again.
    """
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not a saved model: it has no {MANIFEST}.")
    while True:
        before = (folder / MANIFEST).stat()
        try:
            return _read(folder, (folder / MANIFEST).read_bytes())
        except (InputError, OSError):
            after = (folder / MANIFEST).stat()
            if (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns):
                raise


def _read(folder: Path, text: bytes) -> Contents:
    try:
        manifest = json.loads(text)
        if manifest["gpan_format"] > FORMAT:
            raise InputError(
                f"{folder} is in format {manifest['gpan_format']}, newer than the {FORMAT} that this gpan "
                "reads. Upgrade gpan."
            )
        paths = {role: _verified(folder, entry) for role, entry in manifest["files"].items()}
        config = configure(manifest["config"]["model"], manifest["config"], format=manifest["gpan_format"])
        model = build_model(model_class(config.qualified_name), config, manifest["sizes"])
        _load_weights(model, upgraded(model, load_file(paths["weights"])))
        ids = json.loads(paths["vocabulary"].read_bytes())
        trained_on = {"format": manifest["gpan_format"], **manifest["trained_on"]}
        record = TrainingRecord.of(load_file(paths["record"])) if "record" in paths else None
        if cut := trained_on.pop("cut", None):  # up to format 2, all that a retrained model kept of its data
            trained_on |= {"rows": cut["rows"], "window": cut["window"]}
            record = TrainingRecord(
                LearnedEvents(cut["trained_until"], cut["timed"], horizon=cut["trained_until"])
            )
        vocabularies, items = {name: Vocabulary(known) for name, known in ids.items()}, None
        if "items" in paths:
            columns = json.loads(paths["columns"].read_bytes())
            items = ItemCatalogue.from_stored(columns, load_file(paths["items"]), vocabularies["items"])
        return model.eval(), vocabularies, trained_on, record, items
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{folder / MANIFEST} is damaged ({error!r}). Restore it, or train again."
        ) from error


def _load_weights(model: Model[Any], state: Mapping[str, Tensor]) -> None:
    """Embedding tables stay in the mapped file, so the processes of a server share them."""
    for name, module in model.named_modules():
        stored = state.get(f"{name}.weight") if isinstance(module, SparseEmbedding) else None
        if stored is not None and (stored.shape, stored.dtype) == (module.weight.shape, module.weight.dtype):
            module.get_parameter("weight").data = stored
    model.load_state_dict(state)


def file_names(folder: Path) -> list[str]:
    """The files that its manifest names, if it has one."""
    text = (folder / MANIFEST).read_text(errors="replace") if (folder / MANIFEST).is_file() else ""
    return [found[0] for found in _OWN_FILE.finditer(text)]


def _write_json(content: object, hidden: Path) -> dict[str, str]:
    with atomic_write(hidden) as scratch:
        scratch.write_text(json.dumps(content))
    return _name_by_content(hidden)


def _name_by_content(hidden: Path) -> dict[str, str]:
    digest = sha256(hidden)
    name = f"{hidden.stem.lstrip('.')}-{digest[:12]}{hidden.suffix}"
    hidden.replace(hidden.with_name(name))
    return {"name": name, "sha256": digest}


def _verified(folder: Path, entry: Mapping[str, str]) -> Path:
    path = folder / Path(entry["name"]).name
    if not path.is_file() or sha256(path) != entry["sha256"]:
        raise InputError(f"{path} is missing or damaged. Restore it, or train again.")
    return path
