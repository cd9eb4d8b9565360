"""What every kind of stream must do. The fault suite runs these on Valkey."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pandas as pd

from gpan.ingest.events import read_events
from gpan.stream import events_in, open_stream, parse


def lines(*events):
    return "".join(f"{json.dumps({'time': 1_700_000_000_000_000} | event)}\n" for event in events).encode()


def stored(address):
    with closing(open_stream(address)) as stream:
        return events_in(parse(list(stream.batches())))


def writers_share_one_order_while_a_user_is_erased(address):
    def write(session):
        with closing(open_stream(address)) as stream:
            for number in range(60):
                stream.append(lines({"session": session, "item": str(number)}))

    with closing(open_stream(address)) as stream, ThreadPoolExecutor(3) as pool:
        assert not list(stream.batches())
        writing = pool.map(write, "abc")
        for _ in range(5):
            stream.append(lines({"user": "gone", "item": "x"}))
            assert stream.erase(["gone"]) == (1, {"gone"})
        list(writing)
        positions = [position for position, _ in stream.batches()]
        assert positions == sorted(set(positions))
        assert abs(positions[-1] / 1e9 - time.time()) < 60
        assert [position for position, _ in stream.batches(positions[99])] == positions[100:]
    items = stored(address).groupby("session")["item"].agg(list).to_dict()
    assert items == {session: list(map(str, range(60))) for session in "abc"}


def erasing_and_trimming_take_only_what_they_name(address):
    with closing(open_stream(address)) as stream:
        stream.append(lines({"session": "s", "item": "before signing in"}, {"session": "åsa", "item": "1"}))
        stream.append(lines({"user": "åsa", "session": "s", "item": "own"}, {"user": "åsa", "shown": ["2"]}))
        stream.append(lines({"user": "bo", "session": "s", "item": "2\n\r\u2028"}))
        positions = [position for position, _ in stream.batches()]
        assert stream.erase(["åsa", "nobody"]) == (3, {"åsa"})
        assert [position for position, _ in stream.batches()] == positions
        assert stored(address)["item"].tolist() == ["1", "2\n\r\u2028"]
        stream.trim(positions[2])
        assert stored(address)["user"].tolist() == ["bo"]


def it_is_a_log_in_which_an_event_counts_once(address):
    second, start = 10**6, 1_700_000_000_123_456
    with closing(open_stream(address)) as stream:
        stream.append(lines({"session": "007", "item": "01", "time": start}, {"session": "007", "shown": []}))
        assert read_events(address, "sessions").rows == 1
        stream.append(lines({"session": "007", "item": "01", "time": start}))
        for sent in (1, 2):
            order = {"session": "007", "id": "order", "time": start + sent * second}
            stream.append(lines(order | {"item": "02"}, order | {"item": "03"}))
        stream.append(lines({"user": "u", "item": "01", "time": start + 3 * second}))
        columns = read_events(address, "sessions").columns
    text = {role: columns[role].values.take(columns[role].codes).to_pylist() for role in ("session", "item")}
    assert text == {"session": ["007", "007", "007", "u"], "item": ["01", "02", "03", "01"]}
    assert pd.Timestamp(columns["time"][0]) == pd.Timestamp(start, unit="us")


CONTRACT = [
    writers_share_one_order_while_a_user_is_erased,
    erasing_and_trimming_take_only_what_they_name,
    it_is_a_log_in_which_an_event_counts_once,
]
