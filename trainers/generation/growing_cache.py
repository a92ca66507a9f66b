"""A key-value cache that grows in place. transformers' own copies all that it holds for each new token."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

_SPARE_TOKENS = 64


class GrowingLayer(DynamicLayer):
    """Its keys and values, of the shape (rows, heads, tokens, size), are the starts of two longer tensors."""

    room: tuple[Tensor, ...] = ()

    def update(
        self, key_states: Tensor, value_states: Tensor, *arguments: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        assert self.keys is not None and self.values is not None
        held, added = self.keys.shape[2], key_states.shape[2]
        if not self.room or self.room[0].shape[2] < held + added:
            self.room = tuple(F.pad(each, (0, 0, 0, added + _SPARE_TOKENS)) for each in (self.keys, self.values))
        for room, new in zip(self.room, (key_states, value_states), strict=True):
            room[:, :, held : held + added] = new
        self.keys, self.values = (room[:, :, : held + added] for room in self.room)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        assert self.keys is not None and self.values is not None
        whole = self.room or [F.pad(each, (0, 0, 0, _SPARE_TOKENS)) for each in (self.keys, self.values)]
        self.room = tuple(each.index_select(0, beam_idx.to(each.device)) for each in whole)
        self.keys, self.values = (room[:, :, : self.keys.shape[2]] for room in self.room)


def grow_in_place(cache: Cache) -> None:
    """Layers of other kinds, with a window or a recurrent state, stay small as they are."""
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[index] = GrowingLayer()  # type: ignore[no-untyped-call]
            vars(cache.layers[index]).update(vars(layer))
