"""A study's files: its table as CSV and Markdown, its figure, and one page that needs no other file."""

import base64
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from gpan.core.errors import InputError
from gpan.core.files import make_writable
from gpan.core.metrics import Metrics
from gpan.experiments.designs import Study
from gpan.experiments.figure import draw
from gpan.experiments.summary import Row, VariantResult
from gpan.experiments.tables import sections

PAGE, CSV, MARKDOWN, FIGURE = FILES = "report.html", "table.csv", "table.md", "figure.png"
TITLE = "gpan study"

_STYLE = """
body { font: 14px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 72rem;
       margin: 2rem auto; padding: 0 1rem }
h2 { margin: 2rem 0 0; font-size: 1.15rem } p { margin: .3rem 0 .6rem; color: #555 } img { width: 100% }
div { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .5rem; text-align: right; border-bottom: 1px solid #ddd; white-space: nowrap }
th:first-child, td:first-child, .facts td { text-align: left } .facts td { white-space: normal }
"""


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
    title, encoded = f"{TITLE}: {study.name}", base64.b64encode(picture).decode()
    about = pd.Series(facts).reset_index().to_html(index=False, header=False, border=0, classes="facts")
    page = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>',
        f"<h1>{title}</h1><p>{escape(study.question)}</p>",
        f'<img alt="The tables below, as a chart" src="data:image/png;base64,{encoded}">',
        *(f"<h2>{escape(t.title)}</h2><p>{escape(t.note)}</p>{_html(t.cells)}" for t in tables),
        f"<h2>Data and hardware</h2>{about}",
        f"<h2>Settings</h2>{_html(_settings(runs))}</html>",
    ]
    (folder / PAGE).write_text("\n".join(page), "utf-8")


def _html(cells: pd.DataFrame) -> str:
    return f"<div>{cells.to_html(index=False, border=0, na_rep='')}</div>"


def _settings(runs: Sequence[VariantResult]) -> pd.DataFrame:
    """A column for each variant; a key that differs between its runs lists its values."""
    flat = pd.DataFrame([run.config.flat() for run in runs], [run.variant.name for run in runs], dtype=object)
    return flat.groupby(level=0, sort=False).agg(_listed).T.sort_index().reset_index(names="key")


def _listed(values: "pd.Series[Any]") -> str:
    return ", ".join(map(str, values.dropna().unique()))
