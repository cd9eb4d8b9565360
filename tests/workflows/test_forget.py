"""`gpan forget` and `gpan prune`, on a store of their own."""

import json
import shutil
from contextlib import closing

import pandas as pd
import pytest

import gpan
from gpan.core.files import home
from gpan.experiments.page import render_page
from gpan.ingest.events import read_events
from gpan.ingest.forgotten import FORGOTTEN, Forgotten, salted_hash
from gpan.serving.server.follower import RegistryFollower
from gpan.stream import default_folder, open_stream, remember
from gpan.tracking.connection import open_client
from gpan.tracking.models import MODEL
from gpan.tracking.registry import PASSED, REASON, REPLACES, Registry
from gpan.tracking.store import TrackingStore
from tests.stored import FORMAT_3, format_3, restore
from tests.streams import lines, stored

USER = "åsa&o'neil_77*@example.com"
VIEWS = pd.read_csv(FORMAT_3 / "views.csv")


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPAN_HOME", str(folder := tmp_path_factory.mktemp("empty")))
        open_client()
    return folder / "mlflow.db"


@pytest.fixture(autouse=True)
def store(empty_store, tmp_path, monkeypatch):
    monkeypatch.setenv("GPAN_HOME", str(tmp_path / "home"))
    home().mkdir()
    shutil.copy(empty_store, home())
    with closing(TrackingStore()) as store:
        yield store


