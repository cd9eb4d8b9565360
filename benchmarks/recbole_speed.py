"""RecBole's side of speed.py, run in RecBole's own environment: python recbole_speed.py FOLDER MODEL

FOLDER/sessions holds the training examples. Prints {batch size: examples a second} for RecBole's own
batches, loss and optimiser, without its shuffling, logging or evaluation.
"""

import json
import sys
import time
import warnings

import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.utils import get_model

BATCH_SIZES = (256, 512, 1024, 2048)
EXAMPLES = 2048

warnings.simplefilter("ignore", FutureWarning)
folder, name = sys.argv[1:]
del sys.argv[1:]  # RecBole reads the command line
torch.set_num_threads(1)
settings = {
    "data_path": folder,
    "benchmark_filename": ["train", "valid", "test"],
    "USER_ID_FIELD": "session_id",
    "alias_of_item_id": ["item_id_list"],
    "load_col": None,
    "train_neg_sample_args": None,
    "embedding_size": 100,
    "hidden_size": 100,
    "MAX_ITEM_LIST_LENGTH": 30,
    "use_gpu": False,
}
config = Config(model=name, dataset="sessions", config_dict=settings)
loader = data_preparation(config, create_dataset(config))[0]
model = get_model(name)(config, loader.dataset).train()
optimizer = torch.optim.Adam(model.parameters())
speeds = {}
for size in BATCH_SIZES:
    examples = loader.dataset[torch.randperm(len(loader.dataset))[: size + EXAMPLES]]
    for first in range(0, size + EXAMPLES, size):
        if first == size:
            started = time.perf_counter()
        optimizer.zero_grad()
        model.calculate_loss(examples[first : first + size]).backward()
        optimizer.step()
    speeds[size] = EXAMPLES / (time.perf_counter() - started)
print(json.dumps(speeds))
