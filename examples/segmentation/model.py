"""A small segmentation network, and an augmentation for it."""

import numpy as np
from torch import nn


class Segmenter(nn.Module):
    """Convolutions over the image, whose channels the CSV's row scales and shifts."""

    def __init__(self, input_shapes, output_shape, hidden_size):
        super().__init__()
        channels, classes = input_shapes["image"][0], output_shape[0]
        self.encode = nn.Conv2d(channels, hidden_size, 3, padding=1)
        self.modulate = nn.Linear(input_shapes["table"][0], 2 * hidden_size)
        self.decode = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(hidden_size, hidden_size, 3, padding=1, bias=False),
            nn.BatchNorm2d(hidden_size),
            nn.ReLU(),
            nn.Conv2d(hidden_size, classes, 1),
        )

    def forward(self, image, table):
        scale, shift = self.modulate(table)[:, :, None, None].chunk(2, dim=1)
        return self.decode(self.encode(image) * scale + shift)


def flip(row, rng):
    """Mirrors the image and its mask alike."""
    axes = [axis for axis in (-2, -1) if rng.random() < 0.5]
    return row | {"image": np.flip(row["image"], axes), "labels": np.flip(row["labels"], axes)}