def holding(text):
    return [path for path in home().rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_nothing_readable_is_left_and_later_nights_and_the_server_do_without(cli, store, tmp_path):
    views, log = VIEWS.replace({"user": {"u017": USER}}), tmp_path / "views.csv"
    for rows in (1700, 2000):
        views[:rows].to_csv(log, index=False)
        assert gpan.retrain("shop", log, model="ease", task="topn", margin=0.5).promoted
    apart = gpan.train("pop", log, task="topn")
    note = f"The first is user {USER!r}, item 'p003'"
    with (run := store.start("noted", "study", {})).running():
        run.log(tags={REASON: note})
        run.describe(note)
        run.log_text("decision.json", json.dumps({"reason": note}))
        run.log_text("report.html", render_page("", "", "", {}, [], {"duplicates": note}))
    store.client.delete_run(run.id)
    server = RegistryFollower("models:/shop@champion")
    before = server.model.recommender.recommend([USER, "u001"])
    assert {path.relative_to(home()).parts[0] for path in holding("neil_77")} >= {
        "artifacts",
        "cache",
        "mlflow.db",
        "serving",
    }
    assert not [
        path for path in holding("neil_77") if "vocabulary" in path.name and path.stat().st_mode & 0o007
    ]

    erasure = cli.json("forget", "shop", "--user", USER)

    assert not holding("neil_77")
    assert not [path for path in holding('"u0') + holding('"u1') if path.stat().st_mode & 0o007]
    assert (erasure["versions"], erasure["models"]) == ([1, 2], 4)
    assert "views.csv" in erasure["not_reached"][0]
    assert server.refresh()
    after = server.model.recommender.recommend([USER, "u001"])
    assert (before["fallback"].sum(), after["fallback"].tolist()) == (0, [True] * 20 + [False] * 20)
    pd.testing.assert_frame_equal(after[20:], before[20:])
    assert gpan.load(apart.model).recommend([USER])["fallback"].all()
    assert store.client.get_run(run.id).data.tags[REASON] == "The first is user (forgotten), item 'p003'"
    assert gpan.retrain("shop", log).decision == "no_new_events"
    views.to_csv(log, index=False)
    assert gpan.retrain("shop", log, margin=0.5).promoted
    assert len(gpan.load("models:/shop/3").vocabularies["users"]) == views["user"].nunique() - 1
    assert gpan.rollback("shop").version == 2
    assert not holding("neil_77")


def test_a_champion_and_checkpoints_of_an_earlier_release_are_erased(store):
    runs = restore(format_3("home"))
    with pytest.warns(UserWarning, match="1 of the 2 ids"):
        erasure = gpan.forget("grocer", ["u017", "U018"])
    assert (erasure.versions, erasure.checkpoints) == ([1], 1)
    assert {path.name for path in (home() / "checkpoints").iterdir()} == {
        runs["half-clicks"],
        runs["half-tuning"],
    }
    assert any("outlet" in place for place in erasure.not_reached)
    assert not holding('"u017"')
    assert gpan.load("models:/grocer@champion").recommend(["u017", "u018"], 1)["fallback"].tolist() == [
        True,
        False,
    ]


def register(store, name, model=None, **tags):
    """A version whose model is a copy of a saved folder, or else a file of 1,000 bytes."""
    run = store.start("challenger", "train", {})
    run.log_text("model/filler", "x" * 1000)
    if model:
        run.log_folder(model, "model/data/recommender")
    tags = {PASSED: tags.get("passed", True), REPLACES: tags.get("replaces", "")}
    return Registry(store, name).register(f"runs:/{run.id}/model", tags)


def test_a_damaged_version_fails_the_command_after_the_rest_is_erased_and_other_models_are_left(cli, store):
    for name in ("shop", "shop", "other"):
        version = register(store, name, format_3("topn-pop"))
    next((home() / "artifacts" / Registry(store, "shop").versions()[1].run_id).rglob("weights-*")).unlink()
    status, _, message = cli.run("forget", "shop", "--user", "u017")
    assert (status, "missing or damaged" in message) == (1, True)
    assert gpan.load("models:/shop/1").recommend(["u017"])["fallback"].all()
    assert not gpan.load(version.tags[MODEL]).recommend(["u017"])["fallback"].any()
    assert "No model named 'shopp'" in cli.refusal("forget", "shopp", "--user", "u017")
    assert "Give the id" in cli.refusal("forget", "shop", "--user", " ")


@pytest.mark.parametrize(
    ("task", "header", "spelling"),
    [
        ("topn", "user", "{}"),
        ("topn", "user", "{}.0"),
        ("sessions", "session", " {} "),
        ("sessions", "both", "{}"),
    ],
)
def test_a_forgotten_users_rows_are_neither_read_nor_cached(tmp_path, task, header, spelling):
    numbers = [918273645 if user == "u017" else int(user[1:]) + 1 for user in VIEWS["user"]]
    ids = [spelling.format(number) for number in numbers]
    columns = (
        {"session": [f"{user}-visit" for user in ids], "user": ids} if header == "both" else {header: ids}
    )
    table = VIEWS.drop(columns="user").assign(**columns)
    table.to_csv(tmp_path / "log.csv", index=False)
    forgotten = Forgotten((salted_hash("salt", "918273645"),), ("salt",))
    for _ in ("parsed", "cached"):
        events = read_events(tmp_path / "log.csv", task, forgotten=forgotten)
        items = events.columns["item"]
        assert items.values.take(items.codes).to_pylist() == VIEWS["item"][VIEWS["user"] != "u017"].tolist()
        assert events.dropped == {FORGOTTEN: (VIEWS["user"] == "u017").sum()}
    (entry,) = (home() / "cache").iterdir()
    assert b"918273645" not in entry.read_bytes()
    assert (918273645).to_bytes(8, "little") not in entry.read_bytes()


def stored_models():
    return len(list(home().glob("artifacts/*/artifacts/model")))


def test_prune_keeps_what_aliases_and_rollbacks_need_and_frees_the_rest(cli, store):
    """The champions were 1, 2, 4 and 6. Then 7 and 8 were held, and 9 failed as 3 and 5 had."""
    for replaces, passed in [("", 1), (1, 1), (2, 0), (2, 1), (4, 0), (4, 1), (6, 1), (6, 1), (6, 0)]:
        register(store, "shop", replaces=replaces, passed=bool(passed))
    for alias, number in (("champion", "6"), ("pinned", "1")):
        store.client.set_registered_model_alias("shop", alias, number)
    shared = Registry(store, "shop").versions()[2]
    Registry(store, "other").register(shared.tags[MODEL], {})

    assert gpan.prune("shop", 4, dry_run=True).kept == [1, 2, 4, 5, 6, 8]
    status, _, said = cli.run("prune", "shop", "--keep", 2, "--dry-run")
    assert (status, "versions 3, 5, 7, 9." in said, stored_models()) == (0, True, 9)
    pruning = cli.json("prune", "shop", "--keep", 2)
    assert pruning == {"kept": [1, 2, 4, 6, 8], "deleted": [3, 5, 7, 9], "freed_bytes": 3000, "events": 0}
    assert [int(version.version) for version in Registry(store, "shop").versions()] == pruning["kept"]
    assert stored_models() == 6
    assert gpan.prune("shop", 0).kept == [1, 4, 6, 8]
    assert int(register(store, "shop").version) == 10
    assert "at least 0" in cli.refusal("prune", "shop", "--keep=-1")
    assert "No model named" in cli.refusal("prune", "shopp", "--keep=1")


def test_prune_keeps_the_newest_where_there_is_no_champion(store):
    for _ in range(3):
        register(store, "shop", passed=False)
    assert (gpan.prune("shop", 2).deleted, stored_models()) == ([1], 2)


def test_the_stream_is_the_nights_log_and_forget_and_prune_reach_it(cli, store, tmp_path):
    views = VIEWS.replace({"user": {"u017": USER}})
    events = [
        {"user": user, "item": item, "time": 1_700_000_000_000_000 + number * 10**7}
        for number, (user, item) in enumerate(zip(views["user"], views["item"], strict=True))
    ]
    folders = default_folder("shop"), tmp_path / "used here", tmp_path / "used elsewhere"
    for folder in folders:
        with closing(open_stream(folder)) as stream:
            stream.append(lines(*events))
    remember("shop", open_stream(folders[1]))
    assert gpan.retrain("shop", folders[0], model="pop", task="topn").promoted
    assert gpan.load("models:/shop@champion").trained_on["read"]["rows"] == len(events)

    own = int((views["user"] == USER).sum())
    assert cli.json("forget", "shop", "--user", USER)["events"] == 2 * own
    assert not holding("neil_77")
    assert gpan.forget("shop", USER, events=folders[2]).events == own
    with pytest.raises(gpan.TrainingError, match="no stream of events in"):
        gpan.forget("shop", USER, events=tmp_path / "misspelt")

    left = len(events) - own
    assert gpan.prune("shop", 0).events == gpan.prune("shop", 0, events_older_than="1d").events == 0
    for options in ({"events_older_than": "90"}, {"events": folders[2]}):
        with pytest.raises(gpan.InputError, match="--events-older-than"):
            gpan.prune("shop", 0, **options)
    assert cli.json("prune", "shop", "--keep=0", "--events-older-than=1ms", "--dry-run")["events"] == 2 * left
    assert [len(stored(folder)) for folder in folders] == [left] * 3
    assert gpan.prune("shop", 0, events_older_than="1ms").events == 2 * left
    assert [len(stored(folder)) for folder in folders] == [0, 0, left]
