"""A model's inputs, from rows as they are stored to what its network takes."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from shardtune.data.features.categories import Categorical
from shardtune.data.features.survey import statistics_shape
from shardtune.trainers.features.networks import Shape


class Input(BaseModel):
    shape: Shape
    is_integer: bool = False
    columns: list[str] | None = None
    categories: list[Categorical] = []

    @property
    def is_widened(self) -> bool:
        """An input of integers keeps its categories' numbers, for the network's own embeddings."""
        return bool(self.categories) and not self.is_integer

    @property
    def network_shape(self) -> Shape:
        return (self.shape[0] + sum(len(it.values) - 1 for it in self.categories),) if self.is_widened else self.shape

    def encode(self, rows: Iterable[Sequence[Any]]) -> Tensor:
        cells = [list(row) for row in rows]
        for row in cells:
            for each in self.categories:
                row[each.column] = 0 if row[each.column] is None else each.code(str(row[each.column]))
        return torch.tensor(cells, dtype=torch.float64)


class Scaling(nn.Module):
    """Scales in float64 if the values are, and else in float32, whatever the network's type."""

    mean: Tensor
    spread: Tensor

    def __init__(self, row_shape: Shape) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(statistics_shape(row_shape), dtype=torch.float64))
        self.register_buffer("spread", torch.ones(statistics_shape(row_shape), dtype=torch.float64))

    def forward(self, values: Tensor) -> Tensor:
        dtype = torch.float64 if values.element_size() == 8 else torch.float32
        return (values.to(dtype) - self.mean.to(dtype)) / self.spread.to(dtype)


class OneHot(nn.Module):
    """Puts a 0 or 1 for each category in the place of its column. A missing or unknown one gives only zeros."""

    columns: Tensor
    codes: Tensor

    def __init__(self, of: Input) -> None:
        super().__init__()
        codes = {each.column: range(1, len(each.values) + 1) for each in of.categories}
        pairs = [(column, code) for column in range(of.shape[0]) for code in codes.get(column, [0])]
        self.register_buffer("columns", torch.tensor([column for column, _ in pairs]).long(), persistent=False)
        self.register_buffer("codes", torch.tensor([code for _, code in pairs]).long(), persistent=False)

    def forward(self, stored: Tensor, scaled: Tensor) -> Tensor:
        """Numbers are taken from `scaled`. Categories are not scaled, which would make a rare one huge."""
        return torch.where(self.codes > 0, stored[:, self.columns] == self.codes, scaled[:, self.columns])
