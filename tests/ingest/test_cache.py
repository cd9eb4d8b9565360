import os

import pandas as pd
import pytest

from gpan.ingest import cache, parse
from tests.ingest.frames import read_events


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("GPAN_HOME", str(tmp_path / "home"))
    (path := tmp_path / "log.csv").write_text("session,item,sku,event\n1,007,x,view\n1,7,y,cart\n")
    return path


def entries(log):
    return sorted((log.parent / "home" / "cache").iterdir())


def items(log, *arguments, **options):
    return read_events(log, "sessions", *arguments, **options).table["item"].tolist()


def test_the_second_read_parses_nothing(log, monkeypatch):
    first = read_events(log, "sessions", types=["view"])
    monkeypatch.delattr(parse, "read_table")
    second = read_events(log, "sessions", types=["view"])
    pd.testing.assert_frame_equal(first.table, second.table)
    assert (first.rows, first.dropped, first.notes) == (second.rows, second.dropped, second.notes)
    assert [entry.read_bytes()[:6] for entry in entries(log)] == [b"ARROW1"]


def test_a_change_that_keeps_size_and_date_is_seen(log):
    before = log.stat()
    assert items(log) == ["007", "7"]
    log.write_text(log.read_text().replace("007", "008"))
    os.utime(log, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert items(log) == ["008", "7"]


def test_settings_are_part_of_the_key(log):
    assert [items(log), items(log, "item=sku"), items(log, types=["cart"])] == [
        ["007", "7"],
        ["x", "y"],
        ["7"],
    ]


def test_a_damaged_entry_is_read_anew(log):
    items(log)
    (entry,) = entries(log)
    entry.write_bytes(entry.read_bytes()[:-40])
    assert items(log) == ["007", "7"]


def test_zeros_anywhere_in_an_entry_change_no_event(log):
    log.write_text("session,item\n" + "".join(f"{row // 3},sku{row % 701}\n" for row in range(3000)))
    expected = items(log)
    (entry,) = entries(log)
    whole = entry.read_bytes()
    for start in range(0, len(whole), 4096):
        entry.write_bytes((whole[:start] + bytes(4096) + whole[start + 4096 :])[: len(whole)])
        assert items(log) == expected
        assert entry.read_bytes() == whole
    entry.write_bytes(b"")
    assert items(log) == expected


def test_only_its_owner_can_read_an_entry(log):
    items(log)
    assert [entry.stat().st_mode & 0o077 for entry in entries(log)] == [0]


def test_the_entries_used_longest_ago_go(log, monkeypatch):
    items(log)
    (oldest,) = entries(log)
    os.utime(oldest, (1, 1))
    monkeypatch.setattr(cache, "MAX_BYTES", 2.5 * oldest.stat().st_size)
    items(log, "item=sku")
    items(log, "item=item")
    assert len(entries(log)) == 2 and not oldest.exists()


def test_one_more_day_parses_that_day_only_however_small_the_cache(log, monkeypatch):
    def day(number):
        (log.parent / "days" / f"{number}.csv").write_text(
            f"session,item\n{number},a\n{number + 1},b{number}\n"
        )

    (log.parent / "days").mkdir()
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    for number in range(40):
        day(number)
    items(log.parent / "days")
    day(40)
    parsed, read_table = [], parse.read_table
    monkeypatch.setattr(
        parse, "read_table", lambda name, *more: parsed.append(name) or read_table(name, *more)
    )
    cached = read_events(log.parent / "days", "sessions").table
    assert parsed == [str(log.parent / "days" / "40.csv")]
    pd.testing.assert_frame_equal(cached, read_events(log.parent / "days", "sessions", cached=False).table)


def test_a_home_that_cannot_be_written_only_costs_time(log):
    (log.parent / "home").touch()
    assert items(log) == items(log) == ["007", "7"]
