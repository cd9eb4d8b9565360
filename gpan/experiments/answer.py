"""A study's answer to its question, in one sentence."""

import math
from collections.abc import Sequence

from gpan.catalog.models import model_class
from gpan.core.metrics import metric_label
from gpan.experiments.designs import Study
from gpan.experiments.summary import Row
from gpan.experiments.tables import number

BETTER, WORSE, LEVEL = "clearly better than", "clearly worse than", "not clearly different from"


def answer(study: Study, rows: Sequence[Row]) -> str:
    """How the study's reference variant compares with the others, on the task's default objective."""
    task = model_class(study.model).task
    name, sign = task.metric.removeprefix("val/"), task.objectives[task.metric]
    key, metric = f"test/{name}", f"test {metric_label(name)}"
    own, others = ([row for row in rows if (row["variant"] == study.full) == is_own] for is_own in (1, 0))
    if not own:
        best = max(rows, key=lambda row: sign * row[key])
        return (
            f"There is no answer until {study.full} has run; so far {best['variant']} has the best {metric}, "
            f"{number(best[key])}."
        )
    seeds = ", on one seed" if min(row["seeds"] for row in rows) == 1 else ""
    if study.axis == "sparsity":
        levels = [f"{number(row[key])} with {row[study.axis]}% removed" for row in (own[0], own[-1])]
        ahead = [
            f"{row[study.axis]}%"
            for row in own
            if {_standing(row, r, name, sign) for r in others if r[study.axis] == row[study.axis]} == {BETTER}
        ]
        rivals = f", and it is {BETTER} every other model at {_listed(ahead) or 'no level'}" * bool(others)
        return f"The {metric} of {study.full} is {_listed(list(dict.fromkeys(levels)))}{rivals}{seeds}."
    ranked = sorted(others, key=lambda row: -sign * row[key])
    clauses = [
        f"{standing} {_listed(names)}"
        for standing in (WORSE, LEVEL, BETTER)
        if (
            names := [
                f"{row['variant']} ({number(row[key])})"
                for row in ranked
                if _standing(own[0], row, name, sign) == standing
            ]
        )
    ]
    compared = "; and ".join(filter(None, ("; ".join(clauses[:-1]), *clauses[-1:]))) or "the only variant run"
    return f"With a {metric} of {number(own[0][key])}, {study.full} is {compared}{seeds}."


def _standing(reference: Row, other: Row, name: str, sign: int) -> str:
    """A gap is clear if its interval leaves out 0, and it is over twice the standard error of the seeds."""
    gap, low, high = (other.get(f"{part}/{name}", 0) for part in ("gap", "gap_low", "gap_high"))
    seed_error = math.sqrt(sum(row.get(f"std/{name}", 0) ** 2 / row["seeds"] for row in (reference, other)))
    if low <= 0 <= high or abs(gap) <= 2 * seed_error:
        return LEVEL
    return WORSE if sign * gap > 0 else BETTER


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))
