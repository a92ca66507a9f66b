"""A causal language model in a run: loading it, choosing its fast paths and exporting it."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from shardtune.configs.plugins import names_code
from shardtune.configs.train import TrainSettings
from shardtune.data.examples import Batch
from shardtune.data.hub.models import model_file
from shardtune.data.pictures.processor import FILES
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.distributed.sequence_group import SequenceGroup
from shardtune.trainers.distributed.weights import towers
from shardtune.trainers.estimate.memory import Footprint
from shardtune.trainers.fast_paths import FastPaths
from shardtune.trainers.lm import adapter_folder, export, lora
from shardtune.trainers.lm.compiling import compile_model
from shardtune.trainers.lm.head_probe import choose_head
from shardtune.trainers.lm.loading import empty_base, load_weights, unrounded
from shardtune.trainers.lm.model import LanguageModel
from shardtune.trainers.lm.picture_inputs import PictureInputs
from shardtune.trainers.lm.probe import choose_tiles, choose_trees
from shardtune.trainers.lm.refusals import refuse_quantised, trainable_model
from shardtune.trainers.lm.sizes import footprint_of
from shardtune.trainers.lm.source import SourceFiles, is_at_hand
from shardtune.trainers.lm.tiles import mlps_of
from shardtune.trainers.lm.trees.mixers import expected_paths
from shardtune.trainers.lm.vision import Vision
from shardtune.trainers.lm.vision_probe import VisionProbe
from shardtune.trainers.lm.vision_sizes import picture_load
from shardtune.trainers.lm.vocabulary import Vocabulary, never_learnt, stored_head
from shardtune.trainers.models.base import ModelSpec
from shardtune.trainers.objectives import objective_of
from shardtune.trainers.objectives.base import sft
from shardtune.trainers.objectives.plugin import check_objective, made_up_sums
from shardtune.trainers.optim import spare_from_decay
from shardtune.trainers.sources.base import Source
from shardtune.trainers.sources.text import TextSource

log = logging.getLogger(__name__)


class LanguageModelSpec(ModelSpec):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        assert isinstance(source, TextSource)
        self.source, self.pretrained, self.objective = source, source.pretrained, objective_of(self.settings)
        self.base, self.adapter, self.config = self.pretrained.base, self.pretrained.adapter, self.pretrained.config
        if names_code(reference := self.settings.objective or ""):
            check_objective(self.objective, reference, source.is_weighted, source.vocab_size)

    @cached_property
    def expected_paths(self) -> FastPaths:  # type: ignore[override]
        if not self.source.has_trees:
            return FastPaths()
        return expected_paths(self.empty_lm, self.settings.max_length, self.settings.packing)

    @cached_property
    def empty_lm(self) -> PreTrainedModel:
        if not self.settings.from_scratch and self.settings.trains:
            refuse_quantised(self.config)
        return trainable_model(self.settings, self.config, self.trained_vocabulary)

    @cached_property
    def trained_vocabulary(self) -> Vocabulary:
        """LoRA leaves the head as it is, so a token whose row the model never learnt could never be written."""
        is_wanted = self.settings.use_lora and self.settings.lora_untrained_tokens
        if not is_wanted or not (untrained := self._untrained_tokens()):
            return self.pretrained.vocabulary
        log.info("The model never learnt %s, so LoRA trains the rows for that too.", self.source.decode(untrained))
        return replace(self.pretrained.vocabulary, untrained_ids=tuple(untrained))

    def _untrained_tokens(self) -> list[int]:
        held = adapter_folder.trained_tokens(self.adapter) if self.adapter else self.pretrained.vocabulary.special_ids
        if not (tokens := sorted(self.source.tokens_in_replies().difference(held))):
            return []
        lm = empty_base(self.settings, self.config)
        if adapter_folder.trains_head(self.adapter) if self.adapter else lora.saves_head(lm, self.settings):
            return []
        if self.settings.purpose == "plan" and not is_at_hand(self.base):  # a plan downloads no weights
            stated = np.ravel(getattr(self.config.get_text_config(), "eos_token_id", None) or [])
            return [token for token in self.source.stop_ids[:1] if token in tokens and token not in stated]
        return [] if (head := stored_head(self.base, lm)) is None else never_learnt(head, tokens)

    @cached_property
    def picture_inputs(self) -> PictureInputs | None:
        source = self.source
        return PictureInputs(self.empty_lm, self.pretrained.processor, source.pictures) if source.pictures else None

    @cached_property
    def footprint(self) -> Footprint:  # type: ignore[override]
        pictures = picture_load(cast(Any, self.source.train).samples, host) if (host := self.picture_inputs) else None
        return footprint_of(self.empty_lm, self.settings, self.expected_paths, pictures)

    def metrics(self, sums: Mapping[str, Tensor], count: float) -> dict[str, float]:
        means = super().metrics(sums, count)
        if self.settings.task == "tokens" and self.objective is sft:
            means["perplexity"] = (sums["loss"] / count).exp().item()
        return means

    def metric_names(self) -> list[str]:
        return list(self.metrics(made_up_sums(self.objective, self.source.vocab_size), 1))

    def load(self, dtype: torch.dtype) -> LanguageModel:
        settings, sharing = self.settings, self.settings.sequence_parallel
        group = SequenceGroup.join(sharing, settings.stall_timeout) if sharing > 1 else None
        lm = load_weights(
            settings, self.config, self.trained_vocabulary, dtype, settings.seed, settings.activation_checkpointing
        )
        per_choice = settings.router_aux_loss_norm == "choices"
        model = LanguageModel(
            lm, self.objective, router_loss=settings.router_aux_loss_coef, per_choice=per_choice, group=group
        )
        model.vision = Vision(lm, self.picture_inputs) if self.picture_inputs else None
        for idle in () if model.vision else towers(lm):  # an adapter may hold a projector, which text does not reach
            spare_from_decay(idle)
        if torch.distributed.get_rank() == 0 and not settings.from_scratch and settings.trains:
            is_own = not (settings.tokenizer or settings.special_tokens or self.adapter)
            model.source = SourceFiles.open(self.base, with_tokenizer=is_own, with_tensors=not settings.use_lora)
            if self.adapter:  # it may have been trained on pictures of another size than its base takes
                own = {name: model_file(self.adapter, name) for name in FILES}
                model.source.side_files.update({name: file.read_bytes() for name, file in own.items() if file})
        return model

    def network(self, model: LanguageModel) -> PreTrainedModel:
        return model.lm

    def stored_weights(self, model: LanguageModel, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        if dtype != torch.float32 and not self.settings.from_scratch:
            plain = empty_base(self.settings, self.config)
            for name, tensor in unrounded(model.lm, plain, self.base, self.adapter, dtype):
                yield f"lm.{name}", tensor

    def end_step(self, model: LanguageModel, sums: Mapping[str, Tensor], count: float) -> dict[str, float]:
        means = super().end_step(model, {name: sums[name] for name in sums if name != "expert_load"}, count)
        return means | (model.balance.end_step(sums["expert_load"]) if model.balance else {})

    def probe(self, model: LanguageModel, batch_size: int, ranks: Ranks) -> FastPaths:
        settings, paths = self.settings, choose_head(model, self.expected_paths, ranks)
        if model.group:
            most_tokens = max(batch_size, self.footprint.example_rows) * settings.max_length // model.group.size
            mlps = mlps_of(model.lm, with_experts=settings.expert_parallel == 1)  # each call of those needs all ranks
            paths = choose_tiles(model, paths.but(sequence_parallel=model.group.size), mlps, most_tokens, ranks)
        of_pictures = model.vision and VisionProbe(model, model.vision, ranks)
        if self.source.has_trees or model.group:
            paths = choose_trees(model, paths, settings.max_length, settings.dropout, ranks)
        if of_pictures:
            is_wanted = settings.vision_cache and settings.trains
            paths = of_pictures.choose(paths, None if is_wanted else "--vision_cache is false")
        batches = self.source.probe_batches(batch_size, bool(paths.trees), ranks)
        return self._compiled(model, map(model.vision.host.of_text, batches) if model.vision else batches, paths, ranks)

    def _compiled(self, model: LanguageModel, batches: Iterable[Batch], paths: FastPaths, ranks: Ranks) -> FastPaths:
        settings = self.settings
        if settings.compile is False:
            reason = "--compile is false"
        elif settings.compile is None and ranks.device.type != "cuda":
            reason = "on CPU it needs --compile true"
        elif settings.dropout or (settings.use_lora and settings.lora_dropout):
            reason = "with dropout, compiled code cannot be checked"
        else:
            return compile_model(model, self.source.has_trees or bool(model.group), list(batches), paths, ranks)
        return paths.but({"compiled": reason}, compiled=False)

    def describe(self, model: LanguageModel, folder: Path) -> None:
        export.write_configs(model.lm, self.config, self.source.stop_ids, folder, keeps_dtypes=bool(model.source))
        if self.source.has_tokenizer:
            self.pretrained.tokenizer.save_pretrained(folder)
        if self.settings.use_lora:
            cast(Any, model.lm).peft_config["default"].save_pretrained(folder)
            adapter_folder.set_base(folder, self.base)
            adapter_folder.note_base(folder, self.base, self.settings.cache_dir, self.settings.four_bit)
        elif model.source:
            export.describe_tensors(model.lm, model.source, folder)
        if model.source:
            export.write_side_files(model.source.side_files, folder)
        self.source.describe_model(folder)

    @classmethod
    def write_weights(cls, settings: TrainSettings, weights: dict[str, Tensor], folder: Path) -> None:
        export.write_weights(settings, weights, folder)
