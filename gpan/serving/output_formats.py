"""The formats of a file of recommendations. Batches are encoded apart, so that workers can do that too."""

import csv
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from gpan.core.errors import InputError, redact_url
from gpan.core.files import atomic_write
from gpan.locations import Location, is_url, uploading

FORMATS = (".csv", ".tsv", ".jsonl", ".parquet")


def encode(batch: pd.DataFrame, suffix: str, *, is_first: bool) -> bytes | pa.Table:
    """A batch of rows, ready to append to a file of this format."""
    if suffix == ".parquet":
        return pa.Table.from_pandas(batch, preserve_index=False)
    if suffix == ".jsonl":
        return batch.to_json(orient="records", lines=True, force_ascii=False).encode() if len(batch) else b""
    ids = [name for name, cells in batch.items() if cells.dtype == "str"]
    escaped = batch.assign(**{str(name): _escape_formulas(batch[name]) for name in ids})
    # A lone carriage return ends a row for most readers, and the writer would not quote it.
    has_carriage_return = any(escaped[name].str.contains("\r").any() for name in ids)
    quoting: Any = csv.QUOTE_NONNUMERIC if has_carriage_return else csv.QUOTE_MINIMAL
    separator = "\t" if suffix == ".tsv" else ","
    return escaped.to_csv(
        sep=separator, index=False, header=is_first, float_format="%.9g", quoting=quoting
    ).encode()


@contextmanager
def writing(output: Location) -> Iterator[Path]:
    """A scratch file that becomes `output`, a path or a URL, if the block ends well."""
    try:
        with uploading(str(output)) if is_url(output) else atomic_write(Path(output)) as scratch:
            yield scratch
    except OSError as error:
        raise InputError(f"Cannot write {redact_url(output)}: {error.strerror or error}.") from error


@contextmanager
def appending(path: Path) -> Iterator[Callable[[bytes | pa.Table], None]]:
    """Create the file at `path`, and yield a function that appends an encoded batch to it."""
    with path.open("wb") as file, ExitStack() as stack:
        writer = None

        def append(batch: bytes | pa.Table) -> None:
            nonlocal writer
            if isinstance(batch, bytes):
                file.write(batch)
            else:
                writer = writer or stack.enter_context(parquet.ParquetWriter(file, batch.schema))
                writer.write_table(batch)

        yield append


def _escape_formulas(ids: "pd.Series[str]") -> "pd.Series[str]":
    """Put an apostrophe before ids that a spreadsheet would run as formulas. Negative integers are safe."""
    return ids.mask(ids.str.match(r"[\x00-\x20]*[=+\-@]") & ~ids.str.fullmatch(r"-\d+"), "'" + ids)
