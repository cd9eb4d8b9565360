"""A report as one HTML page that needs no other file. Studies, searches and trainings write it."""

import base64
import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

import pandas as pd

from gpan.core.dataset import DataReport
from gpan.core.errors import redacted

if TYPE_CHECKING:  # a page without pictures does not wait for it
    from matplotlib.figure import Figure

PAGE = "report.html"

_STYLE = """
body { font: 14px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 72rem;
       margin: 2rem auto; padding: 0 1rem }
h2 { margin: 2rem 0 0; font-size: 1.15rem } p { margin: .3rem 0 .6rem; color: #555 } img { max-width: 100% }
.answer { font-size: 1.15rem; color: #222; border-left: 4px solid #2166ac; padding-left: .8rem }
div { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .5rem; text-align: right; border-bottom: 1px solid #ddd; white-space: nowrap }
th:first-child, td:first-child, .facts td, .facts th { text-align: left }
.facts td { white-space: normal }
"""


@dataclass(frozen=True)
class Section:
    """One table of a report, with its title and note."""

    title: str
    note: str
    cells: pd.DataFrame
    of_text: bool = False
    """Whether its cells are words, which stand on the left and may wrap."""

    def markdown(self) -> str:
        names = list(self.cells.columns)
        lines = [names, ["---", *["--:"] * (len(names) - 1)], *self.cells.to_numpy().tolist()]
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return "\n\n".join(part for part in (f"## {self.title}", self.note, table) if part) + "\n"

    def html(self) -> str:
        table = self.cells.to_html(
            index=False, border=0, na_rep="", classes="facts" if self.of_text else None
        )
        return f"<h2>{escape(self.title)}</h2><p>{escape(self.note)}</p><div>{table}</div>"


def render_page(
    title: str,
    question: str,
    answer: str,
    pictures: Mapping[str, bytes],
    sections: Iterable[Section],
    facts: Mapping[str, str],
) -> str:
    """The page's HTML. `pictures` are PNG files by their descriptions; `facts` are of data and hardware."""
    about = pd.Series(facts).reset_index().to_html(index=False, header=False, border=0, classes="facts")
    lines = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>',
        f'<h1>{escape(title)}</h1><p>{escape(question)}</p><p class="answer">{escape(answer)}</p>',
        *(
            f'<img alt="{escape(shows)}" src="data:image/png;base64,{base64.b64encode(picture).decode()}">'
            for shows, picture in pictures.items()
        ),
        *(section.html() for section in sections),
        f"<h2>Data and hardware</h2>{about}" if facts else "",
        "</html>",
    ]
    return "\n".join(lines)


def as_png(figure: "Figure") -> bytes:
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()


def facts_of(run: str, report: DataReport, run_tags: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """What a page says of its data, and of the hardware and versions in the tags of its runs."""
    shown = ("gpan.resources", "hardware.", "version.", "mlflow.source.git")
    tags = pd.DataFrame(map(dict, run_tags)).sort_index(axis="columns")
    return {
        "run": run,
        "data": f"{redacted(report.source)}, fingerprint {report.fingerprint}",
        "examples": ", ".join(f"{count:,} {part}" for part, count in report.examples.items()),
        **report.notes,
        **{
            key.replace("gpan.resources", "each run on"): "; ".join(tags[key].dropna().unique())
            for key in tags.columns
            if key.startswith(shown)
        },
    }
