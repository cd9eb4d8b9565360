"""For speed.py, run in RecTools' own environment: python peer_rectools.py EVENTS.npy SETTINGS

It trains RecTools' SASRec. For each line on the standard input it takes steps for a second, and prints
its examples a CPU second as JSON.
"""

import json
import sys
import time
import warnings
from typing import Any

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Callback, Trainer
from rectools.dataset import Dataset
from rectools.models import SASRecModel


class Turns(Callback):  # type: ignore[misc]
    def on_train_start(self, *_: Any) -> None:
        self.await_turn()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, number: int) -> None:
        self.examples += int((batch["y"] > 0).sum())
        if (seconds := time.process_time() - self.started) > 1:
            print(json.dumps({"examples a second": self.examples / seconds}), flush=True)
            self.await_turn()

    def await_turn(self) -> None:
        if not sys.stdin.readline():
            sys.exit()
        self.started, self.examples = time.process_time(), 0


def trainer() -> Any:
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return Trainer(accelerator="cpu", max_epochs=-1, callbacks=[Turns()], **quiet)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    users, items = np.load(sys.argv[1])
    times = pd.to_datetime(np.arange(len(users)), unit="s")
    events = pd.DataFrame({"user_id": users, "item_id": items, "weight": 1, "datetime": times})
    SASRecModel(**json.loads(sys.argv[2]), get_trainer_func=trainer).fit(Dataset.construct(events))
