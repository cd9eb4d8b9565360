"""The figures of buy again and discover, against the lists that `recommend` gives."""

import numpy as np
import pytest

from gpan.core.metrics import PAGES
from tests.items.shop import fitted, log


@pytest.mark.parametrize("name", ["topn/gat", "topn/itemknn"])
def test_each_is_the_recall_of_its_rules_list_on_its_own_kind_of_target(name):
    model, data = fitted(name, None, log(500, "user", people=60))
    metrics = model.model.evaluate(data.val).metrics
    users, items = data.vocabularies["users"].ids, data.vocabularies["items"].ids
    recalls = {page: [] for page in PAGES}
    for user in data.val.user.unique().tolist():
        had = set(data.train.item[data.train.user == user].tolist())
        later = set(data.val.item[data.val.user == user].tolist())
        for page, rule, wanted in (
            ("again", "only_seen", later & had),
            ("discover", "exclude_seen", later - had),
        ):
            if wanted:
                shown = set(model.recommend([users[user]], 10, **{rule: True})["item"])
                recalls[page].append(np.mean([item >= 0 and items[item] in shown for item in wanted]))
    for page, values in recalls.items():
        assert metrics[f"{page}_recall_at_10"] == pytest.approx(np.mean(values))


def test_there_are_none_where_lists_leave_out_what_a_user_has():
    model, data = fitted("topn/pop", None, log(200, "user", people=60), **{"data.repeats": "drop"})
    assert not any(name.startswith(tuple(PAGES)) for name in model.model.evaluate(data.val).metrics)
