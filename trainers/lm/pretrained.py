"""What --model is before its weights load: its config, vocabulary and tokenizer."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from shardtune.configs.errors import UserError
from shardtune.configs.train import TrainSettings
from shardtune.data.hub.models import model_file
from shardtune.data.pictures.processor import FILES, Processor
from shardtune.data.tokenizer import load_tokenizer
from shardtune.trainers.lm import adapter_folder, four_bit, lora
from shardtune.trainers.lm.loading import is_for_text_alone, load_config, weights_of
from shardtune.trainers.lm.stored_adapter import stored_settings
from shardtune.trainers.lm.vocabulary import Vocabulary


class Pretrained:
    def __init__(self, settings: TrainSettings) -> None:
        self.settings = settings
        self.base = weights_of(settings)
        self.adapter = settings.model if adapter_folder.base_of(settings.model) else None
        self.config = load_config(settings.model, settings.trust_remote_code, self.base)
        self.positions = _positions(self.config)
        self.vocabulary = Vocabulary.of(settings.model, self.config)
        if settings.special_tokens:
            self.vocabulary = self.vocabulary.with_tokens(settings.special_tokens, self.tokenizer)
            self._check_special_tokens()
        if settings.use_lora:
            lora.peft()  # if it is missing, say so before weights load

    @classmethod
    def defaults(cls, settings: TrainSettings) -> dict[str, Any]:
        config = load_config(settings.model, settings.trust_remote_code, weights_of(settings))
        positions = _positions(config) or settings.max_length
        if settings.given().get("max_length", 0) > positions:
            raise UserError(f"--max_length {settings.max_length} is more than the model's {positions} positions.")
        goes_on = adapter_folder.base_of(settings.model) and settings.trains
        for_lora = {"learning_rate": 1e-4} if settings.use_lora or goes_on else {}
        stored = stored_settings(settings.model, settings) if goes_on else {}
        if not settings.from_scratch:
            stored |= four_bit.defaults(settings.model, config, settings)
        return {"max_length": min(settings.max_length, positions), **for_lora, **stored}

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The tokenizer is loaded when first needed: token shards can be trained on without one."""
        own = adapter_folder.tokenizer_of(self.settings.model, self.base)
        tokenizer = load_tokenizer(self.settings.tokenizer or own, self.settings.trust_remote_code)
        if token := self.settings.eos_token:
            if token not in (*tokenizer.get_vocab(), *self.settings.special_tokens):
                raise UserError(f"The tokenizer has no --eos_token {token}. Add it with --special_tokens.")
            tokenizer.eos_token = token
        return tokenizer

    @cached_property
    def processor(self) -> Processor:
        """It is loaded only for data with pictures."""
        settings = self.settings
        return load_processor(
            settings.model, self.base, self.config, settings.processor_kwargs, settings.trust_remote_code
        )

    def _check_special_tokens(self) -> None:
        """Scoring changes no model, and an adapter is trained further as it is."""
        model, is_scored = self.settings.model, not self.settings.trains
        is_adapter = self.adapter is not None
        rows_stay_frozen = (
            is_adapter
            and not (is_scored or adapter_folder.whole_tables(model))
            and not adapter_folder.trained_tokens(model).issuperset(self.vocabulary.special_ids)
        )
        may_grow = not is_adapter and (not is_scored or self.settings.purpose == "reference")
        if rows_stay_frozen or (self.vocabulary.new_ids and not may_grow):
            merge = "" if is_scored else ", or first merge the adapter with `export --model`"
            raise UserError(f"{model} was not trained with all of these --special_tokens. Leave them out{merge}.")


def takes_pictures(config: PreTrainedConfig) -> bool:
    """Some models are published with a tower in their config, and loaded in a class for text alone."""
    has_tower = getattr(config, "vision_config", None) is not None and hasattr(config, "image_token_id")
    return has_tower and not is_for_text_alone(config)


def load_processor(
    model: str, base: str, config: PreTrainedConfig, options: Mapping[str, Any], trust_remote_code: bool
) -> Processor:
    """An adapter that has none takes that of its base."""
    has_own = any(model_file(model, file) for file in FILES)
    return Processor(model if has_own else base, config.image_token_id, options, trust_remote_code)


def _positions(config: PreTrainedConfig) -> int | None:
    return max(getattr(config.get_text_config(), "max_position_embeddings", None) or 0, 0) or None
