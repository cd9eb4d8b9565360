"""From a study's runs to a row for each variant: means, spread over seeds, and paired intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpan.core.config import RunConfig
from gpan.core.intervals import MIN_UNITS, Gain, PerExampleMetric, resampled
from gpan.core.metrics import Metrics
from gpan.experiments.designs import Study, Variant
from gpan.experiments.published import published
from gpan.training.checkpoint import History

Row = dict[str, Any]


@dataclass(frozen=True)
class VariantResult:
    """One variant with one seed."""

    variant: Variant
    config: RunConfig
    history: History
    tested: Metrics
    """Without their prefix."""
    outcomes: dict[str, PerExampleMetric]


def summarise(study: Study, runs: Sequence[VariantResult], fingerprint: str) -> list[Row]:
    """A row for each variant: its means over seeds, its gap to the reference, and published figures."""
    seeds = {v.label: own for v in study.as_listed if (own := [run for run in runs if run.variant == v])}
    rows = {label: _means(study, own) for label, own in seeds.items()}
    for name in [name for name in runs[0].outcomes if all(name in run.outcomes for run in runs)]:
        # Averaged over its seeds, a variant has one figure on each resample of the test split.
        every = resampled([run.outcomes[name] for own in seeds.values() for run in own])
        parts = np.split(every, np.cumsum([len(own) for own in seeds.values()])[:-1])
        draws = {label: part.mean(0) for label, part in zip(seeds, parts, strict=True)}
        enough = runs[0].outcomes[name].unit_count >= MIN_UNITS
        for label, (first, *_) in seeds.items():
            if (full := _reference_label(study, first.variant)) != label and full in rows:
                key = f"test/{name}"
                gap = Gain.of(rows[label][key] - rows[full][key], draws[label] - draws[full])
                rows[label][f"gap/{name}"] = gap.value
                if enough:
                    rows[label] |= {f"gap_low/{name}": gap.low, f"gap_high/{name}": gap.high}
    for label, figures in published(study, fingerprint).items():
        if label in rows:
            rows[label] |= {f"published/{name}": value for name, value in figures.items()}
    return list(rows.values())


def _means(study: Study, runs: Sequence[VariantResult]) -> Row:
    row: Row = study.place(runs[0].variant)
    row["seeds"] = len(runs)
    row["epochs"] = float(np.mean([len(run.history.epochs) for run in runs]))
    row["train_seconds"] = float(np.mean([sum(e.seconds for e in run.history.epochs) for run in runs]))
    for name in [name for name in runs[0].tested if all(name in run.tested for run in runs)]:
        values = [run.tested[name] for run in runs]
        row[f"test/{name}"] = float(np.mean(values))
        row |= {f"std/{name}": float(np.std(values, ddof=1))} if len(runs) > 1 else {}
    return row


def _reference_label(study: Study, variant: Variant) -> str:
    full = [other for other in study.variants if other.name == study.full]
    return next((other for other in full if other.level == variant.level), full[0]).label
