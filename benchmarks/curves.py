"""python -m benchmarks.curves shuffle|bf16

That the speed costs no learning. `shuffle` compares the two values of --shuffle_unit by step and by second, and `bf16`
sets the fast path beside the plain one. The runs are kept in --folder, and one that was stopped goes on.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.measure import print_table
from benchmarks.peers.inputs import PERSONA_CHAT, as_argv, write_chat_model

UNITS = ("conversation", "sample")
PACE_STEPS = 6
TINY = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 2048}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}


def train(folder, flags):
    """The lines of metrics.jsonl."""
    flags = flags | {"output_dir": folder, "eval_generations": 0}
    subprocess.run([sys.executable, "-m", "shardtune.launch.train", *as_argv(flags)], check=True)
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def column(metrics, name):
    return {line["step"]: line[name] for line in metrics if name in line}


def pretrained(arguments, unit):
    """The learning rate is constant, so that a curve can be read at any point as a run of that length."""
    flags = {"model": arguments.model, "data": PERSONA_CHAT / arguments.file, "extractor": "expanded"}
    flags |= {"learning_rate": 1e-4, "lr_schedule": "constant", "warmup_steps": 2, "precision": "bf16"}
    return flags | {"shuffle_unit": unit, "seed": arguments.seed}


def run_folder(arguments, steps, unit):
    model, file = Path(arguments.model).name, Path(arguments.file).stem
    return arguments.folder / f"{model}-{file}-{steps}-{arguments.seed}-{unit}"


def val_losses(arguments, unit):
    steps = arguments.steps * (2 if unit == "conversation" else 1)  # so that both take about as long
    flags = {"max_steps": steps, "eval_interval": max(1, arguments.steps // 3), "val_ratio": 0.05}
    return column(train(run_folder(arguments, arguments.steps, unit), pretrained(arguments, unit) | flags), "val/loss")


def seconds_a_step(arguments, unit):
    """From a short run of its own, so that the long one need not have the machine to itself."""
    flags = {"max_steps": 1 + PACE_STEPS, "val_ratio": 0, "save_checkpoints": "false"}
    metrics = train(run_folder(arguments, "pace", unit), pretrained(arguments, unit) | flags)
    return np.mean([line["train/step_seconds"] for line in metrics[1:]])


def shuffle(arguments):
    paces = [seconds_a_step(arguments, unit) for unit in UNITS]
    curves = [val_losses(arguments, unit) for unit in UNITS]
    header = [f"val/loss, {unit}" for unit in UNITS]
    rows = [[step, *(f"{curve[step]:.4f}" if step in curve else "" for curve in curves)] for step in curves[0]]
    print_table(["step", *header], rows)

    times = [np.array(list(curve)) * each for curve, each in zip(curves, paces, strict=True)]
    rows = [["a step takes", *(f"{each:.1f} s" for each in paces)]]
    # At the slower run's own evaluations. A line between two points of a convex curve errs against the faster run.
    for second in max(times, key=max)[1:]:
        if second <= min(map(max, times)):
            losses = (np.interp(second, at, list(curve.values())) for at, curve in zip(times, curves, strict=True))
            rows.append([f"{second:.0f}", *(f"{loss:.4f}" for loss in losses)])
    print_table(["seconds of training", *header], rows)


def bf16(arguments):
    if not (model := arguments.folder / "tiny").exists():
        write_chat_model(model, TINY, "fp32")
    flags = {"model": model, "data": PERSONA_CHAT / "users_short.json", "extractor": "expanded", "val_ratio": 0.05}
    flags |= {"enable_thinking": "false", "total_batch_size": 16, "learning_rate": 3e-3, "max_steps": 200}
    plain = {"precision": "fp32", "share_prefixes": "false", "compile": "false"}
    ways = {
        "fp32, nothing shared": plain,
        "fp32, prefix trees": {"precision": "fp32"},
        "bf16, nothing shared": plain | {"precision": "bf16"},
        "bf16, prefix trees": {"precision": "bf16"},
    }
    runs = {
        name: train(arguments.folder / name.replace(",", "").replace(" ", "-"), flags | way)
        for name, way in ways.items()
    }
    losses = {name: np.array(list(column(metrics, "train/loss").values())) for name, metrics in runs.items()}
    rows = []
    for name, loss in losses.items():
        gaps = abs(loss - next(iter(losses.values())))
        figures = (loss[0], loss[99], loss[199], gaps.mean(), gaps.max(), runs[name][-1]["val/loss"])
        rows.append([name, *(f"{figure:.4f}" for figure in figures)])
    print_table(["train/loss", "step 1", "100", "200", "mean gap to the first", "largest", "val/loss at 200"], rows)


if __name__ == "__main__":
    parts = {"shuffle": shuffle, "bf16": bf16}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--file", default="users_short.json", help="One of persona_chat.")
    parser.add_argument("--steps", type=int, default=18)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--folder", type=Path, default=Path("outputs/curves"))
    given = parser.parse_args()
    parts[given.part](given)
