import csv

import pandas as pd
import pytest

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core.errors import InputError
from gpan.serving import bulk
from gpan.tasks.sessions.data import sessions_of
from gpan.tasks.sessions.log import SessionLog
from gpan.training.progress import Progress
from tests.toys import recommender

ITEMS = ["007", "7", "NA", "=1+1", "-5", "@SUM(A1)", 'a,"b"', "é"]
READERS = {
    ".csv": lambda path: pd.read_csv(path, dtype={"session": str, "item": str}, keep_default_na=False),
    ".tsv": lambda path: pd.read_table(path, dtype={"session": str, "item": str}, keep_default_na=False),
    ".jsonl": lambda path: pd.read_json(path, lines=True, dtype=False),
    ".parquet": pd.read_parquet,
}


def recommend_file(model, input, output, on_progress=lambda *_: None, on_note=lambda _: None, **options):
    progress = Progress()
    progress.advance = lambda _, done, total: on_progress(done, total)
    progress.message = on_note
    return bulk.recommend_file(model, input, output, progress, **options)


@pytest.fixture(scope="module")
def recent():
    sessions = sessions_of([ITEMS[: n + 2] for n in range(len(ITEMS))])
    config = configure("recent", {"data.validation": 0, "data.event_types": "view"})
    return recommender(config, SessionLog.of("toy", sessions, sessions))


@pytest.fixture
def run(tmp_path):
    def run(model, content, output="out.parquet", **options):
        (tmp_path / "in.txt").write_text(content, encoding="utf-8")
        rows = recommend_file(model, str(tmp_path / "in.txt"), tmp_path / output, **options)
        written = READERS[(tmp_path / output).suffix](tmp_path / output)
        assert rows == len(written)
        return written

    return run


@pytest.mark.parametrize("kind", READERS)
def test_the_file_holds_what_recommend_gives(recent, run, monkeypatch, kind):
    monkeypatch.setattr(bulk, "BATCH_QUERIES", 2)
    content, steps = "session,item,time\n09,7,9\n9,gone,2\n09,NA,3\n1,é,4\n09,gone,5\n", []
    options = {"k": 2, "exclude": iter(["007"]), "on_progress": lambda *step: steps.append(step)}
    written = run(recent, content, f"out{kind}", **options)
    expected = recent.recommend([["NA", "gone", "7"], ["gone"], ["é"]], 2, exclude=["007"])
    assert written.pop("session").tolist() == ["09", "09", "9", "9", "1", "1"]
    pd.testing.assert_frame_equal(written, expected.drop(columns="query"), check_dtype=False)
    assert written["fallback"].tolist() == [False, False, True, True, False, False]
    assert steps == [(2, 3), (3, 3)]


def test_a_batch_is_bounded_by_its_rows(recent, run, monkeypatch):
    monkeypatch.setattr(bulk, "BATCH_ROWS", 16)
    content, done = "session,item\n" + "".join(f"{9 - n},7\n" for n in range(5)), []
    written = run(recent, content, k=1000, on_progress=lambda count, _: done.append(count))
    assert (done, written["session"].unique().tolist()) == ([2, 4, 5], list("98765"))


def test_a_visitor_is_answered_for_their_latest_session(recent, run):
    content = "visitor,item,time\nv,NA,2024-01-02 10:00\nv,é,2024-01-01 10:00\nv,7,2024-01-02 10:05\n"
    written = run(recent, content, exclude_seen=True)
    assert set(written["user"]) == {"v"}
    assert set(ITEMS) - set(written["item"]) == {"NA", "7"}


def test_only_the_models_event_types_count_and_no_session_is_lost(recent, run):
    written = run(recent, "session,item,event\n1,é,view\n1,NA,cart\n2,NA,cart\n3,,view\n", k=1)
    assert written["item"][0] == "é"
    assert written[["session", "fallback"]].to_numpy().tolist() == [["1", False], ["2", True], ["3", True]]


