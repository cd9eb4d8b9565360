import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core.errors import InputError
from gpan.core.intervals import PerExampleMetric, paired_gain
from gpan.core.task import Evaluation
from gpan.experiments.designs import STUDIES, variant_configs
from gpan.experiments.report import write_report
from gpan.experiments.summary import AMAZON, DIGINETICA, TMALL, VariantResult, published, summarise
from gpan.experiments.tables import answer, sections
from gpan.training.checkpoint import Epoch, History
from tests.toys import MODELS

NAMED = {(study.name, study.task): study for study in STUDIES}
BASELINES, ABLATION, DEPTH = (NAMED[name, "sessions"] for name in ("baselines", "ablation", "depth"))
SPARSITY, REGULARIZATION = (NAMED[name, "ratings"] for name in ("sparsity", "regularization"))


def made_up(study, seeds=2):
    """Runs that get better from variant to variant, and with each step of the level."""
    rng, runs, configs = np.random.default_rng(0), [], variant_configs(study, MODELS, None, {}, {})
    names = {"sessions": ("hit_at_20", "mrr_at_20"), "ratings": ("rmse", "f1"), "topn": ("ndcg_at_20",)}[
        study.task
    ]
    epochs = tuple(
        Epoch(n, {"val/f1": n / 9, "val/rmse": 1 / n, "train/loss": 2 / n}, 9, 1.5) for n in (1, 2)
    )
    for place, variant in enumerate(study.variants):
        for seed in range(seeds):
            outcomes = {
                name: PerExampleMetric(rng.random(60) + place / 10, np.arange(60) // 3, 0) for name in names
            }
            tested = {name: own.metric for name, own in outcomes.items()}
            config = configs[variant.label].override({"seed": seed})
            runs.append(VariantResult(variant, config, History(epochs, epochs[1], True), tested, outcomes))
    return runs


@pytest.mark.parametrize("study", STUDIES, ids=lambda study: f"{study.name}-{study.task}")
def test_every_study_has_distinct_variants_and_a_page_that_needs_no_other_file(study, tmp_path):
    assert len(set(variant_configs(study, MODELS, None, {}, {}).values())) == len(study.variants)
    runs, source = made_up(study), "<script>alert(1)</script>.csv"
    rows = summarise(study, runs, DIGINETICA if study.task == "sessions" else AMAZON[0])
    write_report(tmp_path, study, runs, rows, {}, {"data": source})
    page = BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")
    assert [tag["src"][:22] for tag in page.select("[src], [href], script")] == ["data:image/png;base64,"]
    assert source in page.text
    assert page.select_one(".answer").text == answer(study, rows)
    assert ("Ours / the paper's" in page.text) == (study.task != "topn")
    assert not re.search(r"\bnan\b", page.text + (tmp_path / "table.md").read_text(), re.I)
    table = pd.read_csv(tmp_path / "table.csv")
    assert sorted(table["variant"]) == sorted(v.name for v in study.variants)
    assert table["model"].iloc[-1] == study.model.removeprefix("topn/")
    assert not study.axis or table.groupby("model")[study.axis].is_monotonic_increasing.all()


def test_the_baselines_are_every_model():
    assert {v.model for study in STUDIES if study.name == "baselines" for v in study.variants} == set(MODELS)


def test_a_row_has_the_mean_the_spread_and_the_interval_of_its_seeds():
    runs = made_up(ABLATION)
    first, _, full = summarise(ABLATION, runs, "other data")
    a, b, *_, c, d = (run.outcomes["hit_at_20"] for run in runs)
    gap = paired_gain(*(replace(x, values=(x.values + y.values) / 2) for x, y in ((a, b), (c, d))), 1)
    assert [
        first[f"{kind}/hit_at_20"] for kind in ("test", "std", "gap", "gap_low", "gap_high")
    ] == pytest.approx(
        [(a.metric + b.metric) / 2, abs(a.metric - b.metric) / 2**0.5, gap.value, gap.low, gap.high]
    )
    assert (first["seeds"], first["train_seconds"]) == (2, 3)
    assert not [key for key in full if key.startswith(("gap", "published"))]


@pytest.mark.parametrize("sessions", [1, 19, 20])
def test_an_interval_needs_twenty_sessions(sessions):
    runs, units = made_up(ABLATION), np.arange(60) % sessions
    runs = [
        replace(run, outcomes={k: replace(v, units=units) for k, v in run.outcomes.items()}) for run in runs
    ]
    first, *_ = rows = summarise(ABLATION, runs, "other data")
    assert ("gap/hit_at_20" in first, "gap_low/hit_at_20" in first) == (True, sessions == 20)
    assert ("no interval" in sections(ABLATION, rows, {})[1].markdown()) == (sessions < 20)


@pytest.mark.parametrize("stored", [0, 1, 6])
def test_the_networks_alone_have_tables_of_their_own_where_the_runs_have_those_figures(stored):
    runs = made_up(ABLATION)
    for at, run in list(enumerate(runs))[stored:]:
        halved = {name: replace(own, values=own.values / 2) for name, own in run.outcomes.items()}
        both = Evaluation(run.tested, run.outcomes).beside("network_", Evaluation({}, halved))
        runs[at] = replace(run, tested=both.metrics, outcomes=both.per_example)
    rows = summarise(ABLATION, runs, "other data")
    tables = {section.title: section.cells for section in sections(ABLATION, rows, {})}
    assert len(tables.get("The networks alone", ())) == {0: 3, 1: 2, 6: 0}[stored]
    assert ("Each network alone minus that of GPAN" in tables) == (not stored)
    for key in ("test", "gap", "gap_low") * (not stored):
        assert rows[0][f"{key}/network_mrr_at_20"] == pytest.approx(rows[0][f"{key}/mrr_at_20"] / 2)


def test_a_baseline_is_compared_with_the_gat_at_its_own_sparsity():
    rows = {(row["model"], row["sparsity"]): row for row in summarise(SPARSITY, made_up(SPARSITY, 1), "")}
    assert sorted(level for model, level in rows if model == "gat") == list(range(10, 100, 10))
    assert rows["mf", 30]["gap/f1"] == pytest.approx(rows["mf", 30]["test/f1"] - rows["gat", 30]["test/f1"])


def test_settings_go_to_the_models_that_have_them():
    from_file = {"model": "gpan", "train.lr": 0.5, "data.validation": 0.3}
    configs = variant_configs(BASELINES, MODELS, "paper", from_file, {"model.dim": 8})
    shared = {"data.validation": 0.3}
    assert configs["gpan"] == configure("gpan", from_file | {"model.dim": 8}, "paper")
    assert configs["narm"] == configure("narm", shared | {"model.dim": 8})
    assert configs["pop"] == configure("pop", shared)
    strength = variant_configs(REGULARIZATION, MODELS, None, {}, {"train.l2": 3})
    assert {name: c.train.l2 for name, c in strength.items()} == {"none": 0, "l2": 3, "dropout": 0, "both": 3}


@pytest.mark.parametrize(
    ("study", "preset", "from_file", "given", "message"),
    [
        (DEPTH, None, {}, {"model.layers": 2}, "sets model.layers itself"),
        (BASELINES, None, {}, {"model.dimm": 2}, "Did you mean 'model.dim'"),
        (BASELINES, None, {}, {"model.window": 100}, "For vsknn: model.window must"),
        (BASELINES, "papre", {}, {}, "Did you mean 'paper'"),
        (ABLATION, None, {"model": "gat"}, {}, "does not run"),
        (REGULARIZATION, None, {}, {"data.validation": 0}, "curves on validation"),
    ],
)
def test_settings_that_cannot_apply_are_refused(study, preset, from_file, given, message):
    with pytest.raises(InputError, match=message):
        variant_configs(study, MODELS, preset, from_file, given)


def test_published_figures_follow_the_data_and_not_its_name(real_data):
    def fingerprint(data, model):
        return load(data, configure(model)).split(configure(model)).report.fingerprint

    for name, figure in (("diginetica", 0.5396), ("nowplaying", 0.2264), ("tmall", 0.2827)):
        assert published(BASELINES, fingerprint(real_data / name, "gpan"))["gpan"]["hit_at_20"] == figure
    assert tuple(fingerprint(f"amazon-{name}", "gat") for name in ("music", "toys")) == AMAZON
    assert not published(DEPTH, TMALL)


def test_the_answer_calls_only_a_gap_clear_that_neither_the_sample_nor_the_seeds_explain():
    def row(variant, gap=0.0, reach=0.01, std=0.0):
        figures = {"test": 0.5 + gap, "std": std, "gap": gap, "gap_low": gap - reach, "gap_high": gap + reach}
        return {"variant": variant, "seeds": 2} | {f"{kind}/mrr_at_20": v for kind, v in figures.items()}

    rows = [
        row("pop", -0.2),
        row("narm", -0.005),
        row("stamp", 0.05, std=0.1),
        row("vsknn", 0.1),
        row("gpan"),
    ]
    assert answer(BASELINES, rows) == (
        "With a test mrr@20 of 0.5000, gpan is clearly worse than vsknn (0.6000); not clearly different from "
        "stamp (0.5500) and narm (0.4950); and clearly better than pop (0.3000)."
    )
    assert answer(BASELINES, rows[:2]).startswith("There is no answer until gpan has run; so far narm")


def test_the_answer_on_sparsity_knows_that_less_error_is_better():
    runs = [run for run in made_up(SPARSITY, 1) if run.variant.name in ("mean", "gat")]
    assert "better than every other model at no level, on one seed" in answer(
        SPARSITY, summarise(SPARSITY, runs, "")
    )
