import json
import resource
from pathlib import Path

import pytest

from gpan.catalog.models import configure
from gpan.core.errors import InputError
from gpan.recommender import Recommender
from tests.toys import recommender, small


@pytest.fixture(scope="module")
def model():
    return recommender(small(train__epochs=1))


@pytest.fixture
def saved(tmp_path):
    recommender(configure("pop")).save(tmp_path)
    return tmp_path


def test_saving_again_replaces_the_model_and_nothing_else(saved, model):
    (saved / "notes.txt").write_text("mine")
    model.save(saved)
    assert Recommender.load(saved).recommend([["5"]]).equals(model.recommend([["5"]]))
    assert sorted(path.name.split("-")[0] for path in saved.glob("[!.]*")) == [
        "manifest.json",
        "notes.txt",
        "vocabulary",
        "weights",
    ]


def test_a_save_that_runs_out_of_room_leaves_the_old_model(saved, model):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            model.save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Recommender.load(saved).model.config.name == "pop"


def test_a_save_cut_short_at_any_rename_leaves_the_old_model(saved, model, monkeypatch):
    rename, survived = Path.replace, 0
    while Recommender.load(saved).model.config.name == "pop":
        allowed = iter(range(survived))

        def dying(self, target, allowed=allowed):
            if next(allowed, None) is None:
                raise KeyboardInterrupt
            return rename(self, target)

        monkeypatch.setattr(Path, "replace", dying)
        try:
            model.save(saved)
        except KeyboardInterrupt:
            assert Recommender.load(saved).model.config.name == "pop"
            survived += 1
    assert survived >= 3


@pytest.mark.parametrize("pattern", ["weights-*", "vocabulary-*", "manifest.json"])
def test_a_damaged_file_is_named(saved, pattern):
    (path,) = saved.glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{path.name} is .*damaged"):
        Recommender.load(saved)


def test_a_newer_format_is_refused(saved):
    manifest = json.loads((saved / "manifest.json").read_text())
    (saved / "manifest.json").write_text(json.dumps(manifest | {"gpan_format": 99}))
    with pytest.raises(InputError, match=r"format 99.*Upgrade gpan"):
        Recommender.load(saved)


def test_somebody_elses_manifest_is_not_replaced(tmp_path, model):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(InputError, match="not a gpan model's"):
        model.save(tmp_path)
    assert (tmp_path / "manifest.json").read_text() == "{}"
