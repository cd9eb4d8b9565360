import pickle
from pathlib import Path

import pytest

from gpan.catalog.benchmarks import is_benchmark, read_benchmark
from gpan.core.errors import InputError

SESSIONS = [[1, 5, 90], [5, 5], [5, 5, 1, 90], [1, 5]]
TEST = ([[1], [5, 777]], [777, 1])


def prefixes(longest_first):
    cuts = [(s[:n], s[n]) for s in SESSIONS for n in range(1, len(s))[:: -1 if longest_first else 1]]
    return [prefix for prefix, _ in cuts], [target for _, target in cuts]


def save(folder, protocol=None, **files):
    for name, value in files.items():
        (folder / f"{name}.txt").write_bytes(pickle.dumps(value, protocol))
    return folder


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("pair", [list, tuple])
@pytest.mark.parametrize("form", ["sessions", "both", "longest first", "shortest first"])
def test_every_form_of_folder(tmp_path, form, pair, protocol):
    """The ids have gaps, and the test part has an item that training never saw."""
    files = {"all_train_seq": pair(SESSIONS)} if form in ("sessions", "both") else {}
    files |= {} if form == "sessions" else {"train": pair(prefixes(form == "longest first"))}
    assert is_benchmark(save(tmp_path, protocol, test=pair(TEST), **files))
    read = read_benchmark(tmp_path)
    assert read.sessions == [list(map(str, session)) for session in SESSIONS]
    assert read.test == [["1", "777"], ["5", "777", "1"]]


def test_text_logs_of_the_same_names_are_no_benchmark(tmp_path):
    for name in ("train.txt", "test.txt"):
        (tmp_path / name).write_text("session,item\n1,2\n")
    assert not is_benchmark(tmp_path)


def test_a_pickle_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(InputError, match="only plain lists"):
        read_benchmark(save(tmp_path, all_train_seq=[Touch()], test=TEST))
    assert not (tmp_path / "ran").exists()


def test_a_file_cut_anywhere(tmp_path):
    whole = (save(tmp_path, all_train_seq=SESSIONS, test=TEST) / "test.txt").read_bytes()
    for size in range(len(whole)):
        (tmp_path / "test.txt").write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"test\.txt is cut off"):
            read_benchmark(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test": TEST}, "neither all_train_seq.txt nor train.txt"),
        ({"all_train_seq": SESSIONS}, r"Cannot read .*test\.txt"),
        ({"all_train_seq": [[1], []], "test": TEST}, "none of them empty"),
        ({"all_train_seq": [[1.5]], "test": TEST}, "of type float"),
        ({"all_train_seq": SESSIONS, "test": ([[1]], [1, 2])}, "equally long"),
        ({"train": ([[1, 2], [7], [3, 4]], [3, 8, 5]), "test": TEST}, "prefixes together"),
    ],
)
def test_wrong_contents(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_benchmark(save(tmp_path, **files))
