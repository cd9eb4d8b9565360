"""RecTools' SASRec for peers.py, run in RecTools' own environment. Only the training steps are timed."""

import copy
import json
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Callback, Trainer
from rectools.dataset import Dataset
from rectools.models import SASRecModel

warnings.simplefilter("ignore")
torch.set_num_threads(1)
job, points = json.loads(Path("job.json").read_text()), []


def dataset(sessions: list[list[int]]) -> Dataset:
    users = np.repeat(np.arange(len(sessions)), list(map(len, sessions)))
    times = pd.to_datetime(np.arange(len(users)), unit="s")
    return Dataset.construct(
        pd.DataFrame({"user_id": users, "item_id": np.concatenate(sessions), "weight": 1, "datetime": times})
    )


class KeepWeights(Callback):
    def on_train_start(self, trainer: Trainer, module: torch.nn.Module) -> None:
        self.started, self.examples = time.process_time(), 0

    def on_train_batch_end(
        self, trainer: Trainer, module: torch.nn.Module, _: object, batch: dict, number: int
    ) -> None:
        self.examples += int((batch["y"] > 0).sum())
        if (seconds := time.process_time() - self.started) > job["seconds"][len(points)]:
            points.append(
                {"seconds": seconds, "examples": self.examples, "weights": copy.deepcopy(module.state_dict())}
            )
            trainer.should_stop = len(points) == len(job["seconds"])


def trainer() -> Trainer:
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return Trainer(accelerator="cpu", max_epochs=-1, callbacks=[KeepWeights()], **quiet)


model = SASRecModel(
    n_blocks=1,
    n_heads=1,
    n_factors=100,
    session_max_len=10,
    loss="sampled_softmax",
    n_negatives=128,
    batch_size=256,
    lr=0.005,
    get_trainer_func=trainer,
    recommend_torch_device="cpu",
)
model.fit(dataset(job["sessions"]))
queries = dataset(job["prefixes"])
for point in points:
    model.lightning_model.load_state_dict(point.pop("weights"))
    lists = model.recommend(np.arange(len(job["prefixes"])), queries, 20, filter_viewed=False)
    point["lists"] = lists.pivot(index="user_id", columns="rank", values="item_id").to_numpy().tolist()
Path("lists.json").write_text(json.dumps(points))
