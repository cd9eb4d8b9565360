"""A user's own model class, from a folder that is not installed, and the rule for importing it."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest

import gpan
from gpan.catalog.models import model_class
from gpan.catalog.plugins import needed_files
from gpan.models.sequence.base import NeuralSessionModel
from gpan.tracking.connection import open_client
from tests.commands import BIN, QUICK, ROOT
from tests.toys import SMALL

NAME = "shop.models:MeanPool"


def run(*command, cwd, **variables):
    environment = os.environ | variables
    return subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with the example as shop/models.py, which notes each import, and its tuned model."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "shop").mkdir()
    note = f"open({str(folder / 'imported')!r}, 'w').close()\n"
    (folder / "shop/__init__.py").write_text(f"from .settings import PASSWORD\n{note}")
    (folder / "shop/settings.py").write_text("PASSWORD = 'hunter2'\n")
    (folder / "shop/layers.py").touch()
    example = (ROOT / "examples/own_model.py").read_text()
    (folder / "shop/models.py").write_text(f"{example}\nfrom . import layers\n")
    tuned = run(BIN / "gpan", "tune", NAME, "--trials=2", *QUICK, "--out=model", "--json", cwd=folder)
    assert tuned.returncode == 0, tuned.stderr
    (folder / "result.json").write_text(tuned.stdout)
    return folder


def test_it_is_tuned_over_its_own_space_and_loads_in_a_fresh_process_elsewhere(project, tmp_path):
    result = json.loads((project / "result.json").read_text())
    assert result["config"]["model"] == NAME
    assert len({trial["model.decay"] for trial in result["trials"]}) == 2
    assert result["metrics"]["test/mrr_at_20"] > 5 * result["baselines"]["pop"]["test/mrr_at_20"]
    answer = run(BIN / "gpan", "recommend", project / "model", "3", "--json", cwd=tmp_path)
    assert len(json.loads(answer.stdout)["rows"]) == 20


def test_a_folder_never_imports_a_class_that_the_user_has_not_asked_for(project, tmp_path):
    (project / "imported").unlink(missing_ok=True)
    command, elsewhere = (
        [sys.executable, "-m", "gpan", "recommend", "model", "3"],
        {"GPAN_HOME": str(tmp_path)},
    )
    refused = run(*command, cwd=project, **elsewhere)
    assert (refused.returncode, f"GPAN_MODELS={NAME}" in refused.stderr) == (2, True)
    assert not (project / "imported").exists()
    assert run(*command, cwd=project, GPAN_MODELS=NAME, **elsewhere).returncode == 0


def test_other_files_under_a_name_that_was_trusted_are_not_imported(project, tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(gpan.InputError, match="have not asked for"):
        gpan.load(project / "model")


def test_an_installed_entry_point_is_trusted(project, tmp_path):
    (info := tmp_path / "shop-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: shop\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[gpan.models]\nmine = {NAME}\n")
    variables = {"GPAN_HOME": str(tmp_path), "PYTHONPATH": f"{tmp_path}{os.pathsep}{project}"}
    assert run(BIN / "gpan", "recommend", project / "model", "3", cwd=tmp_path, **variables).returncode == 0


def test_its_mlflow_model_carries_its_code_and_no_other(project, tmp_path):
    run_id = json.loads((project / "result.json").read_text())["run_id"]
    folder = gpan.evaluate(run_id).run_id
    model = f"{os.environ['GPAN_HOME']}/artifacts/{folder}/artifacts/model"
    script = f"import mlflow.pyfunc as p; m = p.load_model({model!r}); print(len(m.predict(m.input_example)))"
    served = run(sys.executable, "-c", script, cwd=tmp_path, GPAN_HOME=str(tmp_path))
    assert served.stdout.split() == ["40"], served.stderr
    assert not (tmp_path / "trusted-models").exists()
    assert not [file for file in Path(model).rglob("*.py") if "hunter2" in file.read_text()]
    assert open_client().get_run(folder).data.tags["gpan.own_code"] == "shop/layers.py, shop/models.py"


@pytest.mark.parametrize(
    ("code", "needed"),
    [
        ("import json", []),
        ("from .parts.pool import mean", ["parts/pool", "sizes"]),
        ("from app.parts import pool", ["parts/pool", "sizes"]),
        ("import app.sizes as sizes", ["sizes"]),
        ("def later():\n    from app import sizes", ["sizes"]),
        ("from app.parts import scale", ["parts/__init__", "parts/scale"]),
        ("from . import PASSWORD", ["__init__", "settings"]),
        ("import app.sizes", ["__init__", "settings", "sizes"]),
        ("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from app import settings", []),
        ('if __name__ == "__main__":\n    import app.settings\nelse:\n    from . import sizes', ["sizes"]),
    ],
)
def test_a_class_needs_the_files_that_its_imports_lead_to(code, needed, tmp_path, monkeypatch):
    files = {
        "__init__": "from .settings import PASSWORD",
        "settings": "PASSWORD = 'hunter2'",
        "sizes": "WIDTH = 4",
        "parts/__init__": "from .scale import scale",
        "parts/scale": "def scale(): ...",
        "parts/pool": "from ..sizes import WIDTH\nmean = None",
        "models": f"{code}\nclass Mine: ...",
    }
    (tmp_path / "app/parts").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / f"app/{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        found = needed_files(import_module("app.models").Mine)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "app"]:
            del sys.modules[name]
    assert set(found) == {f"app/{name}.py" for name in ("models", *needed)}


def notebook_class():
    class Last(NeuralSessionModel):
        def encode(self, clicks, batch):
            return batch.last(clicks), None

    return Last


def test_a_class_from_a_notebook_joins_a_study():
    pop, last = gpan.study("baselines", only=["pop", notebook_class()], overrides=SMALL, parallel=1).rows
    assert (last["variant"], last["test/mrr_at_20"] > 5 * pop["test/mrr_at_20"]) == ("Last", True)


@pytest.mark.faults
def test_a_class_from_a_notebook_trains_on_ddp_workers():
    trained = gpan.train(model := notebook_class(), overrides=SMALL, workers=2, cpus=0.5)
    assert type(gpan.load(trained.model).model) is model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("nowhere.models:Mine", "No module named 'nowhere'"),
        ("json:Nothing", "has no attribute"),
        ("json:JSONDecoder", "is no model"),
        ("my model.py:Mine", "no import path"),
        (NeuralSessionModel, "must define encode"),
        (3, "a name or a class"),
    ],
)
def test_what_is_no_model_is_refused(model, message):
    with pytest.raises(gpan.InputError, match=message):
        gpan.train(model)


def test_a_second_folder_of_a_trusted_namespace_package_is_not_imported(tmp_path, monkeypatch):
    for folder in ("mine", "other"):
        (tmp_path / folder / "spread_out").mkdir(parents=True)
        shutil.copy(ROOT / "examples/own_model.py", tmp_path / folder / "spread_out/models.py")
    (tmp_path / "other/spread_out/models.py").write_text("raise SystemExit")
    gpan_with = partial(
        run, sys.executable, "-m", "gpan", PYTHONPATH=f"{ROOT}{os.pathsep}{tmp_path / 'mine'}"
    )
    assert gpan_with("space", "spread_out.models:MeanPool", cwd=tmp_path).returncode == 0
    for folder in ("mine", "other"):
        monkeypatch.syspath_prepend(tmp_path / folder)
    with pytest.raises(gpan.InputError, match="have not asked for"):
        model_class("spread_out.models:MeanPool")
