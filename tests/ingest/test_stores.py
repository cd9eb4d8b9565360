"""A store that fails is never taken for one that is empty, and an upload never damages an earlier one."""

import glob
import os
import signal
from pathlib import Path

import pytest

import gpan
from gpan import locations
from gpan.ingest.files import list_files
from gpan.workflows.outputs import Output
from tests.bucket import running_bucket
from tests.ingest.frames import read_events

TREE = ["a.csv", "b.txt", "day=1/a.csv", "day=1/deep/c.csv", "day=2/b.txt", "day=10/a.csv", "old[1]/a.csv"]
MODEL = Path(__file__).parents[1] / "saved/format-2/pop"


@pytest.fixture
def bucket():
    with running_bucket() as running:
        yield running


def add_days(bucket, count):
    for day in range(count):
        bucket.objects[f"clicks/day={day}/part.csv"] = f"session,item\n{day},a\n{day},b\n".encode()


def make_tree(folder):
    for name in TREE:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("session,item\n1,a\n")


def close_folder(monkeypatch, closed):
    """File modes would not stop root, who runs the tests in a container."""
    scandir = os.scandir

    def refusing(path):
        if path == str(closed):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)


@pytest.mark.parametrize(
    "pattern",
    ["*", "*.csv", "day=?", "day=*/a.csv", "*/*/*", "**", "**/*.csv", "**/deep", "day=[12]/**", "x*"],
)
def test_a_glob_finds_what_pythons_own_does_on_disk_and_in_a_bucket(pattern, tmp_path, bucket):
    make_tree(tmp_path)
    bucket.objects = {f"logs/{name}": b"." for name in TREE}
    matched = [Path(path) for path in glob.glob(pattern, root_dir=tmp_path, recursive=True)]  # noqa: PTH207
    expected = {name for name in TREE if any(Path(name).is_relative_to(path) for path in matched)}
    for place in (tmp_path / pattern, bucket.url(f"logs/{pattern}")):
        assert {file.inside for file in list_files(place)} == expected


def test_a_folder_whose_name_looks_like_a_glob_and_a_linked_one_are_read(tmp_path):
    make_tree(tmp_path)
    (tmp_path / "day=3").symlink_to(tmp_path / "old[1]")
    assert [file.inside for file in list_files(tmp_path / "old[1]")] == ["a.csv"]
    assert "day=3/a.csv" in [file.inside for file in list_files(tmp_path / "day=*/a.csv")]


@pytest.mark.parametrize("pattern", ["", "day=*", "*/*/*.csv", "**/*.csv"])
def test_a_subfolder_that_cannot_be_read_is_named(pattern, tmp_path, monkeypatch):
    make_tree(tmp_path)
    close_folder(monkeypatch, tmp_path / "day=1/deep")
    with pytest.raises(gpan.InputError, match=r"Permission denied: .*day=1/deep"):
        list_files(tmp_path / pattern)


@pytest.mark.parametrize(("closed", "pattern"), [("lost+found", ""), (".Trash", "*"), ("private", "day=*")])
def test_a_closed_folder_that_would_not_be_read_is_no_obstacle(closed, pattern, tmp_path, monkeypatch):
    make_tree(tmp_path)
    expected = list_files(tmp_path / pattern)
    (tmp_path / closed).mkdir()
    close_folder(monkeypatch, tmp_path / closed)
    assert list_files(tmp_path / pattern) == expected


def test_a_year_of_partitions_is_listed_in_a_few_requests(bucket):
    add_days(bucket, 365)
    assert len(list_files(bucket.url("clicks/"))) == 365
    assert len(bucket.requests) < 20


