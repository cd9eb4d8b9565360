"""Writes a model's item vectors, for a vector database or a notebook."""

from pathlib import Path

import pyarrow as pa

from gpan.core.errors import InputError, redact_url
from gpan.locations import Location
from gpan.recommender import Recommender
from gpan.serving.output_formats import appending, writing

BATCH_ROWS = 100_000


def export_vectors(recommender: Recommender, output: Location) -> int:
    """Write the columns item and vector to a Parquet file, atomically. Returns the number of rows."""
    if Path(redact_url(output)).suffix.lower() != ".parquet" or Path(output).is_dir():
        raise InputError(f"The output {redact_url(output)} must be a file whose name ends in .parquet.")
    ids, vectors = recommender.vector_matrix()
    with writing(output) as scratch, appending(scratch) as append:
        for rows in (slice(first, first + BATCH_ROWS) for first in range(0, len(ids), BATCH_ROWS)):
            lists = pa.FixedSizeListArray.from_arrays(vectors[rows].ravel(), vectors.shape[1])
            append(pa.table({"item": pa.array(ids[rows], pa.string()), "vector": lists}))
    return len(ids)
