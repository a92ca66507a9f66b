"""The model that a run starts from, and its adapters."""

from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, Field, field_validator

from shardtune.configs.base import BoolOrAuto, Settings, Words
from shardtune.configs.hub import RevisionSettings
from shardtune.configs.pictures import VisionSettings
from shardtune.configs.plugins import located, names_code
from shardtune.configs.tokens import TokenizerName


def located_model(model: str) -> str:
    """The whole path of a model's or a run's folder, and any other name as it is."""
    folder = Path(model).expanduser()
    is_folder = model and (any(folder.glob("*config.json")) or (folder / "state.json").is_file())
    return str(folder.absolute()) if is_folder else model


class FourBitSettings(Settings):
    """A model in 4 bits"""

    load_in_4bit: bool = Field(
        False,
        description="Hold the frozen linear layers in 4 bits (QLoRA). Needs bitsandbytes. "
        "Default: as the model is stored, or as an adapter was trained.",
    )
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = Field("nf4", description="The 16 values that a weight may have.")
    bnb_4bit_use_double_quant: bool = Field(
        False,
        validation_alias=AliasChoices("bnb_4bit_use_double_quant", "use_bnb_nested_quant"),
        description="Quantise the scales too, which saves 0.37 bits a weight.",
    )

    @property
    def four_bit(self) -> dict[str, Any]:
        """These settings, if they are in effect."""
        return self.model_dump(include=set(FourBitSettings.__annotations__)) if self.load_in_4bit else {}


class ModelSettings(FourBitSettings, RevisionSettings):
    """Model"""

    model: str = Field(
        "", description="A Hugging Face hub name or a folder; for features mlp, transformer or package.module:factory."
    )
    tokenizer: TokenizerName | None = Field(None, description="A hub name or a folder. Default: the model's.")
    special_tokens: Words = Field(
        [],
        validation_alias=AliasChoices("special_tokens", "add_special_tokens"),
        description="Tokens to add to the tokenizer if it lacks them. Their embeddings are trained, also under LoRA.",
    )
    eos_token: str | None = Field(None, description="A token to use as the tokenizer's end of text, and to stop at.")
    router_aux_loss_coef: float = Field(
        0.0, ge=0, description="The weight of the loss that spreads tokens evenly over experts; 0 for none."
    )
    router_aux_loss_norm: Literal["tokens", "choices"] = Field(
        "tokens", description="That loss is a mean over tokens, as in transformers, or over their top-k choices."
    )
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")
    hub_commits: dict[str, str] = Field(
        default_factory=dict, description="For config files: hub names -> commits. A run writes those that it took."
    )

    @field_validator("model")
    @classmethod
    def _locate_folder(cls, model: str) -> str:
        return located(model) if names_code(model) else located_model(model)


class ModelTrainingSettings(Settings):
    """Training the model"""

    from_scratch: bool = Field(False, description="Take only the model's config, and start from random weights.")
    init_missing_weights: bool = Field(False, description="Start weights that the model's files lack at random.")
    freeze: Words = Field(
        [], description="Weights not to train, by whole parts of their names, such as embed_tokens or 'layers.[0-3]'."
    )
    dropout: float = Field(0.0, ge=0, lt=1, description="The rate of every dropout in the model.")
    disable_dropout: BoolOrAuto = Field(
        None,
        description="Turn off all dropout, an adapter's too, whatever its rate. "
        "Default: auto, for an objective with a reference.",
    )


class LoraSettings(Settings):
    """LoRA"""

    use_lora: bool = Field(False, description="Freeze the model, and train low-rank adapters. Needs peft.")
    lora_rank: int = Field(
        16,
        ge=1,
        le=2**16,
        validation_alias=AliasChoices("lora_rank", "lora_r"),
        description="The rank of each adapter.",
    )
    lora_alpha: float = Field(32, gt=0, description="An adapter's output is scaled by this over its rank.")
    use_rslora: bool = Field(False, description="Rank-stabilised LoRA: divide by the rank's square root instead.")
    use_dora: bool = Field(False, description="DoRA: also train the length of each row of an adapted matrix.")
    lora_dropout: float = Field(0.0, ge=0, lt=1, description="Dropout on the adapters' inputs.")
    lora_target_modules: Words = Field([], description="The layers to adapt. Default: all linear ones but the head.")
    lora_experts: BoolOrAuto = Field(
        None, description="Adapt a mixture's experts too. Default: auto, if --lora_target_modules names their layers."
    )
    lora_modules_to_save: Words = Field(
        [],
        validation_alias=AliasChoices("lora_modules_to_save", "modules_to_save"),
        description="Modules to train whole and keep with the adapter, such as embed_tokens and lm_head.",
    )
    lora_untrained_tokens: bool = Field(
        True, description="Also train the special tokens in replies that the model never learnt, such as end of turn."
    )
    merge_lora: bool = Field(False, description="Export the model with the adapter merged in, and not the adapter.")


class LanguageModelSettings(LoraSettings, VisionSettings, ModelTrainingSettings, ModelSettings):
    """What loading and exporting a language model take."""
