"""The start-up check of pictures, against the model's own forward pass on what its own processor gives."""

import logging
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardtune.configs.errors import UserError
from shardtune.data.packing import Forest, padded_rows
from shardtune.data.pictures.marks import id_of
from shardtune.data.sample import Sample
from shardtune.trainers.distributed.deepspeed_private import is_partitioned
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.distributed.weights import decoder_layers
from shardtune.trainers.fast_paths import FastPaths
from shardtune.trainers.lm.checks import compare, obstacle
from shardtune.trainers.lm.model import LanguageModel
from shardtune.trainers.lm.picture_inputs import Encoded
from shardtune.trainers.lm.vision import Vision

log = logging.getLogger(__name__)


class VisionProbe:
    """Making one runs the model as it is, and reads from its masks how a picture's tokens see each other."""

    def __init__(self, model: LanguageModel, vision: Vision, ranks: Ranks) -> None:
        self.model, self.vision, self.ranks, host = model, vision, ranks, vision.host
        processed = host.processed(host.made_up)
        self.ids, places = processed.inputs["input_ids"][0].int().numpy(), host.places(processed)
        for number, own in zip(host.made_up, places, strict=True):
            self.ids[own] = id_of(number)

        def read_mask(is_windowed: bool, layer: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
            mask, first = keywords.get("attention_mask"), places[-1][0]
            if isinstance(mask, Tensor) and mask.ndim == 4 and mask[0, 0, first, first + 1] == mask[0, 0, first, first]:
                setattr(vision, "windowed" if is_windowed else "full", True)

        def run() -> None:
            inputs = {name: array.to(ranks.device) for name, array in vision.as_taken(processed.inputs).items()}
            self.expected = self._at_text(model.lm.base_model(**inputs, use_cache=False).last_hidden_state)

        with ExitStack() as hooks:
            kinds = getattr(model.text_config, "layer_types", None) or repeat(None)
            for layer, kind in zip(decoder_layers(model.lm), kinds, strict=False):
                hook = partial(read_mask, kind == "sliding_attention")
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            self._refuse(obstacle(run, ranks, is_partitioned(model)))

    def choose(self, paths: FastPaths, why_not_stored: str | None) -> FastPaths:
        """Whether the tower's output may be stored. Call it once the model is on its fast paths."""
        vision, host, reason = self.vision, self.vision.host, why_not_stored
        if any(weight.requires_grad for weight in vision.tower_weights):
            reason = "it is trained"

        def check_stored() -> None:
            outputs = {number: tower_output(vision, host.pixels([number]), self.ranks) for number in host.made_up}
            host.stored = outputs.__getitem__
            self._check()

        if not reason and (reason := obstacle(check_stored, self.ranks, is_partitioned(self.model))):
            log.warning("The vision tower runs each time that a picture comes up, which is slower: %s.", reason)
        if reason:
            host.stored = None
            self._refuse(obstacle(self._check, self.ranks, is_partitioned(self.model)), bool(paths.trees))
        return paths.but({"stored_vision": reason}, stored_vision=not reason)

    def _check(self) -> None:
        samples = [Sample(self.ids, 1)]
        batch = self.vision.host.of(Forest.of(samples).batch() if self.model.uses_trees else padded_rows(samples))
        del batch["labels"]
        tensors = {name: torch.as_tensor(array, device=self.ranks.device) for name, array in batch.items()}
        found = self._at_text(self.model.hidden_states(**tensors))
        compare("the text after a picture", found, self.expected, self.model.lm.dtype)

    def _at_text(self, states: Tensor) -> Tensor:
        """From the first picture on. The last token predicts nothing, so its state may be left unfinished."""
        places = np.flatnonzero(self.ids[:-1] >= 0)
        return states[0, places[places > (self.ids < 0).argmax()]]

    def _refuse(self, reason: str | None, on_trees: bool = False) -> None:
        if reason:
            advice = " Try --packing false." if on_trees else ""
            raise UserError(f"{type(self.model.lm).__name__} cannot be given pictures here: {reason}.{advice}")


def tower_output(vision: Vision, pixels: Encoded, ranks: Ranks) -> Encoded:
    """All ranks call it together."""
    arrays = {name: array.to(ranks.device) for name, array in pixels.arrays.items()}
    return pixels._replace(arrays=vision.tower_output(arrays))
