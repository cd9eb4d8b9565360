from itertools import islice

import pytest
import torch

from gpan.core.config import TrainConfig
from gpan.core.errors import InputError, TrainingError
from gpan.training.checkpoint import Checkpoint
from gpan.training.trainer import fit, steps_per_epoch
from tests.toys import new_model, small, toy_log, trained

EXACTLY = {"rtol": 0, "atol": 0}


@pytest.mark.parametrize("negatives", [0, 20])
def test_resuming_from_any_epoch_gives_the_undisturbed_run(tmp_path, negatives):
    config = small(train__epochs=3, train__negatives=negatives, model__dropout=0.3)
    whole, data, history = trained(config)
    for stop in (1, 2, 3):
        next(islice(fit(new_model(config, data), data), stop - 1, None)).save(tmp_path / "checkpoint")
        torch.rand(stop)  # a new process has another random state
        resumed = new_model(config, data)
        rest = [
            c.history.epochs[-1].metrics
            for c in fit(resumed, data, resume=Checkpoint.load(tmp_path / "checkpoint"))
        ]
        assert rest == [epoch.metrics for epoch in history.epochs[stop:]]
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), **EXACTLY)


def test_early_stopping_keeps_the_best_epoch_also_across_a_resume(tmp_path):
    config = small(train__epochs=50, train__lr=0.05, train__patience=2)
    data = toy_log().split(config)
    model, weights = new_model(config, data), []
    for checkpoint in fit(model, data):
        weights.append({name: tensor.clone() for name, tensor in checkpoint.weights.items()})
        if not checkpoint.history.finished:
            checkpoint.save(tmp_path / "last-but-one")
    history = checkpoint.history
    assert len(history.epochs) == history.best.number + 2 < 50
    of_network = [epoch.metrics["val/mrr_at_20"] for epoch in history.epochs[:-1]]
    assert history.best.metrics["val/network_mrr_at_20"] == max(of_network)
    assert history.best.metrics["val/mrr_at_20"] == model.evaluate(data.val).metrics["mrr_at_20"]
    best, state = weights[history.best.number - 1], model.state_dict()
    torch.testing.assert_close({name: state[name] for name in best}, best, **EXACTLY)
    (last,) = fit(new_model(config, data), data, resume=Checkpoint.load(tmp_path / "last-but-one"))
    torch.testing.assert_close(last.best_weights, model.state_dict(), **EXACTLY)


@pytest.mark.parametrize("negatives", [0, 20])
@pytest.mark.parametrize(
    "change",
    [
        {"model__layers": 2},
        {"train__lr_decay": 0.5},
        {"model__dropout": 0.4},
        {"train__l2": 0.4},
        {"seed": 1},
    ],
    ids=str,
)
def test_each_searched_key_changes_the_model(change, negatives):
    plain = {"train__epochs": 1, "train__negatives": negatives}
    before, after = (trained(small(**plain, **more))[0].items.weight for more in ({}, change))
    assert (before - after).abs().max() > 1e-4


def test_a_sampled_step_updates_only_the_rows_in_use():
    config = small(train__epochs=1, train__batch_size=8, train__negatives=5, data__validation=0)
    data = toy_log().split(config)
    model, changed = new_model(config, data), []
    before = model.items.weight.clone()

    def count(done, total):
        changed.append((model.items.weight != before).any(1).sum().item())
        before.copy_(model.items.weight)

    list(fit(model, data, on_step=count))
    assert 5 < min(changed) <= max(changed) <= 8 * 7 + 5 < len(before)


@pytest.mark.parametrize("negatives", [0, 20])
def test_bf16_learns_as_fp32_does(negatives):
    configs = (small(train__precision=kind, train__negatives=negatives) for kind in ("fp32", "bf16"))
    exact, rough = (trained(config)[2].best.metrics["train/loss"] for config in configs)
    assert rough != exact
    assert rough == pytest.approx(exact, rel=0.05)


def test_a_nan_loss_fails_the_run():
    with pytest.raises(TrainingError, match="loss became nan"):
        trained(small(train__lr=1e30))


def test_training_leaves_the_callers_random_state_alone():
    before = torch.get_rng_state()
    trained(small(train__epochs=1))
    assert torch.equal(torch.get_rng_state(), before)


def test_every_worker_needs_an_example_in_every_batch():
    assert steps_per_epoch(101, TrainConfig(batch_size=100), workers=50) == 2
    with pytest.raises(InputError, match="cannot be shared by 3 workers"):
        steps_per_epoch(101, TrainConfig(batch_size=2), workers=3)


def test_a_large_batch_does_not_starve_a_small_log():
    config = TrainConfig(batch_size=1024, min_steps=100)
    assert [steps_per_epoch(n, config) for n in (100, 2560, 50_000, 1_024_000)] == [1, 10, 100, 1000]


def test_a_damaged_checkpoint_is_refused(tmp_path):
    config = small(train__epochs=1)
    data = toy_log().split(config)
    next(fit(new_model(config, data), data)).save(path := tmp_path / "checkpoint")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged"):
        Checkpoint.load(path)
