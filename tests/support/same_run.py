"""A run that met a mishap, held against the one that did not."""

import pytest
import torch
from safetensors.torch import load_file

FIGURES = ("step", "epoch", "train/loss", "train/lr", "train/grad_norm", "val/loss")


def assert_same_run(found, unbroken, tolerance=0.0):
    for name in FIGURES:
        assert found.column(name) == pytest.approx(unbroken.column(name), abs=tolerance, rel=tolerance), name
    [weights, expected] = (load_file(next(run.folder.glob("model/*.safetensors"))) for run in (found, unbroken))
    torch.testing.assert_close(weights, expected, atol=tolerance, rtol=0)
