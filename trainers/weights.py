"""The size of weights that ZeRO-3 may have partitioned."""

import torch
from torch import nn


def full_shape(parameter: torch.Tensor) -> torch.Size:
    """A partitioned parameter is an empty tensor that remembers its shape."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def count_parameters(module: nn.Module) -> int:
    return sum(full_shape(parameter).numel() for parameter in module.parameters())
