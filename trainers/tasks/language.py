"""What all tasks on a causal language model share: its config, tokenizer, weights and export."""

import logging
from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from shardtune.configs.errors import UserError
from shardtune.configs.train import EvalSettings, TrainSettings
from shardtune.data.examples import Batch, RankBatches
from shardtune.data.tokenizer import load_tokenizer
from shardtune.trainers.distributed.backends import varying_shapes
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.estimate.memory import Footprint
from shardtune.trainers.fast_paths import FastPaths
from shardtune.trainers.lm import export, lora
from shardtune.trainers.lm.compile_probe import try_compiling
from shardtune.trainers.lm.compiling import Compiler, breaks_so_far, graphs_so_far
from shardtune.trainers.lm.loading import empty_model, load_config, load_weights
from shardtune.trainers.lm.model import LanguageModel
from shardtune.trainers.lm.probe import choose_head
from shardtune.trainers.lm.sizes import Sizes
from shardtune.trainers.tasks.base import Task

log = logging.getLogger(__name__)

_GENERATED_TOKENS = 40


class LanguageTask(Task):
    model: LanguageModel
    has_tokenizer = True
    varying_shapes: ClassVar[bool]

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings)
        self.config = load_config(settings.model, settings.trust_remote_code)
        self.vocab_size: int = self.config.get_text_config().vocab_size
        self.sizes = Sizes(empty_model(self.config, settings.trust_remote_code), settings)
        if settings.use_lora:
            lora.peft()  # if it is missing, say so before weights load

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """Loaded when first needed: token shards can be trained on without one."""
        return load_tokenizer(self.settings.tokenizer or self.settings.model, self.settings.trust_remote_code)

    @cached_property
    def stop_ids(self) -> list[int]:
        return [self.tokenizer.eos_token_id] if self.has_tokenizer and self.tokenizer.eos_token else []

    @classmethod
    def with_defaults(cls, settings: TrainSettings) -> TrainSettings:
        if lora.base_of(settings.model) and not isinstance(settings, EvalSettings):
            raise UserError(
                f"{settings.model} is a LoRA adapter. To train it further, merge it with `export --merge_lora`."
            )
        config = load_config(settings.model, settings.trust_remote_code).get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or settings.max_length
        settings = settings.with_defaults(max_length=min(settings.max_length, positions))
        if settings.max_length > positions:
            raise UserError(f"--max_length {settings.max_length} is more than the model's {positions} positions.")
        return settings.with_defaults(learning_rate=1e-4) if settings.use_lora else settings

    def load_model(self, dtype: torch.dtype) -> LanguageModel:
        self.model = LanguageModel(load_weights(self.settings, self.config, dtype))
        return self.model

    def check_model(self, ranks: Ranks) -> FastPaths:
        return choose_head(self.model, ranks)

    def speed_up(self, paths: FastPaths, ranks: Ranks) -> FastPaths:
        settings = self.settings
        if settings.compile is False or (settings.compile is None and ranks.device.type != "cuda"):
            reason = "--compile is false" if settings.compile is False else "on CPU it needs --compile true"
            return paths.but({"compiled": reason}, compiled=False)
        if settings.dropout or (settings.use_lora and settings.lora_dropout):
            return paths.but({"compiled": "with dropout, compiled code cannot be checked"}, compiled=False)

        log.info("Compiling. --compile false starts sooner.")
        graphs, breaks = graphs_so_far(), breaks_so_far()
        self.compiler = Compiler(self.model, self.varying_shapes)
        if failure := try_compiling(self.compiler, self.probe_batches(ranks), ranks):
            log.warning("Going on without torch.compile: %s.", failure)
            return paths.but({"compiled": failure}, compiled=False)
        if not self.compiler.layers:
            return paths.but(
                {"compiled": "the model's layers are not transformers' own, so only its loss is"}, compiled=False
            )
        self.graphs_at_start = graphs_so_far()
        return paths.but(compiled=True, graphs=graphs_so_far() - graphs, graph_breaks=len(breaks_so_far() - breaks))

    @abstractmethod
    def probe_batches(self, ranks: Ranks) -> list[Batch]:
        """Micro-batches that stand for all that training will meet, the usual shape first. The same on all ranks."""

    def paths_taken(self, paths: FastPaths) -> FastPaths:
        if not paths.compiled:
            return paths
        return paths.but(late_graphs=graphs_so_far() - self.graphs_at_start, uncompiled_calls=self.compiler.plain_calls)

    def footprint(self) -> Footprint:
        return self.sizes.footprint()

    def flops(self, batches: RankBatches) -> float:
        return self.sizes.flops(batches)

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def continue_texts(self, prompts: list[list[int]], ranks: Ranks) -> list[str]:
        """The model's most likely next tokens, as far as a stop token. One batch, as ZeRO-3 gathers in every pass."""
        if not prompts:
            return []
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], True, -1, "left").to(ranks.device)
        with self.model.own_attention(), varying_shapes():
            output = cast(Any, self.model.lm).generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                do_sample=False,
                max_new_tokens=min(_GENERATED_TOKENS, self.settings.max_length - ids.shape[1]),
                eos_token_id=self.stop_ids or None,
                pad_token_id=next(iter(self.stop_ids), 0),
                synced_gpus=ranks.world_size > 1,  # under ZeRO-3 a rank that has finished must go on gathering
            )
        rows = output[:, ids.shape[1] :].tolist()
        return [self.decode([token for token in row if token not in self.stop_ids]) for row in rows]

    def describe_model(self, folder: Path) -> None:
        export.write_configs(self.model.lm, self.config, self.stop_ids, folder)
        if self.settings.use_lora:
            lora.write_adapter_config(self.model.lm, folder)
        if self.has_tokenizer:
            self.tokenizer.save_pretrained(folder)

    @classmethod
    def write_weights(cls, settings: TrainSettings, weights: dict[str, Tensor], folder: Path) -> None:
        export.write_weights(settings, weights, folder)
