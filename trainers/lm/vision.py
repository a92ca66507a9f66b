"""A model's vision tower and projector, run once for a micro-batch, whose features then take their tokens' places."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from shardtune.trainers.distributed.weights import projectors, vision_towers
from shardtune.trainers.lm.missing import refuse_missing_vision
from shardtune.trainers.lm.picture_inputs import PictureInputs
from shardtune.trainers.lm.trees.attention import BothWays

PICTURE = "picture_"
"""The start of the name of each array that `PictureInputs` adds to a micro-batch."""


class Vision:
    def __init__(self, lm: PreTrainedModel, host: PictureInputs) -> None:
        refuse_missing_vision(lm)
        self.lm, self.host, self.projectors = lm, host, projectors(lm)
        self.windowed = self.full = False
        """Whether a picture's tokens see each other both ways, in layers with a window and in those without."""
        self._called: list[str] = []
        """The projectors, in the order in which the model calls them."""
        self._output: tuple[Any, bool] | None = None
        """The class of the model's features, and whether they are split by picture."""

    @property
    def tower_weights(self) -> list[nn.Parameter]:
        of_projectors = {weight for part in self.projectors.values() for weight in part.parameters()}
        return [each for tower in vision_towers(self.lm) for each in tower.parameters() if each not in of_projectors]

    def inputs(self, ids: Tensor, on_trees: bool = False, **arrays: Tensor) -> dict[str, Any]:
        """The arguments of the model's forward pass that `arrays` stand for, besides the ids."""
        *deep, last = _under("picture_embedded.", arrays).values() or self.embedded(arrays)
        assert self._output
        kind, is_split = self._output

        def placed(features: Tensor) -> Any:
            rows = features[arrays["picture_rows"].to(features.device)]
            return (rows,) if is_split else rows

        output = kind(pooler_output=placed(last), **({"deepstack_features": [*map(placed, deep)]} if deep else {}))
        inputs: dict[str, Any] = {"mm_encoder_outputs": {"image": output}}
        if "picture_positions" in arrays:
            inputs["position_ids"] = arrays["picture_positions"]
        for name in (
            () if on_trees else {"token_type_ids", "mm_token_type_ids"} & _arguments(self.lm.base_model.forward)
        ):
            inputs[name] = self.is_picture(ids).long()
        return inputs

    def embedded(self, arrays: Mapping[str, Tensor]) -> list[Tensor]:
        """The features, with a row for each token of the pictures, from pixels or from the tower's stored output."""
        stored = _under("picture_stored.", arrays)
        features = self._projected(stored) if stored else self.features(arrays)
        return [torch.cat([each.flatten(0, -2) for each in tree_leaves(parts)]) for parts in features]

    def is_picture(self, ids: Tensor) -> Tensor:
        return ids == self.host.processor.token_id

    def features(self, arrays: Mapping[str, Tensor]) -> list[Any]:
        """From pixels. Those for the embeddings come last, after any that are added to the states of later layers."""
        own, pixels = cast(Any, self.lm.base_model).get_image_features, _under("picture_pixels.", arrays)
        output = own(
            **self.as_taken({name: pixels[name] for name in pixels.keys() & _arguments(own)}), return_dict=True
        )
        self._output = type(output), not isinstance(output.pooler_output, Tensor)
        return [*(output.get("deepstack_features") or ()), output.pooler_output]

    def as_taken(self, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: each.to(self.lm.dtype) if each.is_floating_point() else each for name, each in arrays.items()}

    def tower_output(self, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What the projectors are given for these pixels. A tower may hold its projectors, so that is what is kept."""
        with self._noting_calls() as calls:
            self.features(arrays)
        self._called = [name for name, _ in calls]
        return {f"picture_stored.{name}/{key}": each.cpu() for name, given in calls for key, each in given.items()}

    def both_ways(self, is_picture: Tensor) -> dict[str, BothWays]:
        """For the tree of a micro-batch, in which these nodes stand for pictures."""
        if not (self.windowed or self.full):
            return {}
        nodes = torch.arange(len(is_picture), device=is_picture.device)
        begin = nodes.masked_fill(is_picture & is_picture.roll(1), 0).cummax(0).values
        return {"both_ways": BothWays(begin, self.windowed, self.full)}

    def _projected(self, stored: Mapping[str, Tensor]) -> list[Tensor]:
        def call(name: str) -> Any:
            given = _under(f"{name}/", stored)
            return self.projectors[name](*[given.pop(key) for key in sorted(given) if key.isdigit()], **given)

        return [*map(call, self._called)]

    @contextmanager
    def _noting_calls(self) -> Iterator[list[tuple[str, dict[str, Tensor]]]]:
        def note(name: str, projector: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            calls.append((name, {str(place): each for place, each in enumerate(arguments)} | keywords))

        calls: list[tuple[str, dict[str, Tensor]]] = []
        with ExitStack() as hooks:
            for name, projector in self.projectors.items():
                hooks.enter_context(projector.register_forward_pre_hook(partial(note, name), with_kwargs=True))
            yield calls


def _under(start: str, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}


def _arguments(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)
