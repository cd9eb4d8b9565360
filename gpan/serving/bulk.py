"""Batch inference: reads a file of sessions or users, and writes a file of recommendations."""

import math
import re
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import TypeVar, Unpack

import pyarrow as pa
from fsspec.utils import glob_translate

from gpan.core.errors import InputError, redact_url
from gpan.core.ids import Columns
from gpan.items.rules import Rules
from gpan.locations import Location, is_url, reporting_io_errors
from gpan.recommender.recommender import Recommender, warn_of
from gpan.serving.output_formats import FORMATS, appending, encode, writing

T = TypeVar("T")

BATCH_QUERIES, BATCH_ROWS = 4096, 200_000


def recommend_file(
    recommender: Recommender,
    input: str,
    output: Location,
    *,
    k: int = 20,
    explain: bool = False,
    columns: Columns = None,
    workers: int | None = None,
    on_progress: Callable[[int, int], None] | None = None,
    on_note: Callable[[str], None] = lambda _: None,
    **rules: Unpack[Rules],
) -> int:
    """Write the best `k` items for each session or user in `input`, and return the number of rows.

    `on_progress` gets the queries done and their total. `output` is written atomically, and is the same
    file with any number of `workers`.
    """
    suffix = Path(redact_url(output)).suffix.lower()
    if suffix not in FORMATS or Path(output).is_dir():
        raise InputError(
            f"The output {redact_url(output)} must be a file whose name ends in one of {', '.join(FORMATS)}."
        )
    _check_output_outside_input(input, output)
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be at least 1, not {workers}.")
    # A copy without the scorer and the training record, since it may be sent to workers.
    scorer = Recommender(recommender.model, recommender.vocabularies, {}, items=recommender.items)
    selection = scorer.selection(rules)
    warn_of(selection.notes)
    recommender.recommend([], k, explain=explain)  # refuses a bad k before a long read
    with writing(output) as scratch:
        queries = recommender.read_queries(input, columns, on_note)
        size = max(1, min(BATCH_QUERIES, BATCH_ROWS // min(k, len(recommender.vocabularies["items"]))))
        total, rows = len(queries.owners), 0
        examples: list[str] = []

        def score(number: int) -> tuple[int, list[str], bytes | pa.Table]:
            batch = slice(number * size, (number + 1) * size)
            frame = scorer.recommend_for(queries, batch, k, selection, explain=explain)
            unknown = frame.attrs.pop("unknown", {}).get("queries", [])
            return len(frame), unknown, encode(frame, suffix, is_first=not number)

        batches = _map(score, math.ceil(total / size), workers, type(recommender.model), on_note)
        with closing(batches), appending(scratch) as append:
            for number, (count, unknown, encoded) in enumerate(batches, 1):
                append(encoded)
                rows += count
                examples = examples or unknown
                if on_progress:
                    on_progress(min(number * size, total), total)
    if examples:
        on_note(f"The model does not know some ids in {redact_url(input)}, such as {examples[0][:60]!r}.")
    return rows


def _map(
    score: Callable[[int], T],
    count: int,
    workers: int | None,
    model_class: type,
    on_note: Callable[[str], None],
) -> Generator[T]:
    """The `count` batches in order, scored in this process or on Ray Data."""
    if workers is None:
        yield from map(score, range(count))
    else:
        from gpan.distributed.batch_map import map_on_actors  # scoring here needs no Ray

        yield from map_on_actors(score, count, workers, model_class, on_note)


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
