"""Each is refused with status 2, before Ray starts or a run is recorded."""

import subprocess
import sys

import pytest

from gpan.core.files import home


@pytest.fixture(autouse=True)
def nothing_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("GPAN_HOME", str(tmp_path / "home"))
    yield
    assert not (home() / "mlflow.db").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train gpam", "Did you mean 'gpan'"),
        ("train gpan --set model.layer=2", "Did you mean 'model.layers'"),
        ("train gpan --set model.layers", "KEY=VALUE"),
        ("train gpan --set train.lr=-1", "train.lr must be above 0"),
        ("train gpan --preset papre", "Did you mean 'paper'"),
        ("train gpan --data digintica", "Did you mean 'diginetica'"),
        ("train gpan --data /no/such/clicks.csv", "/no/such/clicks.csv"),
        ("train gpan --config /no/such.yaml", "/no/such.yaml"),
        ("train gpan --workers 0", "--workers must be at least 1"),
        ("train gpan --workers 4 --set train.batch_size=2", "cannot be shared by 4 workers"),
        ("train gpan --gpus 2", "--gpus 1 --workers N"),
        ("train gpan --gpus 0.5 --workers 2", "cannot share a GPU"),
        ("train gpan --cpus 1.5", "--cpus must be"),
        ("train gpan --name it's", "letters, digits"),
        ("train gpan --out /dev/null/model", "Cannot save a model"),
        ("train gpan --out /tmp/runtime_resources/working_dir_files/x/out", "temporary copy"),
        ("train gpan --storage /dev/null/checkpoints", "Cannot write checkpoints"),
        ("tune gpan --trials 0", "--trials must be"),
        ("tune gpan --time-budget soon", "--time-budget must be"),
        ("tune gpan --metric val/mrr_at_25", "Did you mean 'val/mrr_at_20'"),
        ("tune gpan --metric test/hit_at_20", "Test data decides nothing"),
        ("tune gpan --set data.validation=0", "data.validation must be above 0"),
        ("tune pop", "nothing to tune"),
        ("data demo --task rating", "Did you mean 'ratings'"),
        ("evaluate /no/such/model", "No model at"),
        ("recommend somewhere", "either ids"),
    ],
)
def test_a_bad_command_is_refused(cli, command, message):
    assert message in cli.refusal(*command.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "must map keys"),
        ("{}", "is empty"),
        ("train.lr: [2024-13-45]", "not valid YAML"),
        ("model.layers: {low: 1", "not valid YAML"),
        ("train.l2: [1]\ntrain.l2: [2]", "given twice"),
        ("model.layer: [1, 2]", "Did you mean 'model.layers'"),
        ("model.layers: 2", "not a range"),
        ("model.layers: {low: 1}", "Write {low"),
        ("model.layers: {low: 1, hihg: 3}", "Did you mean 'high'"),
        ("model.layers: {low: 3, high: 1}", "low <= high"),
        ("model.layers: {low: 1, high: 3, step: 0.5}", "whole number"),
        ("model.layers: {choices: []}", "Write {low"),
        ("model.dropout: {low: 0, high: 1}", "below 1"),
        ("train.l2: {low: 0, high: 1e-2, log: true}", "log"),
        ("train.schedule: {low: a, high: b}", "not a number"),
        ("seed: [1, 2]", "a lucky seed"),
        ("data.min_item_count: {low: 1, high: 5}", "Write {choices"),
    ],
)
def test_a_broken_search_space_is_refused(cli, tmp_path, content, message):
    (path := tmp_path / "space.yaml").write_text(content)
    refusal = cli.refusal("tune", "gpan", "--space", path)
    assert message in refusal
    assert str(path) in refusal


def test_help_imports_nothing_heavy():
    program = "import sys, gpan.cli; print(*{'torch', 'ray', 'mlflow', 'pandas', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


def test_the_core_imports_only_what_a_bare_gpu_box_has():
    barred = "ray mlflow optuna duckdb yaml filelock typer rich psutil joblib sklearn matplotlib fsspec"
    program = f"import sys; sys.modules.update(dict.fromkeys({barred.split()})); import gpan.catalog.models"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
