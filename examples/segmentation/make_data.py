"""python examples/segmentation/make_data.py FOLDER

Writes synthetic patches, their masks, and a CSV with a row for each. One patch in four holds a disc, which is brighter
than its ground or darker: the CSV's column `contrast` says which. Half of the others hold a disc of the opposite
contrast, which is not to be marked. So a model does well only if it has each patch with its own row.
"""

import csv
import sys
from pathlib import Path

import numpy as np

SIZE = 16


def make_data(folder: Path, count: int = 800) -> None:
    rng = np.random.default_rng(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    (folder / "masks").mkdir(exist_ok=True)
    y, x = np.mgrid[:SIZE, :SIZE]
    rows = []
    for number in range(count):
        name, contrast, depth = f"patch_{number:04d}", rng.choice([-1, 1]), rng.uniform(500, 4000)
        disc = np.hypot(y - rng.uniform(3, SIZE - 3), x - rng.uniform(3, SIZE - 3)) < rng.uniform(2.5, 5)
        sign = rng.choice([1, -1, 0], p=[0.25, 0.375, 0.375])
        image = 128 + 50 * sign * contrast * disc + rng.normal(0, 15, (SIZE, SIZE))
        np.save(folder / "images" / f"{name}.npy", image.clip(0, 255).astype(np.uint8)[None])
        np.save(folder / "masks" / f"{name}.npy", (disc & (sign == 1)).astype(np.uint8))
        rows.append([name, contrast, round(depth)])
    with (folder / "patches.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["patch", "contrast", "depth"], *(rows[at] for at in rng.permutation(count))])


if __name__ == "__main__":
    make_data(Path(sys.argv[1]))
