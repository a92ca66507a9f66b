"""Finds weights, or an optimiser's state, that are not finite."""

from collections.abc import Container, Iterator, Mapping

import torch
from torch import Tensor

from shardtune.configs.errors import RunError
from shardtune.trainers.checkpoints.partitions import MOMENTS
from shardtune.trainers.distributed import deepspeed_private
from shardtune.trainers.distributed.weights import is_finite
from shardtune.trainers.engine import Engine


@torch.no_grad()
def first_not_finite(engine: Engine) -> str | None:
    """The first such tensor, in words. Weights come before Adam's moments. All ranks call it together."""
    trained = engine.trained_names
    own = [(kind, name) for kind, name, values in _own_values(engine) if not _is_sound(values, name in trained)]
    places = {name: place for place, name in enumerate(engine.state())}
    found = [each for of_rank in engine.ranks.gather(own) for each in of_rank]
    if not found:
        return None
    kind, name = min(found, key=lambda each: (bool(each[0]), places.get(each[1], len(places))))
    return f"Adam's {kind} of {name}" if kind else name


def refuse_not_finite(weights: Mapping[str, Tensor], trained: Container[str], step: int) -> None:
    if name := next((name for name, tensor in weights.items() if not _is_sound(tensor, name in trained)), None):
        raise RunError(f"The weights at step {step} are not finite, and were not exported. The first such is {name}.")


def _is_sound(values: Tensor, is_trained: bool) -> bool:
    """A constant may be infinite, as a mask or a bound is."""
    return is_finite(values) or not (is_trained or values.isnan().any())


def _own_values(engine: Engine) -> Iterator[tuple[str, str, Tensor]]:
    """Each with its parameter's name, and which of the MOMENTS it is, if any."""
    for name, tensor in engine.state().items():
        yield "", name, deepspeed_private.own_part(tensor, engine.ranks.rank)
    masters = deepspeed_private.master_weights(engine.deepspeed)
    for name, _, length, buffer, offset in deepspeed_private.own_pieces(engine.deepspeed):
        adam = deepspeed_private.adam_state(engine.deepspeed, masters[buffer])
        for kind, flat in {"": masters[buffer], **{kind: adam[kind] for kind in MOMENTS if kind in adam}}.items():
            yield kind, name, flat[offset : offset + length]
