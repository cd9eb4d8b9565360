import pandas as pd
import pytest
import torch

import gpan
from gpan.core.files import home
from gpan.tracking.connection import open_client
from gpan.training.progress import Progress
from gpan.workflows.request import Request
from gpan.workflows.train import train
from tests.commands import QUICK
from tests.toys import SMALL, walks

OPTIONS = {"overrides": SMALL | {"train.batch_size": 512}, "cpus": 1}


@pytest.fixture(scope="module")
def result():
    return gpan.train("gpan", **OPTIONS)


def test_a_run_logs_all_it_takes_to_repeat_it(result, tmp_path):
    client = open_client()
    run = client.get_run(result.run_id)
    assert (run.info.status, run.data.tags["gpan.role"]) == ("FINISHED", "train")
    assert {"version.torch", "version.gpan", "hardware.cpu", "gpan.resources"} <= set(run.data.tags)
    assert run.inputs.dataset_inputs[0].dataset.digest == run.data.tags["data.fingerprint"]
    assert [m.step for m in client.get_metric_history(result.run_id, "val/mrr_at_20")] == [1, 2]
    assert run.data.metrics["baseline/recent/test/hit_at_20"] == result.baselines["recent"]["test/hit_at_20"]
    assert gpan.train("gpan", overrides=run.data.params, cpus=1).metrics == result.metrics


def test_evaluate_gives_the_figures_that_training_reported(cli, result):
    again = cli.json("evaluate", result.run_id, "--data", "demo")
    of_training = ("train/loss", "val/network_mrr_at_20")
    assert again["metrics"] == pytest.approx(
        {k: v for k, v in result.metrics.items() if k not in of_training}
    )
    assert (again["run_id"], again["baselines"]) == (result.run_id, result.baselines)


def test_recommend_answers_as_the_library_does(cli, result, tmp_path):
    model = gpan.load(result.run_id)
    best = model.recommend([["3", "4"]], k=6)["item"].tolist()
    (tmp_path / "sold-out.txt").write_text(f"{best[0]}\r\n{best[1]}\r\n")
    flags = ["--exclude", f"@{tmp_path / 'sold-out.txt'}", "--allow", ",".join(best[:4]), "--allow", best[5]]
    answer = cli.json("recommend", result.model, 3, 4, "-k", 5, *flags)
    assert [row["item"] for row in answer["rows"]] == [best[2], best[3], best[5]]
    assert "Fallback" in cli.text("recommend", result.model, "[bold]nope")


def test_the_page_shows_the_baselines_and_where_the_model_is(cli, tmp_path):
    page = cli.text("train", "gpan", *QUICK, "--set", "train.epochs=1", "--out", tmp_path / "out")
    assert all(word in page for word in ("Test", "pop", "recent", str(tmp_path / "out"), "gpan ui"))
    assert len(gpan.load(tmp_path / "out").recommend([["3"]])) == 20


def test_an_interrupted_run_resumes_under_its_name(result):
    class Impatient(Progress):
        def epoch(self, epoch, metric):
            raise KeyboardInterrupt

    class Watchful(Progress):
        def epoch(self, epoch, metric):
            trained.append(epoch.number)

    request, trained, client = Request("gpan", name="cut-short", **OPTIONS), [], open_client()
    with pytest.raises(KeyboardInterrupt):
        train(request, Impatient())
    experiment = client.get_experiment_by_name("gpan").experiment_id
    (stopped,) = client.search_runs([experiment], "run_name = 'cut-short'")
    assert stopped.info.status == "KILLED"

    resumed = train(request, Watchful())
    assert (resumed.run_id, trained, resumed.metrics) == (stopped.info.run_id, [2], result.metrics)
    weights = [gpan.load(run.model).model.state_dict() for run in (resumed, result)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert [m.step for m in client.get_metric_history(resumed.run_id, "train/loss")] == [1, 2]
    assert not (home() / "checkpoints" / resumed.run_id).exists()

    assert train(request, Watchful()) == resumed
    assert trained == [2]
    with pytest.raises(gpan.InputError, match="other settings: seed was 0, not 1"):
        gpan.train("gpan", name="cut-short", seed=1, **OPTIONS)


def test_a_dataframe_trains_and_its_name_is_kept_from_other_data():
    table = pd.DataFrame([(s, item) for s, items in enumerate(walks(200, 30)) for item in items])
    table.columns = ["session", "item"]
    assert gpan.train("pop", table, name="frame").metrics["test/hit_at_20"] > 0
    with pytest.raises(gpan.InputError, match="other data"):
        gpan.train("pop", table[:-1], name="frame")


def test_a_nan_fails_the_run_with_status_1(cli):
    status, out, err = cli.run("train", "gpan", *QUICK, "--set", "train.lr=1e30", "--name", "nan", "--json")
    assert (status, out) == (1, "")
    assert "loss became nan" in err
    client = open_client()
    (run,) = client.search_runs([client.get_experiment_by_name("gpan").experiment_id], "run_name = 'nan'")
    assert run.info.status == "FAILED"
