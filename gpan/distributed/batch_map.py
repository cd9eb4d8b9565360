"""Runs a function on numbered batches with Ray Data, and streams the results back in order."""

import logging
import pickle
import warnings
from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import Any, TypeVar

import pyarrow as pa
import ray
import ray.data
import torch
from ray.exceptions import RayError

from gpan.core.errors import InputError, TrainingError, describe_error
from gpan.distributed.cluster import MAX_RESTARTS, TOO_MANY_RESTARTS, connect, pickle_by_value
from gpan.distributed.resources import Resources
from gpan.training.progress import Progress

T = TypeVar("T")


def map_on_actors(
    function: Callable[[int], T], count: int, workers: int, model_class: type, progress: Progress
) -> Generator[T]:
    """Yield `function(0)` to `function(count - 1)`, computed by up to `workers` actors of one core each.

    `function` and all that it holds reach each actor once, through the object store, so nodes need no disk in
    common. The batch of an actor that dies is computed again.
    """
    with connect() as cluster, ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ray_remote_args")  # no named parameter limits restarts yet
        cluster.resolve_resources(Resources(workers, cpus=1, gpus=0), progress, concurrent_runs=False)
        pickle_by_value(model_class)
        logger = logging.getLogger("ray.data")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        # from_items starts no task, which would wait for ever if the actors held every core.
        numbers = ray.data.from_items([{"number": n} for n in range(count)], override_num_blocks=count)
        numbers.context.enable_progress_bars = numbers.context.print_on_execution_start = False
        numbers.context.execution_options.preserve_order = True
        results = numbers.map_batches(
            _Actor,
            fn_constructor_args=([ray.put(function)],),
            batch_size=1,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(size=min(workers, count)),
            num_cpus=1,
            max_restarts=MAX_RESTARTS,
            max_task_retries=MAX_RESTARTS,
        )
        try:
            for row in results.iter_rows():
                if isinstance(result := pickle.loads(row["result"]), Exception):
                    raise result
                yield result
        except RayError as error:
            raise TrainingError(f"A worker failed. {TOO_MANY_RESTARTS} Ray says: {error}") from None


class _Actor:
    """Holds the function. It comes in a list of one ObjectRef, which Ray leaves unresolved."""

    def __init__(self, function: list[Any]) -> None:
        torch.set_num_threads(1)
        self._function = ray.get(function[0])

    def __call__(self, batch: pa.Table) -> pa.Table:
        results = [pickle.dumps(self._result(number)) for number in batch["number"].to_pylist()]
        return pa.table({"result": pa.array(results, pa.large_binary())})

    def _result(self, number: int) -> object:
        try:
            return self._function(number)
        except Exception as error:
            return error if isinstance(error, InputError) else TrainingError(describe_error(error))
