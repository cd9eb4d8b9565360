"""`gpan serve` against `mlflow models serve` of the same model, with the load from this process on loopback.

python benchmarks/serving.py RUN_ID [--seconds 5] [--workers 2]

RUN_ID is a run of `gpan train gpan --data diginetica`. Each request is one of its test prefixes, with k=20.
A second table is for live events: how soon every worker answers with one, and how many a second are counted.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import numpy as np
import requests
import uvloop
from timing import print_table

import gpan
from gpan.catalog.data import load
from gpan.core.dataset import Vocabulary
from gpan.tasks.sessions.data import examples_of
from gpan.tracking.settings import MLFLOW_VARIABLES, tracking_uri

BIN = Path(sys.executable).parent
CLIENTS, RATE, STOCK, SESSIONS, ROUNDS = 32, 500, 20_000, 20_000, 15
EVENT_RATES, EVENT_BATCH, PROBES = (10_000, 25_000, 50_000), 1000, 20
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Target:
    """A server's port, and ready-made requests for it."""

    def __init__(self, port: int, path: str, bodies: Sequence[object]) -> None:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        texts = map(json.dumps, bodies)
        self.port = port
        self.requests = itertools.cycle(f"{head}Content-Length: {len(t)}\r\n\r\n{t}".encode() for t in texts)

    @asynccontextmanager
    async def connections(self, count: int) -> AsyncIterator[list[Connection]]:
        opened = [await asyncio.open_connection("127.0.0.1", self.port) for _ in range(count)]
        yield opened
        for _, writer in opened:
            writer.close()

    async def ask(self, connection: Connection) -> None:
        reader, writer = connection
        writer.write(next(self.requests))
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", head)[0]))
        if not head.startswith(b"HTTP/1.1 200") or body.count(b'"rank"') != 20:
            raise RuntimeError(f"A bad answer: {head + body!r}")


async def closed_loop(target: Target, clients: int, seconds: float) -> tuple[float, list[float]]:
    """Requests a second, and their times, when each client sends again as soon as it has an answer."""
    times: list[float] = []

    async def client(connection: Connection) -> None:
        while (sent := time.perf_counter()) < started + seconds:
            await target.ask(connection)
            times.append(time.perf_counter() - sent)

    async with target.connections(clients) as connections:
        started = time.perf_counter()
        await asyncio.gather(*map(client, connections))
    return len(times) / (time.perf_counter() - started), times


async def open_loop(target: Target, seconds: float) -> list[float]:
    """The times of requests that arrive at random, RATE a second, whether or not earlier ones are done."""
    idle: asyncio.LifoQueue[Connection] = asyncio.LifoQueue()

    async def request() -> float:
        arrived = time.perf_counter()
        await target.ask(connection := await idle.get())
        idle.put_nowait(connection)
        return time.perf_counter() - arrived

    async with target.connections(200) as connections:
        for connection in connections:
            idle.put_nowait(connection)
        started, sent = time.perf_counter(), []
        for due in sorted(random.uniform(0, seconds) for _ in range(int(RATE * seconds))):
            await asyncio.sleep(max(0, started + due - time.perf_counter()))
            sent.append(asyncio.create_task(request()))
        return await asyncio.gather(*sent)


@contextmanager
def server(*command: str) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {**MLFLOW_VARIABLES, **os.environ, "MLFLOW_TRACKING_URI": tracking_uri()}
    variables["PATH"] = f"{BIN}{os.pathsep}{variables['PATH']}"
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [*command, f"--port={port}"], env=variables, stdout=log, stderr=log, start_new_session=True
        )
        try:
            while (probe := socket.socket()).connect_ex(("127.0.0.1", port)):
                probe.close()
                time.sleep(0.2)
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read().decode())
            probe.close()
            yield port
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                process.wait()


async def measure(targets: dict[str, Target], seconds: float) -> Iterator[list[str]]:
    """A row for each server. They take turns, so that a change in the machine hits all alike."""
    rates: dict[str, list[float]] = {name: [] for name in targets}
    alone: dict[str, list[float]] = {name: [] for name in targets}
    steady: dict[str, list[float]] = {name: [] for name in targets}
    for target in targets.values():
        await closed_loop(target, 4, 0.5)
    for _, (name, target) in itertools.product(range(ROUNDS), targets.items()):
        rates[name].append((await closed_loop(target, CLIENTS, seconds / ROUNDS))[0])
        alone[name] += (await closed_loop(target, 1, seconds / ROUNDS / 2))[1]
        if rates[name][-1] > RATE:
            steady[name] += await open_loop(target, seconds / ROUNDS)
    base_rate, base_time = (np.median(next(iter(figures.values()))) for figures in (rates, alone))
    return (
        [
            name,
            f"{np.median(rates[name]):,.0f} ({np.median(rates[name]) / base_rate:.1f}x)",
            f"{np.median(alone[name]) * 1e3:.1f} ms ({np.median(alone[name]) / base_time:.2f}x)",
            " / ".join(f"{t * 1e3:.1f}" for t in np.percentile(steady[name], [50, 90, 99])) + " ms"
            if steady[name]
            else "cannot keep up",
        ]
        for name in targets
    )


