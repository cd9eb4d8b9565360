from itertools import count

from gpan.serving.server import watched
from gpan.serving.server.watched import WatchedFiles


def test_a_url_that_is_slow_to_read_is_still_taken_up(monkeypatch):
    clock, version = [0.0], count()
    monkeypatch.setattr(watched, "time", type("Clock", (), {"monotonic": staticmethod(lambda: clock[0])}))

    def read():
        clock[0] += 2 * watched.URL_SECONDS
        return next(version)

    files = WatchedFiles(["memory://items.csv"], read)
    assert ([files.refresh(), files.refresh()], files.content) == ([False, True], 1)


def test_a_new_file_that_a_glob_matches_is_a_change(tmp_path):
    (tmp_path / "a.csv").touch()
    files = WatchedFiles([f"{tmp_path}/*.csv"], lambda: len(list(tmp_path.iterdir())))
    (tmp_path / "b.csv").touch()
    assert ([files.refresh(), files.refresh()], files.content) == ([False, True], 2)
