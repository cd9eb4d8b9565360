"""`gpan serve` under a load from this process, on loopback. Each request is one query, with k=20.

    python benchmarks/serving.py diginetica requests events --model FOLDER
    python benchmarks/serving.py session-rec replay
    python benchmarks/serving.py 5000000 index requests --model FOLDER

`index` runs in this process, and sets FAISS's lists against a full scan's, at any size.
--model is as for pages.py. A number in place of a set is a generated catalogue of so many items. Its counts
and its ranker are fitted, but its network keeps its first weights, which take as long to score.
"""

import argparse
import asyncio
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
import uvloop
from measuring import ROOT, Usage, figures_text, free_port, show, variables_for
from numpy.typing import NDArray
from sets import SETS, arguments, log_of, sample_queries, saved_model

import gpan
from gpan.catalog.models import configure, model_class
from gpan.core import index
from gpan.core.errors import UnknownIdWarning
from gpan.core.metrics import Metrics
from gpan.events.events import Events
from gpan.recommender import Recommender
from gpan.tasks.sessions.data import sessions_from
from gpan.tasks.sessions.log import SessionLog
from gpan.training.trainer import build_model

HOST, K, QUERIES = "127.0.0.1", 20, 5000
CLIENTS, CONNECTIONS, RATES = 32, 200, (500, 1000, 2000)
EVENT_RATES, EVENT_BATCH, PROBES, DELAYS = (10_000, 25_000, 50_000), 1000, 20, 15
TIMED_CALLS = 300
REPLAY_STEP, REPLAY_QUERIES = "5min", 30
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


# A generated catalogue