def event_delay(port: int, item: str) -> float:
    """Seconds from an accepted event to the first of PROBES answers in a row that have it."""
    url, visitor = f"http://127.0.0.1:{port}", {"session": f"probe{random.random()}"}
    requests.post(f"{url}/events", json={"events": [visitor | {"item": item}]}).raise_for_status()
    accepted = first_good = time.perf_counter()
    good = 0
    while good < PROBES:  # each on a new connection, so that any worker may answer
        answer = requests.post(f"{url}/recommend", json={"queries": [visitor], "k": 1}).json()
        good = 0 if "unknown" in answer else good + 1
        if good == 1:
            first_good = time.perf_counter()
    return first_good - accepted


async def measure_events(target: Target, sessions: Sequence[list[str]], seconds: float) -> list[list[str]]:
    """A row for each rate of events beside RATE requests a second. The wait for the last one is included."""
    clicks = [(number, item) for number, items in enumerate(sessions) for item in items]
    item = clicks[0][1]

    def send(rate: int, bodies: Sequence[str]) -> tuple[float, float]:
        started = time.perf_counter()
        for number, body in enumerate(bodies):
            time.sleep(max(0, started + number * EVENT_BATCH / rate - time.perf_counter()))
            requests.post(f"http://127.0.0.1:{target.port}/events", body).raise_for_status()
        sent = time.perf_counter() - started
        delay = event_delay(target.port, item)
        return len(bodies) * EVENT_BATCH / (sent + delay), delay

    event_delay(target.port, item)
    rows = [["0", "", f"{np.median([event_delay(target.port, item) for _ in range(ROUNDS)]):.2f} s", ""]]
    for rate in EVENT_RATES:
        events = [
            {"session": f"{rate}-{place // len(clicks)}-{session}", "item": clicked}
            for place, (session, clicked) in zip(range(int(rate * seconds)), itertools.cycle(clicks))
        ]
        bodies = [
            json.dumps({"events": events[n : n + EVENT_BATCH]}) for n in range(0, len(events), EVENT_BATCH)
        ]
        sending = asyncio.to_thread(send, rate, bodies)
        (counted, delay), times = await asyncio.gather(sending, open_loop(target, seconds))
        latency = " / ".join(f"{t * 1e3:.1f}" for t in np.percentile(times, [50, 90, 99]))
        rows.append([f"{rate:,}", f"{counted:,.0f}", f"{delay:.2f} s", f"{latency} ms"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_id")
    parser.add_argument("--seconds", type=float, default=5, help="of each kind of load, for each server")
    parser.add_argument("--workers", type=int, default=2, help="of the server that takes events")
    arguments = parser.parse_args()
    random.seed(0)
    recommender = gpan.load(arguments.run_id)
    ids, test = recommender.vocabularies["items"].ids, load("diginetica", recommender.model.config).test
    prefixes = examples_of(test, {"items": Vocabulary(test.item_ids)}).prefixes
    chosen = random.sample(range(len(prefixes)), SESSIONS)
    sessions = [
        test.item_ids[prefixes.values[prefixes.start[n] : prefixes.end[n]].numpy()].tolist() for n in chosen
    ]
    with ExitStack() as stack:
        stock = Path(stack.enter_context(tempfile.TemporaryDirectory()), "stock.txt")
        stock.write_text("\n".join(random.sample(ids.tolist(), STOCK)))
        mlflow = ["mlflow", "models", "serve", "-m", f"runs:/{arguments.run_id}/model", "--env-manager=local"]
        records = [{"dataframe_records": [{"query": session}]} for session in sessions]
        targets = {
            "`mlflow models serve`": Target(stack.enter_context(server(*mlflow)), "/invocations", records)
        }
        variants = {
            "`gpan serve`": [],
            f"with {STOCK:,} ids in `--allow`": [f"--allow=@{stock}"],
        }
        for name, flags in variants.items():
            port = stack.enter_context(server("gpan", "serve", arguments.run_id, *flags))
            targets[name] = Target(port, "/recommend", [{"queries": [session]} for session in sessions])
        rows = list(uvloop.run(measure(targets, arguments.seconds)))
    header = [
        f"requests a second, {CLIENTS} clients",
        "one client's median",
        f"p50 / p90 / p99 at {RATE} a second",
    ]
    print_table(["server", *header], rows)
    with (
        tempfile.TemporaryDirectory() as stream,
        server(
            "gpan", "serve", arguments.run_id, f"--events={stream}", f"--workers={arguments.workers}"
        ) as port,
    ):
        target = Target(port, "/recommend", [{"queries": [session]} for session in sessions])
        rows = uvloop.run(measure_events(target, sessions, arguments.seconds))
    print_table(["events a second: sent", "counted", "until every worker answers with one", header[2]], rows)


if __name__ == "__main__":
    main()
