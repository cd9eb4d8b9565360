"""A file of sessions or users -> a file of recommendations, a batch at a time."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from gpan.core.errors import InputError
from gpan.core.files import replacing
from gpan.ingest.events import NO_ITEM, read_events
from gpan.recommender.answers import Recommender
from gpan.sessions.config import SessionDataConfig
from gpan.sessions.prepare import visits

BATCH_QUERIES, BATCH_ROWS = 4096, 200_000
FORMATS = (".csv", ".tsv", ".jsonl", ".parquet")
Lookup = Callable[[slice], list[Any]]


def recommend_file(
    recommender: Recommender,
    input: str,
    output: Path,
    *,
    k: int = 20,
    exclude_seen: bool | None = None,
    allow: Iterable[Any] | None = None,
    exclude: Iterable[Any] | None = None,
    columns: str | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> int:
    """Write the best `k` items for each session or user in `input`, and return the number of rows.

    `on_progress` gets the queries done and their total. `output` appears whole or not at all.
    """
    kind = output.suffix.lower()
    if kind not in FORMATS or output.is_dir():
        raise InputError(
            f"The output {output} must be a file whose name ends in one of {', '.join(FORMATS)}."
        )
    source = Path(input).expanduser().resolve()
    if output.resolve().is_relative_to(source) and (source.is_dir() or output.resolve() == source):
        raise InputError(f"{output} is the input too, or would become part of it. Choose another output.")
    # Every batch uses the filters again, and an iterator would be spent after the first.
    allow, exclude = (list(ids) if isinstance(ids, Iterator) else ids for ids in (allow, exclude))
    recommender.recommend([], k, allow=allow, exclude=exclude)  # refuses bad arguments before a long read
    names, lookup = (
        _users(input, columns)
        if recommender.model.task.queries == "users"
        else _sessions(recommender, input, columns)
    )
    step = max(1, min(BATCH_QUERIES, BATCH_ROWS // min(k, len(recommender.vocabularies["items"]))))

    def batches() -> Iterator[pd.DataFrame]:
        for start in range(0, len(names), step):
            queries = lookup(slice(start, start + step))
            answers = recommender.recommend(
                queries, k, exclude_seen=exclude_seen, allow=allow, exclude=exclude
            )
            answers.insert(0, str(names.name), names[start + answers.pop("query").to_numpy()])
            yield answers
            if on_progress:
                on_progress(start + len(queries), len(names))

    try:
        with replacing(output) as scratch:
            return _write(batches(), scratch, kind)
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror or error}.") from error


def _users(input: str, columns: str | None) -> tuple["pd.Index[str]", Lookup]:
    table, ids = read_events(input, "users", columns, cached=False).numbered()
    users = pd.Index(pd.array(ids.take(table["user"].unique()), dtype="str"), name="user")
    return users, lambda rows: users[rows].tolist()


def _sessions(recommender: Recommender, input: str, columns: str | None) -> tuple["pd.Index[str]", Lookup]:
    """Each session, or each visitor's latest, in the order in which the file first names them."""
    config = recommender.model.config.data
    assert isinstance(config, SessionDataConfig)
    table, ids = read_events(input, "queries", columns, types=config.types, cached=False).numbered()
    found, owners = visits(table, config.idle_minutes), table.iloc[:, 0]
    latest, named = np.zeros(len(ids), np.int64), owners.unique()
    np.maximum.at(latest, owners.to_numpy()[found.last_row], np.arange(len(found.sessions)))
    latest = latest[named]
    sessions = found.sessions
    items = np.array(["" if item == NO_ITEM else item for item in sessions.ids], object)  # "" is skipped
    ends = np.cumsum(sessions.lengths)[latest]
    starts = ends - sessions.lengths[latest]

    def lookup(rows: slice) -> list[Any]:
        edges = zip(starts[rows], ends[rows], strict=True)
        return [items[sessions.clicks[start:end]].tolist() for start, end in edges]

    return pd.Index(pd.array(ids.take(named), dtype="str"), name=owners.name), lookup


def _write(batches: Iterator[pd.DataFrame], path: Path, kind: str) -> int:
    rows, writer = 0, None
    with path.open("wb") as file:
        try:
            for number, batch in enumerate(batches):
                rows += len(batch)
                if kind == ".parquet":
                    table = pa.Table.from_pandas(batch, preserve_index=False)
                    writer = writer or parquet.ParquetWriter(file, table.schema)
                    writer.write_table(table)
                elif kind == ".jsonl" and len(batch):
                    file.write(batch.to_json(orient="records", lines=True, force_ascii=False).encode())
                elif kind != ".jsonl":
                    safe = batch.assign(**{name: _inert(batch[name]) for name in (batch.columns[0], "item")})
                    mark = "\t" if kind == ".tsv" else ","
                    safe.to_csv(file, sep=mark, index=False, header=not number, float_format="%.9g")
        finally:
            if writer:
                writer.close()
    return rows


def _inert(ids: "pd.Series[str]") -> "pd.Series[str]":
    """An apostrophe before whatever a spreadsheet would run. A negative whole number is no formula."""
    return ids.mask(ids.str.match(r"[=+\-@]") & ~ids.str.fullmatch(r"-\d+"), "'" + ids)
