"""RecBole's speed on our training examples. `make .venv-recbole/ready` sets up its environment."""

import json
import subprocess
import tempfile
from pathlib import Path

import pandas as pd

from gpan.core.dataset import Dataset
from gpan.sessions.data import Examples

HERE = Path(__file__).resolve().parent
SAMPLE = 20_000


def recbole_speed(data: Dataset[Examples], model: str) -> tuple[int, float]:
    """Its best batch size, and the examples a second there."""
    train, items = data.train, data.sizes["items"]
    prefixes = train.prefixes[:: len(train) // SAMPLE].last(30)
    lists = [
        " ".join(map(str, prefixes.values[a:b].tolist()))
        for a, b in zip(prefixes.start, prefixes.end, strict=True)
    ]
    parts = {
        "train": (lists, train.targets[:: len(train) // SAMPLE].tolist()),
        "valid": (["0"] * items, range(items)),  # never trained on: it makes the catalogue whole
        "test": (["0"], [0]),
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sessions").mkdir()
        for name, (before, after) in parts.items():
            table = pd.DataFrame({"item_id_list:token_seq": before, "item_id:token": after})
            table.to_csv(
                Path(folder, f"sessions/sessions.{name}.inter"), sep="\t", index_label="session_id:token"
            )
        command = [HERE.parent / ".venv-recbole/bin/python", HERE / "recbole_speed.py", folder, model]
        printed = subprocess.check_output(command, cwd=folder, text=True)
    speeds = json.loads(printed.splitlines()[-1])
    best = max(speeds, key=speeds.get)
    return int(best), speeds[best]
