"""Starting a model from an earlier one, whose catalogue was different."""

from typing import Any

import numpy as np
import torch

from gpan.core.dataset import UNKNOWN, Vocabulary
from gpan.core.model import Model
from gpan.core.task import Vocabularies
from gpan.training.layers import SparseEmbedding


@torch.no_grad()
def warm_start(
    model: Model[Any], vocabularies: Vocabularies, earlier: Model[Any], earlier_vocabularies: Vocabularies
) -> None:
    """Copy the parameters that fit. Table rows are matched by id, and a new id keeps its fresh row."""
    tables = {
        f"{name}.weight": m.holds for name, m in model.named_modules() if isinstance(m, SparseEmbedding)
    }
    inherited = dict(earlier.named_parameters())
    own_ids, earlier_ids = trained_ids(model, vocabularies), trained_ids(earlier, earlier_vocabularies)
    for name, parameter in model.named_parameters():
        old = inherited.get(name)
        if old is not None and name in tables and old.shape[1:] == parameter.shape[1:]:
            rows = torch.from_numpy(_earlier_rows(tables[name], own_ids, earlier_ids))
            parameter[rows != UNKNOWN] = old[rows[rows != UNKNOWN]]
        elif old is not None and name not in tables and old.shape == parameter.shape:
            parameter.copy_(old)


def trained_ids(model: Model[Any], vocabularies: Vocabularies) -> Vocabularies:
    """The `vocabularies` without the unseen items, which have no row in any table."""
    return {
        name: known if len(known) == model.sizes[name] else Vocabulary(known.ids[: model.sizes[name]])
        for name, known in vocabularies.items()
    }


def _earlier_rows(holds: tuple[str, ...], vocabularies: Vocabularies, earlier: Vocabularies) -> np.ndarray:
    rows, first = [], 0
    for name in holds:
        numbers = earlier[name].encode(vocabularies[name].ids)
        rows.append(np.where(numbers == UNKNOWN, UNKNOWN, first + numbers))
        first += len(earlier[name])
    return np.concatenate(rows)
