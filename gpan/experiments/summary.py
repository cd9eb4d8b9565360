"""From a study's runs to a row for each variant: means, paired intervals and the paper's own figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpan.core.config import RunConfig
from gpan.core.intervals import MIN_UNITS, Gain, PerExampleMetric, resampled
from gpan.core.metrics import Metrics
from gpan.experiments.designs import Study, Variant
from gpan.training.checkpoint import History

Row = dict[str, Any]

# A paper's figures go with a data set's fingerprint, never with its name.
DIGINETICA, NOWPLAYING, TMALL = "0cdb03a4d75b0af7", "c2f74afd2ad2f7b5", "a4c537f4029b9af0"
AMAZON = ("cd6b9a3a0faaf6e1", "bb386f5ac8294ace")

# GPAN's paper, in percent, for Diginetica, Nowplaying and Tmall. P@10, P@20, MRR@10, MRR@20:
_TABLE_2 = {
    "pop": ((0.76, 1.18, 0.26, 0.28), (1.86, 2.28, 0.83, 0.86), (1.67, 2.00, 0.88, 0.90)),
    "itemknn": ((25.07, 35.77, 10.77, 11.57), (10.96, 15.94, 4.55, 4.91), (6.65, 9.15, 3.11, 3.31)),
    "fpmc": ((15.43, 26.53, 6.20, 6.95), (5.28, 7.36, 2.68, 2.82), (13.10, 16.06, 7.12, 7.32)),
    "gru4rec": ((17.93, 29.45, 7.33, 8.33), (6.74, 7.92, 4.40, 4.48), (9.47, 10.93, 5.78, 5.89)),
    "narm": ((35.44, 49.70, 15.13, 16.17), (13.60, 18.59, 6.62, 6.93), (19.17, 23.30, 10.42, 10.70)),
    "stamp": ((33.98, 45.64, 14.26, 14.32), (13.22, 17.66, 6.57, 6.88), (22.63, 26.47, 13.12, 13.36)),
    "srgnn": ((36.86, 50.73, 15.52, 17.59), (14.17, 18.87, 7.15, 7.47), (23.41, 27.57, 13.45, 13.72)),
    "fgnn": ((37.72, 50.58, 15.95, 16.84), (13.89, 18.78, 6.80, 7.15), (20.67, 25.24, 10.07, 10.39)),
    "gpan": ((40.82, 53.96, 17.94, 18.84), (17.14, 22.64, 7.23, 7.66), (23.78, 28.27, 13.57, 13.86)),
}
# P@20, MRR@20:
_TABLE_3 = {
    "K1": ((53.85, 18.79), (21.23, 7.26)),
    "K2": ((53.89, 18.76), (22.12, 7.51)),
    "K3": ((53.94, 18.82), (22.53, 7.69)),
    "K4": ((53.96, 18.84), (22.64, 7.66)),
    "K5": ((53.94, 18.80), (22.15, 7.48)),
}
# The GAT's paper. Precision, recall, F1, AUC:
_TABLE_1 = {
    "svd": (0.65, 0.69, 0.67, 0.70),
    "mf": (0.68, 0.71, 0.69, 0.71),
    "gcn": (0.72, 0.74, 0.73, 0.77),
    "gat": (0.75, 0.78, 0.76, 0.85),
}
# The points of its figures that its text puts a number on:
_F1 = {
    "sparsity": {"gat-90": 0.58},
    "updates": {"static": 0.75, "attention": 0.74, "layerwise": 0.78},
    "regularization": {"none": 0.63, "both": 0.78},
}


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
            if (reference := _reference_label(study, first.variant)) != label and reference in rows:
                key = f"test/{name}"
                gap = Gain.of(rows[label][key] - rows[reference][key], draws[label] - draws[reference])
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
    reference = [other for other in study.variants if other.name == study.reference]
    return next((other for other in reference if other.level == variant.level), reference[0]).label


def published(study: Study, fingerprint: str) -> dict[str, Metrics]:
    """The paper's metrics by variant label, as fractions. Empty for data that the paper did not use."""
    if study.task == "topn":  # no paper has this task's figures
        return {}
    if fingerprint in AMAZON:
        if study.name == "baselines":
            names = ("precision", "recall", "f1", "auc")
            return {model: dict(zip(names, row, strict=True)) for model, row in _TABLE_1.items()}
        return {label: {"f1": f1} for label, f1 in _F1[study.name].items()}
    if study.name == "depth":
        rows = _rows_for_dataset(fingerprint, _TABLE_3, ("hit_at_20", "mrr_at_20"))
    else:
        rows = _rows_for_dataset(fingerprint, _TABLE_2, ("hit_at_10", "hit_at_20", "mrr_at_10", "mrr_at_20"))
    return {study.reference: rows["gpan"]} if study.name == "ablation" and rows else rows


def _rows_for_dataset(
    fingerprint: str, table: Mapping[str, Sequence[Sequence[float]]], names: Sequence[str]
) -> dict[str, Metrics]:
    return {
        label: {name: round(percent / 100, 4) for name, percent in zip(names, figures, strict=True)}
        for label, row in table.items()
        for data, figures in zip((DIGINETICA, NOWPLAYING, TMALL), row, strict=False)
        if data == fingerprint
    }
