"""A study's files: its table as CSV and Markdown, its figure, and one page that needs no other file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from gpan.core.errors import InputError
from gpan.core.files import make_writable
from gpan.core.metrics import Metrics
from gpan.experiments.answer import answer
from gpan.experiments.designs import Study
from gpan.experiments.figure import draw
from gpan.experiments.page import PAGE, Section, render_page
from gpan.experiments.summary import Row, VariantResult
from gpan.experiments.tables import sections

CSV, MARKDOWN, FIGURE = "table.csv", "table.md", "figure.png"
FILES = PAGE, CSV, MARKDOWN, FIGURE
TITLE = "gpan study"


def check_report_folder(folder: Path) -> None:
    """Refuse a folder that is not writable, or where a report would overwrite unrelated files."""
    make_writable(folder, "a report")
    ours = (folder / PAGE).is_file() and f"<title>{TITLE}: ".encode() in (folder / PAGE).read_bytes()
    if not ours and (taken := [name for name in FILES if (folder / name).exists()]):
        raise InputError(f"{folder} has a {taken[0]} that is not a study's. Choose another --out.")


def write_report(
    folder: Path,
    study: Study,
    runs: Sequence[VariantResult],
    rows: Sequence[Row],
    baselines: Mapping[str, Metrics],
    facts: Mapping[str, str],
) -> None:
    """Write the CSV, Markdown, figure and HTML page. `facts` describe the data and the hardware."""
    tables, picture = sections(study, rows, baselines), draw(study, rows, runs)
    pd.DataFrame(rows).to_csv(folder / CSV, index=False)
    (folder / MARKDOWN).write_text("\n".join(table.markdown() for table in tables), "utf-8")
    (folder / FIGURE).write_bytes(picture)
    page = render_page(
        f"{TITLE}: {study.name}",
        study.question,
        answer(study, rows),
        {"The tables below, as a chart": picture},
        [*tables, Section("Settings", "", _settings(runs))],
        facts,
    )
    (folder / PAGE).write_text(page, "utf-8")


def _settings(runs: Sequence[VariantResult]) -> pd.DataFrame:
    """A column for each variant; a key that differs between its runs lists its values."""
    flat = pd.DataFrame([run.config.flat() for run in runs], [run.variant.name for run in runs], dtype=object)
    return flat.groupby(level=0, sort=False).agg(_listed).T.sort_index().reset_index(names="key")


def _listed(values: "pd.Series[Any]") -> str:
    return ", ".join(map(str, values.dropna().unique()))
