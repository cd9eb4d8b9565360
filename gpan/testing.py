"""The tests that every model must pass, for pytest. gpan's own models pass the same.

class TestMine(ModelContract):
    model = Mine
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch

from gpan.catalog.models import configure, in_task, model_class, model_name, task_named
from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset
from gpan.core.model import Model
from gpan.core.task import BatchIndices
from gpan.events.log import Log
from gpan.recommender import Recommender
from gpan.training.trainer import build_model, fit


class ModelContract:
    model: ClassVar[str | type[Model[Any]]]
    overrides: ClassVar[Mapping[str, object]] = {}
    """Settings for the tests, such as a small `model.dim`."""
    _fitted: ClassVar[tuple[Model[Any], Dataset[Any]]]

    @classmethod
    def log(cls) -> Log:
        """The data to test on: by default, the task's demo."""
        return task_named(model_class(model_name(cls.model)).task.name).demo()

    @classmethod
    def fitted(cls) -> tuple[Model[Any], Dataset[Any]]:
        """The model, trained once for all of the tests, and its data."""
        if "_fitted" not in vars(cls):
            config = configure(model_name(cls.model), cls.overrides)
            data = cls.log().split(config)
            cls._fitted = _trained(config, data), data
        return cls._fitted

    def test_it_beats_the_trivial_baseline(self) -> None:
        model, data = self.fitted()
        task, trivial = (
            model.task,
            _trained(configure(in_task(model.task.baselines[0], model.task.name)), data),
        )
        ours, theirs = (each.evaluate_per_example(data.test).metric for each in (model, trivial))
        gain = task.objectives[task.metric] * (ours - theirs)
        assert gain > 0 or (gain == 0 and model.config.name in task.baselines), (ours, theirs)

    def test_it_answers_the_same_after_saving_and_loading(self, tmp_path: Path) -> None:
        model, data = self.fitted()
        before, queries = Recommender(model, data.vocabularies, {}), self._queries()
        before.save(tmp_path)
        pd.testing.assert_frame_equal(
            Recommender.load(tmp_path).recommend(queries), before.recommend(queries)
        )

    def test_an_answer_does_not_depend_on_the_other_queries(self) -> None:
        model, data = self.fitted()
        recommender, queries = Recommender(model, data.vocabularies, {}), self._queries()
        together = recommender.recommend(queries, k=5)
        for number, query in enumerate(queries):
            alone, among = recommender.recommend([query], k=5), together[together["query"] == number]
            np.testing.assert_allclose(alone["score"], among["score"], atol=1e-4)

    def test_a_query_of_unknown_ids_gets_the_fallback(self) -> None:
        model, data = self.fitted()
        query = model.task.parse_query(data.vocabularies, ["an id that no log has"])
        answer = Recommender(model, data.vocabularies, {}).recommend([query], k=5)
        assert answer["fallback"].tolist() == [True] * 5

    def test_its_metrics_are_the_means_of_its_examples(self) -> None:
        model, data = self.fitted()
        evaluation = model.evaluate(data.test)
        for name, per_example in evaluation.per_example.items():
            assert math.isclose(per_example.metric, evaluation.metrics[name], rel_tol=1e-6), name

    def test_a_step_uses_every_parameter(self) -> None:
        """DDP requires it. A model without parameters takes no step."""
        fitted, data = self.fitted()
        model = build_model(type(fitted), fitted.config, data.sizes).train()
        model.fit_statistics(data.train)
        if list(model.parameters()):
            indices = BatchIndices(torch.arange(64), slice(0, 64), np.random.default_rng(0))
            model(model.task.collator(model, data.train)(indices)).backward()
        dense = {name: p for name, p in model.named_parameters() if p.requires_grad}
        assert not [name for name, p in dense.items() if p.grad is None or not p.grad.isfinite().all()]

    def _queries(self) -> list[Any]:
        model, data = self.fitted()
        return model.task.example_queries(data.vocabularies, 30)


def _trained(config: RunConfig, data: Dataset[Any]) -> Model[Any]:
    model = build_model(model_class(config.qualified_name), config, data.sizes)
    list(fit(model, data))
    return model.eval()
