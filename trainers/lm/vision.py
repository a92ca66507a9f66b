"""A model's vision tower and projector, run once for a micro-batch, whose features then take their tokens' places."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from shardtune.configs.errors import UserError
from shardtune.trainers.distributed.weights import projectors, vision_towers
from shardtune.trainers.lm.checks import Mismatch
from shardtune.trainers.lm.missing import refuse_missing_vision
from shardtune.trainers.lm.picture_inputs import PictureInputs
from shardtune.trainers.lm.trees.attention import BothWays

PICTURE = "picture_"
"""The start of the name of each array that `PictureInputs` adds to a micro-batch."""


class _Call(NamedTuple):
    """Of a projector."""

    name: str
    given: dict[str, Tensor]
    output: Tensor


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
        own = host.processed(host.made_up[:1]).inputs
        self._token_types = [name for name in _arguments(lm.base_model.forward) & own.keys() if "token_type" in name]
        if any((own[name] != self.is_picture(own["input_ids"])).any() for name in self._token_types):
            raise UserError(f"{type(lm).__name__} cannot be given pictures here: its token types mark more than those.")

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
        return inputs | {name: self.is_picture(ids).long() for name in self._token_types if not on_trees}

    def embedded(self, arrays: Mapping[str, Tensor]) -> list[Tensor]:
        """The features, with a row for each token of the pictures, from pixels or from the tower's stored output."""
        stored = _under("picture_stored.", arrays)
        return self._projected(stored) if stored else [*map(_rows, self._features(arrays))]

    def is_picture(self, ids: Tensor) -> Tensor:
        return ids == self.host.processor.token_id

    def as_taken(self, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: each.to(self.lm.dtype) if each.is_floating_point() else each for name, each in arrays.items()}

    def tower_output(self, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What the projectors are given for these pixels. A tower may hold its projectors, so that is what is kept."""
        with self._noting_calls() as calls:
            features = self.embedded(arrays)
        self._called, made = [call.name for call in calls], [call.output for call in calls]
        if [each.shape for each in made] == [each.shape for each in features]:
            order = _order_of(features[-1], made[-1])
            if all(torch.equal(ours[order], own) for ours, own in zip(made, features, strict=True)):
                kept = {f"{call.name}/{key}": each for call in calls for key, each in call.given.items()}
                kept["moves"] = order - torch.arange(len(order), device=order.device)  # so that pictures can be joined
                return {f"picture_stored.{name}": each.cpu() for name, each in kept.items()}
        raise Mismatch("the model's features are not just its projector's output")

    def both_ways(self, is_picture: Tensor) -> dict[str, BothWays]:
        """For the tree of a micro-batch, in which these nodes stand for pictures."""
        if not (self.windowed or self.full):
            return {}
        nodes = torch.arange(len(is_picture), device=is_picture.device)
        begin = nodes.masked_fill(is_picture & is_picture.roll(1), 0).cummax(0).values
        return {"both_ways": BothWays(begin, self.windowed, self.full)}

    def _features(self, arrays: Mapping[str, Tensor]) -> list[Any]:
        """From pixels. Those for the embeddings come last, after any that are added to the states of later layers."""
        own, pixels = cast(Any, self.lm.base_model).get_image_features, _under("picture_pixels.", arrays)
        taken = self.as_taken({name: pixels[name] for name in pixels.keys() & _arguments(own)})
        output = own(**taken, return_dict=True)
        self._output = type(output), not isinstance(output.pooler_output, Tensor)
        return [*(output.get("deepstack_features") or ()), output.pooler_output]

    def _projected(self, stored: Mapping[str, Tensor]) -> list[Tensor]:
        def call(name: str) -> Tensor:
            given = _under(f"{name}/", stored)
            return _rows(self.projectors[name](*[given.pop(key) for key in sorted(given) if key.isdigit()], **given))

        order = stored["moves"] + torch.arange(len(stored["moves"]), device=stored["moves"].device)
        return [call(name)[order] for name in self._called]

    @contextmanager
    def _noting_calls(self) -> Iterator[list[_Call]]:
        def note(name: str, projector: nn.Module, arguments: Any, keywords: dict[str, Tensor], output: Tensor) -> None:
            calls.append(_Call(name, {str(at): each for at, each in enumerate(arguments)} | keywords, _rows(output)))

        calls: list[_Call] = []
        with ExitStack() as hooks:
            for name, projector in self.projectors.items():
                hooks.enter_context(projector.register_forward_hook(partial(note, name), with_kwargs=True))
            yield calls


def _rows(features: Any) -> Tensor:
    return torch.cat([each.flatten(0, -2) for each in tree_leaves(features)])


def _order_of(rows: Tensor, among: Tensor) -> Tensor:
    """Where each of `rows` stands. A tower that attends in windows, as Qwen2.5-VL's, puts them back in order last."""
    if torch.equal(rows, among):
        return torch.arange(len(rows), device=rows.device)
    ranks, ranks_among = torch.cat([rows, among]).float().unique(dim=0, return_inverse=True)[1].chunk(2)
    order: Tensor = ranks_among.argsort(stable=True)[ranks.argsort(stable=True).argsort()]
    return order


def _under(start: str, arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}


def _arguments(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)
