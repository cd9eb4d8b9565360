"""Batch inference: reads a file of sessions or users, and writes a file of recommendations."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from fsspec.utils import glob_translate
from pyarrow import parquet

from gpan.core.errors import InputError
from gpan.core.files import atomic_write
from gpan.core.ids import Columns
from gpan.core.redaction import redact_url
from gpan.locations import Location, is_url, reporting_io_errors, uploading
from gpan.recommender.recommender import Recommender

BATCH_QUERIES, BATCH_ROWS = 4096, 200_000
FORMATS = (".csv", ".tsv", ".jsonl", ".parquet")


def recommend_file(
    recommender: Recommender,
    input: str,
    output: Location,
    *,
    k: int = 20,
    exclude_seen: bool | None = None,
    allow: Iterable[Any] | None = None,
    exclude: Iterable[Any] | None = None,
    columns: Columns = None,
    on_progress: Callable[[int, int], None] | None = None,
    on_note: Callable[[str], None] = lambda _: None,
) -> int:
    """Write the best `k` items for each session or user in `input`, and return the number of rows.

    `on_progress` gets the queries done and their total. `output` is written atomically.
    """
    suffix = Path(redact_url(output)).suffix.lower()
    if suffix not in FORMATS or Path(output).is_dir():
        raise InputError(
            f"The output {redact_url(output)} must be a file whose name ends in one of {', '.join(FORMATS)}."
        )
    _check_output_outside_input(input, output)
    # Every batch uses the filters again, and an iterator would be exhausted after the first.
    allow, exclude = (list(ids) if isinstance(ids, Iterator) else ids for ids in (allow, exclude))
    recommender.recommend([], k, allow=allow, exclude=exclude)  # refuses bad arguments before a long read
    queries = recommender.read_queries(input, columns, on_note)
    total = len(queries.owners)
    batch_size = max(1, min(BATCH_QUERIES, BATCH_ROWS // min(k, len(recommender.vocabularies["items"]))))

    def batches() -> Iterator[pd.DataFrame]:
        for start in range(0, total, batch_size):
            rows = slice(start, start + batch_size)
            yield recommender.recommend_for(
                queries, rows, k, exclude_seen=exclude_seen, allow=allow, exclude=exclude
            )
            if on_progress:
                on_progress(min(rows.stop, total), total)

    try:
        with uploading(str(output)) if is_url(output) else atomic_write(Path(output)) as scratch:
            return _write(batches(), scratch, suffix)
    except OSError as error:
        raise InputError(f"Cannot write {redact_url(output)}: {error.strerror or error}.") from error


def _check_output_outside_input(input: str, output: Location) -> None:
    """Refuse an output that is the input, lies in its folder or matches its glob."""
    with reporting_io_errors(output, "write to"):
        source, target = (
            redact_url(location).rstrip("/")
            if is_url(location)
            else str(Path(location).expanduser().resolve())
            for location in (input, output)
        )
    pattern = glob_translate(source) if not Path(source).exists() else re.escape(source)
    if any(
        re.fullmatch(pattern, target[:end]) for end in range(len(target) + 1) if target[end : end + 1] in "/"
    ):
        raise InputError(
            f"{redact_url(output)} is the input too, or would become part of it. Choose another output."
        )


def _write(batches: Iterator[pd.DataFrame], path: Path, suffix: str) -> int:
    rows, writer = 0, None
    with path.open("wb") as file:
        try:
            for number, batch in enumerate(batches):
                rows += len(batch)
                if suffix == ".parquet":
                    table = pa.Table.from_pandas(batch, preserve_index=False)
                    writer = writer or parquet.ParquetWriter(file, table.schema)
                    writer.write_table(table)
                elif suffix == ".jsonl" and len(batch):
                    file.write(batch.to_json(orient="records", lines=True, force_ascii=False).encode())
                elif suffix != ".jsonl":
                    escaped = batch.assign(
                        **{name: _escape_formulas(batch[name]) for name in (batch.columns[0], "item")}
                    )
                    separator = "\t" if suffix == ".tsv" else ","
                    # A lone carriage return ends a row for most readers, and the writer would not quote it.
                    has_carriage_return = any(
                        escaped[name].str.contains("\r").any() for name in (batch.columns[0], "item")
                    )
                    quoting: Any = csv.QUOTE_NONNUMERIC if has_carriage_return else csv.QUOTE_MINIMAL
                    escaped.to_csv(
                        file,
                        sep=separator,
                        index=False,
                        header=not number,
                        float_format="%.9g",
                        quoting=quoting,
                    )
        finally:
            if writer:
                writer.close()
    return rows


def _escape_formulas(ids: "pd.Series[str]") -> "pd.Series[str]":
    """Put an apostrophe before ids that a spreadsheet would run as formulas. Negative integers are safe."""
    return ids.mask(ids.str.match(r"[\x00-\x20]*[=+\-@]") & ~ids.str.fullmatch(r"-\d+"), "'" + ids)
