"""A tiny run of each task: four steps an epoch, the last one short, for three epochs."""

from pathlib import Path

import numpy as np

from tests.support import tiny
from tests.support.reference import OPTIMIZER


def flags_of(task, models, folder=Path()):
    """Writes the task's data into `folder`."""
    flags = OPTIMIZER | {"max_epochs": 3, "batch_size": 2, "val_ratio": 0.2, "eval_interval": 3}
    rng = np.random.default_rng(0)
    data = (folder / task).absolute()
    data.mkdir(exist_ok=True)
    if task == "dialogue":
        items = tiny.write_jsonl(data / "items.jsonl", tiny.chats(16, most_replies=2))
        return flags | {"model": models("llama"), "data": items, "max_length": 64, "total_batch_size": 4}
    if task == "tokens":
        for name, windows in (("val_000", 3), ("train_001", 6), ("train_002", 7)):
            np.save(data / f"text_{name}.npy", rng.integers(20, size=16 * windows + 1, dtype=np.uint16))
        tokens = {"max_length": 16, "total_batch_size": 64, "eval_generations": 0}
        return flags | tokens | {"model": models("gpt2"), "data": data}
    for index in range(2):
        features = rng.normal(size=(16, 5)).astype(np.float32)
        np.save(data / f"features_shard_{index:03}.npy", features)
        np.save(data / f"labels_shard_{index:03}.npy", (features[:, 0] > 0).astype(np.int32))
    return flags | {"model": "mlp", "data": data, "total_batch_size": 8}
