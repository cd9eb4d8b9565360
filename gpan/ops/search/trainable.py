"""One trial, as Ray Tune runs it: an epoch a step."""

import json
from collections.abc import Generator
from dataclasses import asdict, replace
from typing import Any

from ray import tune

from gpan.core.checkpoint import Checkpoint
from gpan.core.errors import explained
from gpan.ops.cluster import within_reach
from gpan.ops.plan import Plan, epochs
from gpan.ops.storage import Storage


class TrialActor(tune.Trainable):
    """Trains in its own process, or starts Ray Train workers. Tune reuses it from trial to trial."""

    def setup(self, config: dict[str, Any], plan: Plan, storage: Storage, driver: str) -> None:  # type: ignore[override]
        self._plan, self._checkpoints = plan, within_reach(storage, driver)
        self._epochs = self._run(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._epochs.close()
        self._epochs = self._run(new_config)
        return True

    def step(self) -> dict[str, Any]:
        """A trial's own failure is a result: Tune's retries are kept for actors that die."""
        try:
            history = next(self._epochs).history
        except Exception as error:
            return {"failure": explained(error)}
        return {"history": json.dumps(asdict(history))}

    def cleanup(self) -> None:
        self._epochs.close()

    def _run(self, trial: dict[str, Any]) -> Generator[Checkpoint]:
        plan = replace(self._plan, config=self._plan.config.override(json.loads(trial["params"])))
        yield from epochs(plan, self._checkpoints and self._checkpoints.child(f"trial-{trial['number']}"))
