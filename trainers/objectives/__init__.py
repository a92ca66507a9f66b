"""What a language model is trained to minimise."""

from collections.abc import Callable
from dataclasses import replace

from shardtune.configs.errors import UserError
from shardtune.configs.plugins import names_code
from shardtune.configs.train import TrainSettings
from shardtune.trainers.objectives.base import Objective, sft
from shardtune.trainers.objectives.distill import distill, made_up_top_tokens
from shardtune.trainers.objectives.dpo import dpo
from shardtune.trainers.objectives.grpo import grpo
from shardtune.trainers.objectives.plugin import load_objective

_BUILT_IN: dict[str | None, Callable[[TrainSettings], Objective]] = {"dpo": dpo, "distill": distill, "grpo": grpo}


def objective_of(settings: TrainSettings) -> Objective:
    if settings.objective and names_code(settings.objective):
        own = load_objective(settings.objective)
        if settings.is_taught and own.reference:
            raise UserError(f"--objective {settings.objective} takes a reference, so it cannot have a --teacher too.")
        return replace(own, made_up_fields=made_up_top_tokens) if settings.is_taught else own
    return _BUILT_IN[settings.objective](settings) if settings.objective in _BUILT_IN else sft
