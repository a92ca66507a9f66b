"""The pictures in a batch of prompts, as the model takes them while it replies."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardtune.data.pictures.marks import id_of, numbers_of
from shardtune.data.pictures.store import Pictures
from shardtune.data.sample import Ids
from shardtune.trainers.lm.picture_inputs import Encoded
from shardtune.trainers.lm.vision import Vision


class Viewer:
    """It holds the features of one batch's pictures. The weights must not change while it is in use."""

    def __init__(self, vision: Vision) -> None:
        self.vision, self.seen = vision, dict[int, Encoded]()

    @torch.no_grad()
    def look_at(self, prompts: Sequence[Ids], most_of_any_rank: Callable[[int], int] = int) -> None:
        """The tower takes one picture at a time, as a batch's would not fit. Under ZeRO-3 all ranks run it equally."""
        wanted = {number for prompt in prompts for number in numbers_of(prompt)}
        self.seen = {number: self.seen[number] for number in wanted & self.seen.keys()}
        new = sorted(wanted - self.seen.keys())
        for number in new + [self.vision.host.made_up[0]] * (most_of_any_rank(len(new)) - len(new)):
            self.seen[number] = self._embedded(number)

    def inputs(self, ids: Tensor, positions: Tensor, is_cached: bool) -> tuple[Tensor, dict[str, Any]]:
        """The real ids, and the model's other arguments. Of pictures that are in the cache, only positions remain."""
        host = copy(self.vision.host)
        host.stored = self.seen.__getitem__
        batch = host.of({"ids": ids.cpu().numpy(), "depth": positions.cpu().numpy()})
        arrays = {name: torch.as_tensor(array, device=ids.device) for name, array in batch.items()}
        if is_cached:
            return arrays["ids"], {"position_ids": arrays.get("picture_positions", positions)}
        return arrays["ids"], self.vision.inputs(on_trees=False, **arrays)

    def _embedded(self, number: int) -> Encoded:
        host, device = self.vision.host, self.vision.lm.device
        encoded = host.stored(number) if host.stored else host.pixels([number])
        features = self.vision.embedded({name: array.to(device) for name, array in encoded.arrays.items()})
        return encoded._replace(arrays={f"picture_embedded.{depth}": rows for depth, rows in enumerate(features)})


def by_content(ids: Ids, pictures: Pictures | None) -> bytes:
    """Equal for equal prompts, whatever numbers the data gives their pictures."""
    if not pictures:
        return ids.tobytes()
    shown = ids[(ids < 0) & (ids != np.roll(ids, 1))].tolist()
    return ids.clip(min=-1).tobytes() + "".join(pictures.digest(id_of(each)) for each in shown).encode()
