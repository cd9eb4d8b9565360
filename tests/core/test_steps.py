"""Steps that a GPU can replay. On torch's `meta` device a tensor has a shape and no values to read."""

import pickle
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from gpan.catalog.models import configure
from gpan.core.distributed_context import DistributedContext
from gpan.core.task import BatchIndices
from gpan.models.sequence.gpan import GPAN
from gpan.tasks.ratings import sparse
from gpan.tasks.sessions.task import SESSIONS
from gpan.tasks.topn.task import TOPN
from gpan.training import padding
from gpan.training.optimizer import Optimizer
from gpan.training.steps import Parcel, Step, Stepper
from gpan.training.trainer import build_model, fit, shuffled
from tests.toys import new_model, toy_log

META = torch.device("meta")
SEQUENCE_MODELS = ["gpan", "sasrec", "topn/gpan", "topn/sasrec"]


def prepared(name, settings=None):
    config = configure(name, {"model.dim": 8, "model.dropout": 0, **(settings or {})})
    data = (TOPN if "/" in name else SESSIONS).demo().split(config)
    model = new_model(config, data)
    model.fit_statistics(data.train)
    return model, data.train


def steps_of(model, train, indices, count, size=1000):
    rng, collate = np.random.default_rng(0), model.collator(train)
    for number in range(count):
        examples = shuffled(indices, model.run_length, rng)[:size]
        batch = collate(BatchIndices(examples, slice(0, size), rng))
        yield Step(batch, *torch.tensor([0.01 / (1 + number), 1 / size]))


class Operations(TorchDispatchMode):
    """Records each operation on the device, with all of its arguments but the tensors' values."""

    def __init__(self):
        super().__init__()
        self.found, self.copies = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = None if "_fused_adam" in str(operation) else operation(*args, **(kwargs or {}))
        devices = {own.device for own in tree_leaves((args, kwargs, result)) if torch.is_tensor(own)}
        if len(devices) > 1 and "like" not in str(operation):
            self.copies += 1
        if devices == {META} and not operation.is_view:
            shapes = tree_map(lambda own: own.shape if torch.is_tensor(own) else own, (args, kwargs))
            self.found.append(f"{operation}{shapes}")
        return result


@pytest.mark.parametrize("name", [*SEQUENCE_MODELS, "topn/gat", "topn/gcn"])
def test_on_a_device_steps_have_few_shapes_one_copy_no_reads_and_the_same_operations(name, monkeypatch):
    # `meta` lacks autocast, Adam and one product. On a card, test_gpu.py has them.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(sparse, "_sampled_product", lambda edges, left, _: left.new_empty(len(edges.source)))
    model, train = prepared(name, {"model.dropout": 0.1})
    indices = model.task.train_indices(model, train)
    model.to(META)
    stepper = Stepper(model, Optimizer(model, model.config.train, 0.1), DistributedContext(device=META))
    steps = list(steps_of(model, train, indices, 40))
    assert len({Parcel.of(step, pinned=False).shapes for step in steps}) <= 8
    taken, by_shape = stepper.run(iter(steps)), defaultdict(list)
    for step in steps[:9]:
        with Operations() as operations:
            next(taken)
        assert operations.copies == 1
        by_shape[Parcel.of(step, pinned=False).shapes].append(operations.found)
    for first, *later in by_shape.values():
        assert all(len(own) > 50 and own == first[-len(own) :] for own in later)


@pytest.mark.parametrize("settings", [{}, {"train.negatives": 0}, {"train.optimizer": "adamw"}])
@pytest.mark.parametrize("name", SEQUENCE_MODELS)
def test_padded_steps_learn_what_unpadded_ones_do(name, settings):
    def trained(is_padded):
        model, train = prepared(name, {"train.negatives": 50, "train.precision": "fp32"} | settings)
        getattr(model, "network", model).has_fixed_steps = is_padded
        stepper = Stepper(model, Optimizer(model, model.config.train, 0.1, 1e-4), DistributedContext())
        steps = list(steps_of(model, train, model.task.train_indices(model, train), 3, 100))
        assert len(steps[0].batch.targets) == (136 if is_padded else 100)
        list(stepper.run(iter(steps)))
        return stepper.total, dict(model.named_parameters())

    torch.testing.assert_close(trained(True), trained(False), atol=1e-4, rtol=1e-4)


def test_a_parcel_holds_the_steps_values():
    model, train = prepared("topn/sasrec")
    for step in steps_of(model, train, model.train_indices(train), 2):
        parcel = Parcel.of(step, pinned=False)
        arrived = parcel.viewing(parcel.content.clone())
        assert all(a.equal(b) and a is not b for a, b in zip(arrived.tensors(), step.tensors(), strict=True))


def test_a_users_subclass_gets_unpadded_batches():
    are_whole = []

    class Own(GPAN):
        def encode(self, clicks, batch):
            are_whole.append(int(batch.lengths.sum()) == len(clicks) and bool(batch.lengths.all()))
            return super().encode(clicks, batch)

    config = configure("gpan", {"train.epochs": 1, "model.blend": False})
    data = toy_log().split(config)
    list(fit(build_model(Own, config, data.sizes), replace(data, val=None)))
    assert are_whole and all(are_whole)


@given(st.integers(1, 10**7))
def test_a_fixed_size_adds_at_most_an_eighth(count):
    size = padding.fixed_size(count)
    assert count <= size <= max(count * 9 / 8, count + padding.MIN_MULTIPLE)
    assert padding.fixed_size(size) == size


def test_data_is_pickled_as_buffers_that_workers_can_share():
    train, buffers = prepared("topn/gat")[1], []
    message = pickle.dumps(train, protocol=5, buffer_callback=buffers.append)
    arrived = pickle.loads(message, buffers=[buffer.raw().toreadonly() for buffer in buffers])
    assert [own.data_ptr() for own in arrived.tensors()] == [own.data_ptr() for own in train.tensors()]
    assert len(message) < 2000 and arrived.item.equal(train.item)