def test_ids_do_not_become_formulas(recent, run, tmp_path):
    run(recent, "session,item\n+cmd,7\n", "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["session"] for row in rows} == {"'+cmd"}
    assert {row["item"] for row in rows} == {"007", "7", "NA", "'=1+1", "-5", "'@SUM(A1)", 'a,"b"', "é"}


@pytest.mark.parametrize(
    "content", ["{0}\nnew one\n{0}\n", "User ID\n{0}\nnew one\n", "item,user\na,{0}\nb,new one\n"]
)
def test_users_of_a_rating_model(run, content):
    config = configure("bias")
    model = recommender(config, load("demo", config))
    user = model.vocabularies["users"].ids[0]
    written, expected = run(model, content.format(user), k=2), model.recommend([user, "new one"], 2)
    assert written.pop("user").tolist() == [user, user, "new one", "new one"]
    pd.testing.assert_frame_equal(written, expected.drop(columns="query"))


@pytest.mark.parametrize("kind", [".csv", ".parquet"])
def test_filters_that_leave_nothing_leave_the_header(recent, run, kind):
    written = run(recent, "session,item\n1,7\n", f"out{kind}", allow=[])
    assert (len(written), list(written)) == (0, ["session", "rank", "item", "score", "fallback"])


def test_an_interrupted_run_keeps_the_old_output(recent, run, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "out.parquet").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        run(recent, "session,item\n1,7\n", on_progress=interrupt)
    assert (tmp_path / "out.parquet").read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"in.txt", "out.parquet"}


@pytest.mark.parametrize(
    ("output", "k", "message"),
    [
        ("out.xls", 1, "ends in one of"),
        ("in.csv", 1, "the input too"),
        ("/dev/null/out.csv", 1, "Cannot write"),
        ("out.csv", 0, "k must be"),
    ],
)
def test_bad_arguments(recent, tmp_path, output, k, message):
    (tmp_path / "in.csv").write_text("session,item\n1,7\n")
    with pytest.raises(InputError, match=message):
        recommend_file(recent, str(tmp_path / "in.csv"), tmp_path / output, k=k)


@pytest.mark.parametrize(
    ("input", "output"), [("", "out.csv"), ("*.csv", "in.csv"), ("?n.csv", "on.csv"), ("*", "a/b.csv")]
)
def test_the_output_stays_out_of_the_input(recent, tmp_path, input, output):
    (tmp_path / "in.csv").write_text("session,item\n1,7\n")
    with pytest.raises(InputError, match="part of it"):
        recommend_file(recent, str(tmp_path / input), tmp_path / output)
    assert recommend_file(recent, str(tmp_path / "i*.csv"), tmp_path / "out.csv", k=1) == 1


def test_an_id_with_a_line_break_or_an_escape_stays_one_cell_of_text(recent, run, tmp_path, cli):
    odd = ["a\r=cmd", "b\n+1", "\x1b[2Jc"]
    written = run(recent, "session,item\n" + "".join(f'"{n}","{n}"\n' for n in odd), "out.csv", k=1)
    assert written["session"].tolist() == written["item"].tolist() == odd
    recent.save(tmp_path / "model")
    page = cli.text("recommend", tmp_path / "model", *odd)
    assert ("\x1b" in page, "\r" in page, r"\x1b[2Jc" in page) == (False, False, True)


def test_rows_without_an_id_are_counted(recent, run):
    notes = []
    run(recent, "session,item\n" + "1,7\n" * 30 + "NULL,7\n", on_note=notes.append)
    assert "1 rows: the first is" in notes[0]
    assert "line 32" in notes[0]


def test_ray_data_writes_the_same_file_with_the_same_filters(recent, tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "BATCH_QUERIES", 7)
    clicks = pd.DataFrame({"session": [n // 3 for n in range(150)], "item": (ITEMS * 19)[:150]})
    clicks.to_csv(source := tmp_path / "in.csv", index=False)
    options = {"k": 3, "exclude": ["007"], "exclude_seen": True}
    here, on_ray = tmp_path / "here.parquet", tmp_path / "ray.parquet"
    assert recommend_file(recent, str(source), here, **options) == 150
    assert recommend_file(recent, str(source), f"file://{on_ray}", workers=1, **options) == 150
    assert here.read_bytes() == on_ray.read_bytes()
    with pytest.raises(InputError, match="--workers must be"):
        recommend_file(recent, str(source), here, workers=0)
