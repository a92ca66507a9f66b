"""What is minimised."""

from typing import Literal, get_args

from pydantic import AliasChoices, Field, field_validator

from shardtune.configs.base import Settings, as_listed
from shardtune.configs.drawing import DrawSettings, GrpoSettings
from shardtune.configs.errors import UserError
from shardtune.configs.model import located_model
from shardtune.configs.plugins import load_plugin, located, names_code

FeatureObjective = Literal["classes", "regression", "mask"]
OBJECTIVES = ("sft", "dpo", "distill", "grpo", *get_args(FeatureObjective))


class ObjectiveSettings(Settings):
    """Objective"""

    objective: str | None = Field(
        None,
        description="For a language model sft (the default), dpo, distill, grpo, or your own as file.py:name. "
        "For features classes, regression or mask. Default: inferred from the labels.",
    )

    @field_validator("objective", mode="before")
    @classmethod
    def _read_objective(cls, objective: object) -> str | None:
        if objective is None or (word := as_listed(objective, OBJECTIVES)) == "sft":
            return None
        if isinstance(word, str) and not names_code(word):
            if word not in OBJECTIVES:
                raise ValueError(f"give one of {', '.join(OBJECTIVES)}, or your own as file.py:name")
            return word
        return located(objective, "objective")

    @property
    def on_pairs(self) -> bool:
        """Whether the objective takes preference pairs. It imports a user's, so do not ask it of stored settings."""
        if self.objective and names_code(self.objective):
            return getattr(load_plugin(self.objective, "--objective"), "per", None) == "pair"
        return self.objective == "dpo"

    @property
    def tasks(self) -> tuple[str, ...]:
        """Those that the objective can be used for."""
        if self.objective in get_args(FeatureObjective):
            return ("features",)
        if self.objective in ("dpo", "grpo"):
            return ("dialogue",)
        return ("tokens", "dialogue") if self.objective else ("features", "tokens", "dialogue")


class DpoSettings(ObjectiveSettings):
    """Preference training"""

    dpo_beta: float = Field(
        0.1,
        gt=0,
        description="A reward is this times the log-ratio to the starting model. Higher stays closer. Also --beta.",
    )
    dpo_loss: Literal["sigmoid", "apo_zero", "sigmoid_norm", "ipo"] = Field(
        "sigmoid", description="DPO's own loss, APO-zero, DPO's with each reward divided by its side's length, or IPO."
    )
    dpo_label_smoothing: float = Field(
        0.0,
        ge=0,
        lt=0.5,
        description="The share of pairs taken to be labelled the wrong way round.",
    )
    dpo_sft_weight: float = Field(
        0.0,
        ge=0,
        validation_alias=AliasChoices("dpo_sft_weight", "rpo_alpha"),
        description="Adds this times the chosen side's mean cross-entropy to a pair's loss.",
    )


class DistillSettings(ObjectiveSettings):
    """Distillation"""

    teacher: str | None = Field(
        None,
        validation_alias=AliasChoices("teacher", "teacher_model_name_or_path"),
        description="The model to learn from: a hub name, a folder or a run. It must have the student's vocabulary.",
    )
    distill_top_k: int = Field(
        64, ge=1, description="So many of the teacher's likeliest tokens are stored for each target. The rest are one."
    )
    distill_temperature: float = Field(
        1.0, gt=0, description="Both models' logits are divided by this, and the KL is multiplied by its square."
    )
    distill_on_policy: bool = Field(
        False, description="The student draws the replies, and is trained on its reverse KL to a teacher in memory."
    )
    distill_sft_weight: float = Field(0.0, ge=0, description="Adds this times the cross-entropy of the data's tokens.")

    @field_validator("teacher")
    @classmethod
    def _locate_teacher(cls, teacher: str | None) -> str | None:
        return located_model(teacher) if teacher else None

    @property
    def is_taught(self) -> bool:
        """Whether the objective needs a teacher. A user's gets its top tokens if there is one."""
        return self.objective == "distill" or bool(self.teacher and self.objective and names_code(self.objective))

    @property
    def has_live_teacher(self) -> bool:
        return self.objective == "distill" and self.distill_on_policy

    @property
    def tasks(self) -> tuple[str, ...]:
        return ("dialogue",) if self.has_live_teacher else super().tasks

    def check_teacher(self, trains: bool, is_preview: bool) -> None:
        """It is no validator, as a resumed run's flags say only what changes."""
        if self.is_taught and not self.teacher and not is_preview:
            raise UserError("--objective distill needs --teacher, the model to learn from.")
        if self.teacher and not self.is_taught and trains:
            raise UserError("--teacher needs --objective distill, or an objective of your own that reads its tokens.")
        if self.distill_on_policy and self.objective != "distill" and trains:
            raise UserError("--distill_on_policy needs --objective distill.")
        if self.has_live_teacher and self.distill_sft_weight:
            raise UserError("--distill_on_policy trains on no replies of the data, so leave out --distill_sft_weight.")


class ObjectiveOptions(GrpoSettings, DrawSettings, DistillSettings, DpoSettings):
    """The objective, with the options of each built-in one."""

    @property
    def draws_replies(self) -> bool:
        """Whether the records are prompts, and the model draws the replies that it is trained on."""
        return self.objective == "grpo" or self.has_live_teacher

    @property
    def keeps_start(self) -> bool:
        """Whether a copy of the trained weights, as the run began with them, is needed at every step."""
        return self.objective == "grpo" and self.grpo_beta > 0

    @property
    def steps_per_batch(self) -> int:
        return self.num_iterations if self.objective == "grpo" else 1

    @property
    def of_other_objectives(self) -> set[str]:
        """The names of the settings that this objective does not read."""
        is_read: dict[type[Settings], bool] = {DpoSettings: self.objective == "dpo", DistillSettings: self.is_taught}
        is_read |= {DrawSettings: self.draws_replies, GrpoSettings: self.objective == "grpo"}
        unread = OBJECTIVE_OPTIONS.difference(*(group.model_fields for group in is_read if is_read[group]))
        return unread | ({"distill_top_k"} if self.has_live_teacher else set())


OBJECTIVE_OPTIONS = ObjectiveOptions.model_fields.keys() - ObjectiveSettings.model_fields.keys()