@pytest.mark.parametrize(
    ("key", "failing", "status"),
    [
        ("clicks/", {"continuation-token": "100"}, 503),
        ("clicks/day=*/*.csv", {"prefix": "clicks/day=1/"}, 400),
        ("clicks/day=1", {"prefix": "clicks/_delta_log/"}, 400),
    ],
)
def test_a_listing_that_fails_in_part_is_an_error(key, failing, status, bucket):
    add_days(bucket, 150)
    bucket.status = lambda method, key, query: status if failing.items() <= query.items() else None
    with pytest.raises(gpan.InputError, match="SLOW_DOWN" if status == 503 else "VALIDATION"):
        list_files(bucket.url(key))


@pytest.mark.parametrize(
    "command",
    [
        "data {url}",
        "data {folder}",
        "data {glob}",
        "data {web}",
        "recommend {folder} 3",
        "recommend {web} 3",
        "train pop --config {url}",
        "train pop --config {web}",
        "train pop --out {folder}",
    ],
)
def test_a_refusal_is_not_called_an_absence(command, bucket, cli):
    add_days(bucket, 1)
    bucket.status = lambda *request: 403
    key = "clicks/day=0/part.csv"
    places = {"url": bucket.url(key), "folder": bucket.url("clicks/"), "glob": bucket.url("clicks/day*")}
    message = cli.refusal(*command.format(**places, web=f"http://{bucket.address}/shop/{key}").split())
    assert ("HTTP status 403" if "web" in command else "ACCESS_DENIED") in message


def test_an_absence_is_called_one(bucket):
    with pytest.raises(gpan.InputError, match="no such file or folder"):
        list_files(bucket.url("clicks/"))


def test_access_to_one_partition_is_enough_to_read_it(bucket):
    add_days(bucket, 2)
    bucket.status = lambda method, key, query: None if "day=1" in query.get("prefix", key) else 403
    assert read_events(bucket.url("clicks/day=1/"), "sessions").table["item"].tolist() == ["a", "b"]


def test_a_model_goes_to_a_bucket_and_opens_from_there_and_over_the_web(bucket):
    model = gpan.load(MODEL)
    with Output.of(bucket.url("model")).folder() as folder:
        model.save(folder)
    assert len(bucket.files()) == 3
    for url in (bucket.url("model"), f"http://{bucket.address}/shop/model"):
        assert gpan.load(url).recommend([["3"]]).equals(model.recommend([["3"]]))


def upload(url, content):
    with locations.uploading(url) as file:
        file.write_bytes(content)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("store", ["s3", "memory", "file"])
def test_an_upload_that_is_cut_short_leaves_the_old_file_and_nothing_else(
    store, failure, bucket, tmp_path, monkeypatch
):
    def copy_a_part(source, copy, size):
        if copy.write(source.read(2)):
            raise failure

    url = bucket.url("out/next.csv") if store == "s3" else f"{store}://{tmp_path}/next.csv"
    upload(url, b"old rows")
    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, gpan.InputError)):
        patch.setattr(locations.shutil, "copyfileobj", copy_a_part)
        upload(url, b"new rows")
    assert locations.read_bytes(url) == b"old rows"
    assert [file.inside for file in list_files(url.replace("/next.csv", "/"))] == ["next.csv"]


@pytest.mark.parametrize("can_be_renamed", [True, False])
def test_ctrl_c_in_an_upload_of_several_parts_leaves_a_whole_file(can_be_renamed, bucket, monkeypatch):
    def interrupt(method, key, query):
        if query.get("partNumber") == "2":
            os.kill(os.getpid(), signal.SIGINT)

    bucket.objects["next.csv"], bucket.status, new = b"old rows", interrupt, bytes(24 << 20)
    monkeypatch.setattr(locations, "REQUEST_BYTES", 1 << 20)
    if not can_be_renamed:
        monkeypatch.setattr(locations, "MAX_MOVE_BYTES", 1 << 20)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            upload(bucket.url("next.csv"), new)
    finally:
        signal.signal(signal.SIGINT, before)
    sizes = {key: len(content) for key, content in bucket.files().items()}
    assert sizes == {"next.csv": len(b"old rows" if can_be_renamed else new)}
