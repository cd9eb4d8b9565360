"""What 0.2.0 left in GPAN_HOME, from generated data: half-done runs, a study and two champions.

MLflow's records are kept as JSON, since its database holds absolute paths and belongs to one MLflow version.
"""

import json
import re
from contextlib import closing

from mlflow.entities import Metric, Param, RunTag

from gpan.core.files import home
from gpan.tracking.store import TrackingStore
from tests.commands import ROOT

FORMAT_2 = ROOT / "tests/saved/format-2"
CLICKS, RATINGS = FORMAT_2 / "clicks.csv", FORMAT_2 / "ratings.csv"
SETTINGS = {
    "model.dim": 4,
    "model.heads": 2,
    "train.epochs": 2,
    "train.batch_size": 64,
    "train.negatives": 20,
    "train.precision": "fp32",
}


def restore():
    """Put them in the present GPAN_HOME. MLflow chooses new run ids, so every mention is rewritten."""
    stored = FORMAT_2 / "home"
    records = json.loads((stored / "mlflow.json").read_text())
    with closing(TrackingStore()) as store:
        client = store.client
        ids = {
            run["id"]: client.create_run(store.experiment_id, start, run_name=run["tags"]["mlflow.runName"])
            for start, run in enumerate(records["runs"], 1)
        }

    def renamed(text):
        return re.sub("|".join(ids), lambda old: ids[old[0]].info.run_id, text)

    records = json.loads(renamed(json.dumps(records)))
    for run in records["runs"]:
        client.log_batch(
            run["id"],
            [Metric(key, value, 0, step) for key, value, step in run["metrics"]],
            [Param(*param) for param in run["params"].items()],
            [RunTag(*tag) for tag in run["tags"].items()],
        )
        client.update_run(run["id"], run["status"])
    for path in (path for path in stored.glob("*/*/**/*") if path.is_file()):
        kind, run_id, *rest = renamed(str(path.relative_to(stored))).split("/")
        copy = home().joinpath(kind, run_id, *["artifacts"] * (kind == "artifacts"), *rest)
        copy.parent.mkdir(parents=True, exist_ok=True)
        content = path.read_bytes()
        if path.name in ("manifest.json", "result.json"):
            text = renamed(content.decode()).replace("GPAN_HOME", str(home()))
            content = text.encode()
        copy.write_bytes(content)
    for version in records["versions"]:
        name, run_id = version["name"], version["run_id"]
        client.create_registered_model(name)
        source = f"{client.get_run(run_id).info.artifact_uri}/model"
        made = client.create_model_version(name, source, run_id, version["tags"])
        for alias in version["aliases"]:
            client.set_registered_model_alias(name, alias, made.version)
    return {run["tags"]["mlflow.runName"]: run["id"] for run in records["runs"]}
