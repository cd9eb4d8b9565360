import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from gpan.catalog.models import configure
from gpan.core.dataset import Queries
from gpan.core.distributed_context import DistributedContext
from gpan.core.task import BatchIndices
from gpan.models.sequence.base import NeuralSessionModel
from gpan.models.sequence.gpan import GPAN
from gpan.tasks.sessions.batch import masked_softmax
from gpan.training.optimizer import Optimizer, RowRMSprop
from gpan.training.trainer import build_model
from tests import toys
from tests.sessions import reference
from tests.toys import all_scores, numbered

ITEMS = 12
SESSIONS = st.lists(st.lists(st.integers(0, 6), min_size=2, max_size=14), min_size=1, max_size=7)
VARIANTS = {
    "default": ({"model.window": 9}, None),
    "paper": ({}, "paper"),
    "two heads": ({"model.heads": 2}, None),
    "GPAN-N": ({"model.position": False, "model.layers": 2}, None),
    "GPAN-S": ({"model.undirected": False}, None),
    "last click": ({"model.read_out": "last"}, "paper"),
    "summed first": ({"model.read_out": "sum_first"}, "paper"),
}


def random_model(variant, **more):
    overrides, preset = VARIANTS[variant]
    plain = {"model.dim": 8, "model.dropout": 0, "model.init_std": 0.4, "model.identity_init": False}
    config = configure(
        "gpan", plain | {"train.negatives": 0, "model.blend": False} | overrides | more, preset
    )
    model = build_model(GPAN, config, {"items": ITEMS}).double()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.copy_(torch.linspace(-0.3, 0.5, len(parameter)))
    return model


def loss_of(model, sessions):
    return toys.loss_of(model.train(), numbered(sessions, ITEMS), torch.arange(len(sessions)))


@pytest.mark.parametrize("variant", VARIANTS)
@settings(max_examples=15)
@given(SESSIONS)
def test_scores_loss_and_gradients_equal_the_equations(variant, sessions):
    model = random_model(variant)
    slow = torch.stack([reference.scores(model, session[:-1]) for session in sessions])
    slow_loss = F.cross_entropy(slow, torch.tensor([session[-1] for session in sessions]), reduction="sum")
    torch.testing.assert_close(all_scores(model, numbered(sessions, ITEMS).prefixes), slow.detach())

    loss = loss_of(model, sessions)
    torch.testing.assert_close(loss, slow_loss)
    parameters = list(model.parameters())  # autograd.grad raises if one is unused, as DDP would
    torch.testing.assert_close(
        torch.autograd.grad(loss, parameters), torch.autograd.grad(slow_loss, parameters)
    )


@pytest.mark.parametrize("variant", VARIANTS)
@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 6), max_size=14), min_size=1, max_size=4))
@torch.no_grad()
def test_the_compiled_encode_equals_the_modules(variant, prefixes):
    model = random_model(variant).float().eval()
    queries = Queries.of(np.concatenate(prefixes).astype(np.int64), map(len, prefixes))

    def encoded(network):
        vectors, bonus = network.encode(queries)
        pairs = zip(*bonus, strict=True) if bonus else ()
        return vectors[~queries.is_empty], {int(key): float(amount) for key, amount in pairs if amount}

    fast, slow = encoded(model.embeddings()), encoded(NeuralSessionModel.embeddings(model))
    torch.testing.assert_close(fast, slow, atol=1e-4, rtol=1e-4)


@settings(max_examples=10)
@given(SESSIONS, st.sampled_from(["popularity", "uniform"]))
def test_a_sample_of_everything_is_the_full_softmax(sessions, sampler):
    full, sampled = (
        random_model("default"),
        random_model("default", **{"train.negatives": ITEMS, "train.sampler": sampler}),
    )
    losses = [loss_of(model, sessions) for model in (full, sampled)]
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    rows, values = sampled.items.taken
    gradient = torch.zeros_like(full.items.weight).index_add_(0, rows, values.grad)
    torch.testing.assert_close(gradient, full.items.weight.grad)


def test_an_input_never_holds_its_answer():
    model = random_model("default")
    one, other = numbered([[1, 2, 1, 3], [4, 5]], ITEMS), numbered([[1, 2, 1, 9], [4, 4]], ITEMS)
    assert torch.equal(all_scores(model, one.prefixes), all_scores(model, other.prefixes))


def test_a_long_session_is_its_recent_window():
    model = random_model("default")
    long = [*np.random.default_rng(0).integers(ITEMS, size=10_000)]
    both = all_scores(model, numbered([long, long[-10:]], ITEMS).prefixes)
    torch.testing.assert_close(both[0], both[1])


@pytest.mark.parametrize("negatives", [0, 5])
def test_a_step_never_reads_a_value_from_its_device(negatives):
    """Meta tensors have shapes and no values, so whatever would make the host wait for a GPU fails here."""
    model, meta = random_model("default", **{"train.negatives": negatives}).float(), torch.device("meta")
    train, examples = numbered([[1, 2, 1, 3], [4, 5], [6, 6, 6]], ITEMS), torch.tensor([2, 0])
    model.fit_statistics(train)
    batch = model.task.collator(model, train)(BatchIndices(examples, slice(0, 2), np.random.default_rng(0)))
    model.to(meta).train()(batch.to(meta)).backward()
    assert model.w4.weight.grad.is_meta
    if negatives:
        rows = RowRMSprop(model.items, 0.1, decoupled=True)
        rows.step(0.1, DistributedContext(device=meta))
        assert model.items.taken is None


def test_the_papers_preset_trains_with_torchs_adam_also_when_it_samples():
    fast, slow = (random_model("paper", **{"train.negatives": 2}) for _ in range(2))
    ours = Optimizer(fast, fast.config.train, fast.config.train.l2)
    theirs = torch.optim.Adam(slow.parameters(), lr=1e-3, weight_decay=1e-5)
    for sessions in ([[1, 2, 1, 3]], [[4, 5]], [[6, 6, 0]]):
        for model in (fast, slow):
            loss_of(model, sessions).backward()
        ours.step(1e-3, DistributedContext())
        theirs.step()
        theirs.zero_grad()
    torch.testing.assert_close(fast.state_dict(), slow.state_dict())


@given(st.integers(1, 40), st.sampled_from([4, 8, 16]))
def test_the_transposed_softmax_is_the_plain_one(bins, width):
    scores, mask = (
        torch.randn(bins, 2, width, width),
        (torch.rand(bins, 1, width, width) < 0.5) | torch.eye(width).bool(),
    )
    torch.testing.assert_close(
        masked_softmax(scores, mask), scores.masked_fill(~mask, -torch.inf).softmax(-1)
    )


@pytest.mark.parametrize("sessions", [[[1, 2]], [[1, 2, 3]], [[1, 2]] * 3])
def test_no_batched_product_has_an_inner_size_of_one(sessions):
    """On CUDA, torch gives those to Triton, which needs a C compiler."""

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            inner.extend([arguments[0].shape[2]] if function is torch.ops.aten.bmm.default else [])
            return function(*arguments, **keywords or {})

    inner = []
    with Watch():
        loss_of(random_model("default"), sessions).backward()
    assert min(inner) > 1