def generated_clicks(items: int, sessions: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The clicks, and the sessions' lengths. Half follow Zipf's law, and half go round the catalogue."""
    rng = np.random.default_rng(sessions)
    lengths = 1 + rng.geometric(0.25, sessions)
    clicked = (items ** rng.random(lengths.sum())).astype(np.int64) - 1
    clicked[::2] = np.resize(rng.permutation(items), len(clicked[::2]))
    return clicked, lengths


def save_generated(items: int, folder: Path) -> None:
    config, ids = configure("gpan", {"data.validation": 0}), np.arange(items).astype(str).astype(object)
    data = SessionLog.of("generated", sessions_from(ids, *generated_clicks(items, items // 2))).split(config)
    model = build_model(model_class("gpan"), config, data.sizes).eval()
    with torch.no_grad():
        model.fit_statistics(data.train)
        model.fit_ranker(data.train)
        model.fit_counts(data.train)
    (saved := Recommender(model, data.vocabularies, {"run_id": "generated"})).save(folder)
    show(f"generated {saved}")


def timed(call: Callable[[Any], Any], inputs: Sequence[Any]) -> tuple[float, list[Any]]:
    """The median milliseconds of a call, and the results."""
    times, results = [time.perf_counter()], []
    for own in inputs:
        results.append(call(own))
        times.append(time.perf_counter())
    return 1e3 * float(np.median(np.diff(times))), results


def index_against_scan(folder: Path, sessions: Sequence[list[str]]) -> None:
    queries, found = [[own] for own in sessions[:TIMED_CALLS]], {}
    for least in (np.inf, 0):
        with patch.object(index, "MIN_VALUES", least):
            model = gpan.load(folder)
            found["recommend", least] = timed(model.recommend, queries)
            found["similar", least] = timed(model.similar, [own[0][-1:] for own in queries])
    for call in ("recommend", "similar"):
        (slow, exact), (fast, lists) = found[call, np.inf], found[call, 0]
        recall = np.mean([a["item"].isin(b["item"]).mean() for a, b in zip(exact, lists, strict=True)])
        show(f"{call}: {slow:.1f} ms by a scan, {fast:.1f} ms by the index, with {recall:.1%} of its top {K}")
    frames = [pd.DataFrame({"session": n, "item": own[0]}) for n, own in enumerate(queries)]
    show(f"with_events: {timed(model.with_events, frames)[0]:.1f} ms for one session")


# The server, and its load


def post(connection: HTTPConnection, path: str, body: object) -> Any:
    text = body if isinstance(body, str) else json.dumps(body)
    connection.request("POST", path, text, {"Content-Type": "application/json"})
    answer = connection.getresponse()
    if answer.status != 200:
        raise RuntimeError(f"{path} answered {answer.status}: {answer.read()!r}")
    return json.load(answer)


def post_once(port: int, path: str, body: object) -> Any:
    """On a new connection, so that any worker may answer."""
    with closing(HTTPConnection(HOST, port)) as connection:
        return post(connection, path, body)


@contextmanager
def server(model: str, workers: int, home: Path) -> Iterator[int]:
    """Yields its port. Its stream of events is new."""
    port = free_port()
    command = [sys.executable, "-m", "gpan", "serve", model, f"--port={port}", f"--workers={workers}"]
    with subprocess.Popen(command, env=variables_for(ROOT, home)) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError):
                    post_once(port, "/recommend", {"queries": []})
                    break
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


class Load:
    """Ready-made requests on bare sockets, since a client library would cost as much as the server."""

    def __init__(self, port: int, queries: Sequence[Any]) -> None:
        head = "POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        texts = [json.dumps({"queries": [query], "k": K}) for query in queries]
        self._requests = itertools.cycle(f"{head}Content-Length: {len(t)}\r\n\r\n{t}".encode() for t in texts)
        self.port = port

    async def closed_loop(self, clients: int, seconds: float) -> float:
        """Requests a second, when each client sends again as soon as it has an answer."""

        async def client(connection: Connection) -> int:
            answers = 0
            while time.perf_counter() < started + seconds:
                answers += await self._ask(connection)
            return answers

        async with self._connections(clients) as connections:
            started = time.perf_counter()
            return sum(await asyncio.gather(*map(client, connections))) / (time.perf_counter() - started)

    async def open_loop(self, rate: int, seconds: float) -> str:
        """The latency of requests that arrive at random, whatever earlier ones do. A refused one's is inf."""
        idle: asyncio.Queue[Connection] = asyncio.LifoQueue()

        async def request(arrived: float) -> float:
            is_answered = await self._ask(connection := await idle.get())
            idle.put_nowait(connection)
            return time.perf_counter() - arrived if is_answered else np.inf

        async with self._connections(CONNECTIONS) as connections:
            for connection in connections:
                idle.put_nowait(connection)
            sent = []
            for due in time.perf_counter() + np.sort(
                np.random.default_rng(0).uniform(0, seconds, int(rate * seconds))
            ):
                await asyncio.sleep(max(0, due - time.perf_counter()))
                # Where this process falls behind, a request has been waiting since it was due.
                sent.append(asyncio.create_task(request(min(due, time.perf_counter()))))
            percentiles = np.percentile(await asyncio.gather(*sent), [50, 90, 99], method="higher")
        return f"p50 / p90 / p99 at {rate:,} a second: {' / '.join(f'{1e3 * t:.1f}' for t in percentiles)} ms"

    @asynccontextmanager
    async def _connections(self, count: int) -> AsyncIterator[list[Connection]]:
        opened = [await asyncio.open_connection(HOST, self.port) for _ in range(count)]
        yield opened
        for _, writer in opened:
            writer.close()

    async def _ask(self, connection: Connection) -> bool:
        """False if the server is overloaded."""
        reader, writer = connection
        writer.write(next(self._requests))
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", head)[0]))
        if head.startswith(b"HTTP/1.1 503"):
            return False
        if not head.startswith(b"HTTP/1.1 200") or body.count(b'"rank"') != K:
            raise RuntimeError(f"A bad answer: {head + body!r}")
        return True


async def requests(load: Load, seconds: float) -> None:
    await load.closed_loop(CLIENTS, 2 * seconds)  # until every worker has started, and is warm
    show(f"one client: {1e3 / await load.closed_loop(1, seconds / 2):.2f} ms a request")
    most = await load.closed_loop(CLIENTS, seconds)
    show(f"{CLIENTS} clients: {most:,.0f} requests a second")
    for rate in RATES:
        show(
            await load.open_loop(rate, seconds)
            if rate < most
            else f"it cannot keep up with {rate:,} a second"
        )


# Live events


def event_delay(port: int, item: str) -> float:
    """Seconds from an accepted event to the first of PROBES answers in a row that have it."""
    visitor = {"session": f"probe{time.time_ns()}"}
    post_once(port, "/events", {"events": [visitor | {"item": item}]})
    accepted = first_good = time.perf_counter()
    good = 0
    while good < PROBES:
        good = 0 if "unknown" in post_once(port, "/recommend", {"queries": [visitor], "k": 1}) else good + 1
        if good == 1:
            first_good = time.perf_counter()
    return first_good - accepted


async def events(load: Load, sessions: Sequence[list[str]], seconds: float) -> None:
    """Batches at each rate, beside requests. The wait until every worker has the last event counts."""
    clicks = [(number, item) for number, items in enumerate(sessions) for item in items]
    item = clicks[0][1]

    def send(rate: int, bodies: Sequence[str]) -> float:
        started = time.perf_counter()
        for number, body in enumerate(bodies, 1):
            post_once(load.port, "/events", body)
            time.sleep(max(0, started + number * EVENT_BATCH / rate - time.perf_counter()))
        sent = time.perf_counter() - started
        return len(bodies) * EVENT_BATCH / (sent + event_delay(load.port, item))

    delays = [event_delay(load.port, item) for _ in range(1 + DELAYS)][1:]
    show(f"from an event to every worker's answers: {np.median(delays):.2f} s, and at most {max(delays):.2f}")
    for rate in EVENT_RATES:
        rows = (
            {"session": f"{rate}-{lap}-{session}", "item": clicked}
            for lap in itertools.count()
            for session, clicked in clicks
        )
        batches = round(rate * seconds / EVENT_BATCH)
        bodies = [json.dumps({"events": list(itertools.islice(rows, EVENT_BATCH))}) for _ in range(batches)]
        counted, latency = await asyncio.gather(
            asyncio.to_thread(send, rate, bodies), load.open_loop(RATES[0], seconds)
        )
        show(f"of {rate:,} events a second, it counts {counted:,.0f}; {latency}")


def rank_figures(lists: Sequence[list[str]], targets: Sequence[str]) -> Metrics:
    reciprocal = np.array(
        [1 / (1 + own.index(t)) if t in own else 0 for own, t in zip(lists, targets, strict=True)]
    )
    return {"hit_at_20": np.ceil(reciprocal).mean(), "mrr_at_20": reciprocal.mean()}


def replay(port: int, model: Recommender, test: Events) -> None:
    """The test sessions in order of time: some of a step's clicks are asked for, and then all are counted."""
    frame = pd.DataFrame({"session": test.owner_texts()[test.owners], "item": test.item_ids[test.items]})
    frame["time"] = pd.to_datetime(test.timestamps, utc=True).floor("ms")
    frame["place"] = frame.groupby("session").cumcount()
    whole = frame.groupby("session")["item"].agg(list)
    lists: dict[str, list[list[str]]] = {"over HTTP": [], "in Python": []}
    targets = []
    with closing(HTTPConnection(HOST, port)) as connection:  # it stays with one worker
        for start, step in frame.sort_values("time", kind="stable").groupby(
            frame["time"].dt.floor(REPLAY_STEP)
        ):
            asked = step[step["place"] > 0][:REPLAY_QUERIES]
            targets += asked["item"].tolist()
            queries = [
                {"session": s, "items": whole[s][:n]} for s, n in asked[["session", "place"]].to_numpy()
            ]
            answer = post(connection, "/recommend", {"queries": queries, "k": K})
            for own, rows in zip(
                lists.values(), (answer["rows"], model.recommend(queries, K).to_dict("records")), strict=True
            ):
                own += [[row["item"] for row in rows if row["query"] == n] for n in range(len(queries))]
            marker = step[-1:].assign(session=f"marker {start}")  # once it is known, so is the step
            batch = pd.concat([step, marker]).drop(columns="place")
            model = model.with_events(batch)
            post(connection, "/events", f'{{"events": {batch.to_json(orient="records", date_format="iso")}}}')
            while "unknown" in post(connection, "/recommend", {"queries": [{"session": f"marker {start}"}]}):
                time.sleep(0.02)
    for name, own in lists.items():
        show(f"replay {name}: {figures_text(rank_figures(own, targets))}")
    equal = sum(ours == theirs for ours, theirs in zip(*lists.values(), strict=True))
    show(f"{equal:,} of {len(targets):,} lists are the same")


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", metavar="SET", help=f"a number of items, or sessions among {', '.join(SETS)}")
    parser.add_argument(
        "parts", nargs="+", choices=("index", "requests", "replay", "events"), help="run in this order"
    )
    parser.add_argument("--model", type=Path, metavar="FOLDER")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5, help="of each load")
    args = parser.parse_args(words)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.model or Path(scratch, "model")
        if args.name.isdigit():
            if not folder.exists():
                save_generated(int(args.name), folder)
            clicked, lengths = generated_clicks(int(args.name), QUERIES)
            sessions = [own[:-1].tolist() for own in np.split(clicked.astype(str), lengths.cumsum()[:-1])]
        else:
            saved_model(given := arguments(args.name, ["train.update=false"]), folder)
            sessions = sample_queries(given, QUERIES)
        if "index" in args.parts:
            with warnings.catch_warnings(action="ignore", category=UnknownIdWarning):
                index_against_scan(folder, sessions)
        if args.parts == ["index"]:
            return
        with server(str(folder), args.workers, Path(scratch, "home")) as port:
            load = Load(port, sessions)
            if "requests" in args.parts:
                uvloop.run(requests(load, args.seconds))
            if "replay" in args.parts:
                with warnings.catch_warnings(action="ignore", category=UnknownIdWarning):
                    replay(port, gpan.load(folder), log_of(arguments(args.name)).test)
            if "events" in args.parts:
                uvloop.run(events(load, sessions, args.seconds))
            with Usage(with_own=False) as usage:
                show(f"the server's processes hold {usage.peak_gb:.2f} GB")


if __name__ == "__main__":
    main()
