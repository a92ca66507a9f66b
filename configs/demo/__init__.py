"""The run that `train` does when it is given neither a model nor data."""

from pathlib import Path

DEMO = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": Path(__file__).parent / "lighthouse.jsonl",
    "extractor": "expanded",
    "val_ratio": 0.125,
    "total_batch_size": 8,
    "learning_rate": 3e-4,
    "max_epochs": 1,
    "eval_interval": 6,
    "eval_generations": 1,
}
