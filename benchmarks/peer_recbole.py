"""RecBole's STAMP for peers.py, run in RecBole's own environment. Only the training steps are timed.

Of RecBole's STAMP, SRGNN and CORE, it trains fastest.
"""

import json
import time
import warnings
from pathlib import Path

import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.utils import get_model

WINDOW, BATCH, RATE = 10, 512, 0.005

warnings.simplefilter("ignore", FutureWarning)
torch.set_num_threads(1)
job = json.loads(Path("job.json").read_text())
splits = {
    "train": [(session[:n], session[n]) for session in job["sessions"] for n in range(1, len(session))],
    "valid": [([0], 0)],
    "test": [(prefix, 0) for prefix in job["prefixes"]],
}
Path("sessions").mkdir()
for name, examples in splits.items():
    rows = (
        f"{n}\t{' '.join(map(str, prefix[-WINDOW:]))}\t{target}\n"
        for n, (prefix, target) in enumerate(examples)
    )
    Path(f"sessions/sessions.{name}.inter").write_text(
        "session_id:token\titem_id_list:token_seq\titem_id:token\n" + "".join(rows)
    )
settings = {
    "data_path": ".",
    "benchmark_filename": list(splits),
    "USER_ID_FIELD": "session_id",
    "alias_of_item_id": ["item_id_list"],
    "load_col": None,
    "train_neg_sample_args": None,
    "embedding_size": 100,
    "MAX_ITEM_LIST_LENGTH": WINDOW,
    "use_gpu": False,
}
config = Config(model="STAMP", dataset="sessions", config_dict=settings)
train, _, test = (loader.dataset for loader in data_preparation(config, create_dataset(config)))
model = get_model("STAMP")(config, train)
optimizer, points, seconds, seen = torch.optim.Adam(model.parameters(), RATE), [], 0.0, 0
for budget in job["seconds"]:
    model.train()
    while seconds < budget:
        batch, started = train[torch.randint(len(train), (BATCH,))], time.process_time()
        optimizer.zero_grad()
        model.calculate_loss(batch).backward()
        optimizer.step()
        seconds, seen = seconds + time.process_time() - started, seen + BATCH
    with torch.no_grad():
        scores = (
            model.eval().full_sort_predict(test[at : at + 200])[:, 1:] for at in range(0, len(test), 200)
        )
        best = torch.cat([chunk.topk(20).indices + 1 for chunk in scores])
    lists = train.id2token("item_id", best.numpy()).astype(int).tolist()
    points.append({"seconds": seconds, "examples": seen, "lists": lists})
Path("lists.json").write_text(json.dumps(points))
