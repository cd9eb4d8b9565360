"""Batch inference to a file: recommendations for a file of sessions or users, or the items' vectors."""

import csv
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Unpack

import pandas as pd
import pyarrow as pa
from fsspec.utils import glob_translate
from pyarrow import parquet

from gpan.core.errors import InputError, redact_url
from gpan.core.files import atomic_write
from gpan.core.ids import Columns
from gpan.items.rules import Rules
from gpan.locations import Location, is_url, reporting_io_errors, uploading
from gpan.recommender import Recommender
from gpan.recommender.recommender import warn_of
from gpan.training.progress import Progress

BATCH_QUERIES, BATCH_ROWS = 4096, 200_000
FORMATS = (".csv", ".tsv", ".jsonl", ".parquet")


def recommend_file(
    recommender: Recommender,
    input: str,
    output: Location,
    progress: Progress,
    k: int = 20,
    *,
    explain: bool = False,
    columns: Columns = None,
    workers: int | None = None,
    **rules: Unpack[Rules],
) -> int:
    """Write the best `k` items for each session or user in `input`, and return the number of rows.

    `output` is written atomically, and is the same file with any number of `workers`.
    """
    suffix = _suffix_of(output, FORMATS)
    _check_output_outside_input(input, output)
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be at least 1, not {workers}.")
    # A copy without the scorer and the training record, since it may be sent to workers.
    scorer = Recommender(recommender.model, recommender.vocabularies, {}, items=recommender.items)
    selection = scorer.selection(rules)
    warn_of(selection.notes)
    recommender.recommend([], k, explain=explain)  # refuses a bad k before a long read
    with _writing(output) as append:
        queries = recommender.read_queries(input, columns, progress.message)
        size = max(1, min(BATCH_QUERIES, BATCH_ROWS // min(k, len(recommender.vocabularies["items"]))))
        total, rows = len(queries.owners), 0
        examples: list[str] = []

        def score(number: int) -> tuple[int, list[str], bytes | pa.Table]:
            batch = slice(number * size, (number + 1) * size)
            frame = scorer.recommend_for(queries, batch, k, selection, explain=explain)
            unknown = frame.attrs.pop("unknown", {}).get("queries", [])
            return len(frame), unknown, _encode(frame, suffix, is_first=not number)

        count = math.ceil(total / size)
        if workers is None:
            batches = (score(number) for number in range(count))
        else:
            from gpan.distributed.batch_map import map_on_actors  # scoring here needs no Ray

            batches = map_on_actors(score, count, workers, type(recommender.model), progress)
        with closing(batches):
            for number, (length, unknown, encoded) in enumerate(batches, 1):
                append(encoded)
                rows += length
                examples = examples or unknown
                progress.advance("Recommending", min(number * size, total), total)
    if examples:
        example = examples[0][:60]
        progress.message(f"The model does not know some ids in {redact_url(input)}, such as {example!r}.")
    return rows


def _suffix_of(output: Location, formats: Sequence[str]) -> str:
    suffix = Path(redact_url(output)).suffix.lower()
    if suffix not in formats or Path(output).is_dir():
        endings = "one of " * (len(formats) > 1) + ", ".join(formats)
        raise InputError(f"The output {redact_url(output)} must be a file whose name ends in {endings}.")
    return suffix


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


def export_vectors(recommender: Recommender, output: Location) -> int:
    """Write the columns item and vector to a Parquet file, atomically. Returns the number of rows."""
    _suffix_of(output, [".parquet"])
    ids, vectors = recommender.vector_matrix()
    with _writing(output) as append:
        for rows in (slice(first, first + BATCH_ROWS) for first in range(0, len(ids), BATCH_ROWS)):
            lists = pa.FixedSizeListArray.from_arrays(vectors[rows].ravel(), vectors.shape[1])
            append(pa.table({"item": pa.array(ids[rows], pa.string()), "vector": lists}))
    return len(ids)


def _encode(batch: pd.DataFrame, suffix: str, *, is_first: bool) -> bytes | pa.Table:
    """A batch of rows, ready to append to a file of this format. Workers do this too."""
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
def _writing(output: Location) -> Iterator[Callable[[bytes | pa.Table], None]]:
    """Yield a function that appends a batch. The file becomes `output` only if the block ends well."""
    writer = None

    def append(batch: bytes | pa.Table) -> None:
        nonlocal writer
        if isinstance(batch, bytes):
            file.write(batch)
        else:
            writer = writer or stack.enter_context(parquet.ParquetWriter(file, batch.schema))
            writer.write_table(batch)

    place = uploading(str(output)) if is_url(output) else atomic_write(Path(output))
    try:
        with place as scratch, scratch.open("wb") as file, ExitStack() as stack:
            yield append
    except OSError as error:
        raise InputError(f"Cannot write {redact_url(output)}: {error.strerror or error}.") from error


def _escape_formulas(ids: "pd.Series[str]") -> "pd.Series[str]":
    """Put an apostrophe before ids that a spreadsheet would run as formulas. Negative integers are safe."""
    return ids.mask(ids.str.match(r"[\x00-\x20]*[=+\-@]") & ~ids.str.fullmatch(r"-\d+"), "'" + ids)
