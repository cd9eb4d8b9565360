"""GPAN beside RecBole and beside its own matrix products, on Diginetica: make benchmark-speed

One thread and fp32 on both sides. It takes about a quarter of an hour; name parts to run only those:
python benchmarks/speed.py peer loss ranking workers
"""

import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from peer import recbole_speed
from timing import medians, now, print_table
from training import examples_per_second, on_workers

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset
from gpan.core.ranking import chunk_rows
from gpan.core.softmax import softmax_loss
from gpan.core.trainer import build_model, fit, uses_bf16
from gpan.sessions.models.gpan import GPAN

PAPER = {"hit_at_20": 0.5396, "mrr_at_20": 0.1884}
Rows = Iterator[tuple[str, str, str]]


def config(**overrides: object) -> RunConfig:
    settings = {"train.precision": "fp32", "data.validation": 0}
    return configure("gpan", settings | {key.replace("__", "."): value for key, value in overrides.items()})


@cache
def data() -> Dataset[Any]:
    return load("diginetica", config()).split(config())


@cache
def srgnn() -> tuple[int, float]:
    return recbole_speed(data(), "SRGNN")


def peer() -> Rows:
    batch, theirs = srgnn()
    variants = {
        "default (K=1, sampled softmax)": {},
        "full softmax, K=4": {"train__negatives": 0, "model__layers": 4},
    }
    for name, overrides in variants.items():
        for precision in ("fp32", "bf16")[: 1 + uses_bf16("auto", torch.device("cpu"))]:
            ours = examples_per_second(
                config(train__precision=precision, **overrides), data(), 40 if overrides else 200
            )
            detail = f"{ours:,.0f} against {theirs:,.0f} a second (its best batch, {batch})"
            yield f"{name}, {precision}: examples a second against SRGNN", f"{ours / theirs:.1f}", detail


def loss() -> Rows:
    queries, items = torch.randn(512, 100) / 3, torch.randn(data().sizes["items"], 100) / 3
    targets, logits = torch.randint(len(items), (512,)), torch.empty(512, len(items))
    d_queries, d_items = torch.empty_like(queries), torch.empty_like(items)
    leaves = [tensor.clone().requires_grad_() for tensor in (queries, items)]

    def bare() -> None:
        torch.mm(queries, items.T, out=logits)
        torch.mm(logits, items, out=d_queries)
        torch.mm(logits.T, queries, out=d_items)

    work = {
        "ours": lambda: torch.autograd.grad(softmax_loss(*leaves, targets, None, None), leaves),
        "bare": bare,
    }
    yield _against("full-softmax loss, forward and back, against its three products", medians(work, 15))


def ranking() -> Rows:
    model, test = build_model(GPAN, config(), data().sizes).eval(), data().test
    model.fit_statistics(data().train)
    items, rows = model.items.weight.detach(), chunk_rows(data().sizes["items"])
    queries, buffer = torch.randn(len(test), 100), torch.empty(rows, len(items))
    work = {
        "ours": lambda: [piece.best(20)[1].sum() for piece in model.scorer()(test.prefixes)],
        "all": lambda: model.evaluate(test).metrics,
        "bare": lambda: [torch.mm(some, items.T, out=buffer[: len(some)]) for some in queries.split(rows)],
    }
    seconds = medians(work, 2)
    yield _against("encoding and ranking all test examples, against the product", seconds)
    yield _against("the same with the test loss and every metric", seconds | {"ours": seconds["all"]})


def workers() -> Rows:
    one, two = (
        on_workers(size, examples_per_second, config(train__batch_size=1024), data(), 150) for size in (1, 2)
    )
    yield (
        "two DDP workers against one, batch 1,024",
        f"{two / one:.2f}",
        f"{two:,.0f} against {one:,.0f} a second",
    )


def target() -> Rows:
    """The network alone, with settings fixed beforehand: the test part is read once, and stops nothing."""
    model, started = build_model(GPAN, config(model__blend=False), data().sizes), now()
    list(fit(model, data()))
    ours, theirs = now() - started, len(data().train) / srgnn()[1]
    metrics = model.evaluate(data().test).metrics
    reached = all(metrics[name] >= figure for name, figure in PAPER.items())
    figures = " / ".join(f"{100 * metrics[name]:.2f}" for name in PAPER)
    ratio = f"1/{theirs / ours:.1f}" if reached else "not reached"
    yield (
        "time to the paper's figures, against one SRGNN epoch",
        ratio,
        f"{figures} in {ours:.0f} s; {theirs:,.0f} s",
    )


def _against(name: str, seconds: dict[str, float]) -> tuple[str, str, str]:
    ours, bare = seconds["ours"], seconds["bare"]
    return name, f"{ours / bare:.2f}", f"{1000 * ours:,.0f} against {1000 * bare:,.0f} ms"


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (peer, target, loss, ranking, workers)}
    rows = (row for name in sys.argv[1:] or parts for row in parts[name]())
    print_table(("Diginetica, one thread", "ratio", "measured"), rows)
