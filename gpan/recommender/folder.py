"""The one saved format: a JSON manifest that names a vocabulary and safetensors weights. No pickle.

The two files are named after their checksums and the manifest is replaced last, so a folder holds the
old model or the new one, whenever the writer dies.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors.torch import load_file

from gpan.catalog.models import model_kind
from gpan.core.checkpoint import save_tensors
from gpan.core.contracts import Model
from gpan.core.dataset import Vocabulary
from gpan.core.errors import InputError
from gpan.core.files import make_writable, replacing, sha256
from gpan.core.trainer import build

FORMAT = 2
MANIFEST = "manifest.json"
_OWN_FILE = re.compile(r"(weights|vocabulary)-[0-9a-f]{12}\.(safetensors|json)")


def check_writable(folder: Path) -> None:
    """Refuse a place where `write` would fail, or would replace somebody else's manifest."""
    make_writable(folder, "a model")
    if (folder / MANIFEST).exists() and b'"gpan_format"' not in (folder / MANIFEST).read_bytes():
        raise InputError(f"{folder} has a {MANIFEST} that is not a gpan model's. Choose another folder.")


def write(
    folder: Path, model: Model[Any], vocabularies: Mapping[str, Vocabulary], trained_on: Mapping[str, Any]
) -> None:
    check_writable(folder)
    with FileLock(folder / ".lock"):
        save_tensors(model.state_dict(), weights := folder / ".weights.safetensors")
        with replacing(vocabulary := folder / ".vocabulary.json") as scratch:
            scratch.write_text(json.dumps({name: known.ids.tolist() for name, known in vocabularies.items()}))
        files = {"weights": _name_by_content(weights), "vocabulary": _name_by_content(vocabulary)}
        manifest = {
            "gpan_format": FORMAT,
            "config": model.config.flat(),
            "sizes": model.sizes,
            "trained_on": trained_on,
            "files": files,
        }
        with replacing(folder / MANIFEST) as scratch:
            scratch.write_text(json.dumps(manifest, indent=2) + "\n")
        in_use = {entry["name"] for entry in files.values()}
        for path in folder.iterdir():
            if _OWN_FILE.fullmatch(path.name) and path.name not in in_use:
                path.unlink()


def read(folder: Path) -> tuple[Model[Any], dict[str, Vocabulary], dict[str, Any]]:
    """The model, on the CPU and ready to score; its vocabularies; and what it was trained on."""
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} is not a saved model: it has no {MANIFEST}.")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["gpan_format"] > FORMAT:
            raise InputError(
                f"{folder} is in format {manifest['gpan_format']}, newer than the {FORMAT} that this gpan "
                "reads. Upgrade gpan."
            )
        paths = {role: _verified(folder, entry) for role, entry in manifest["files"].items()}
        kind = model_kind(manifest["config"]["model"])
        lacking = kind.since_format_1 if manifest["gpan_format"] == 1 else {}
        model = build(kind, kind.defaults.override({**lacking, **manifest["config"]}), manifest["sizes"])
        model.load_state_dict(load_file(paths["weights"]))
        ids = json.loads(paths["vocabulary"].read_bytes())
        return model.eval(), {name: Vocabulary(known) for name, known in ids.items()}, manifest["trained_on"]
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{folder / MANIFEST} is damaged ({error!r}). Restore it, or train again."
        ) from error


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
