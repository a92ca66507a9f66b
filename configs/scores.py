"""What scores a model's replies, and which metric chooses a run's best model."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from shardtune.configs.base import BoolOrAuto, Settings, as_listed
from shardtune.configs.errors import UserError, suggestion
from shardtune.configs.plugins import all_located, first_free, load_plugin, names_code

SCORE_NAMES = (
    *("exact_match", "chrf", "bleu", "rouge_l", "distinct_1", "distinct_2", "mae", "not_a_number"),
    *("number_match", "tool_call_accuracy"),
)
TOTAL, CUT = "reward", "cut"
"""The names of the weighted sum of the rewards, and of the share of replies that reached their limit."""
ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "references", "trainer_state", "log_metric", "log_extra")
"""What a reward function gets besides the records' columns."""
ERRORS = ("mae", "not_a_number")
"""The built-in scores of which less is better."""

_LOWER_IS_BETTER = re.compile(rf"val/(.*loss|loss/.*|perplexity|rmse|{'|'.join(ERRORS)}|{CUT})")
_OF_DPO_IN_TRL = {"rewards/accuracies": "rewards/accuracy", "rewards/margins": "rewards/margin"}


def _listed(given: object) -> Iterable[object]:
    return given if isinstance(given, list | tuple) else [] if given is None else [given]


def load_reward(reference: str) -> Callable[..., Any]:
    """One of the user's functions. It is given what its parameters name."""
    function = load_plugin(reference, "--reward_funcs")
    try:
        inspect.signature(function)
    except ValueError as error:  # a builtin, such as max
        raise UserError(
            f"--reward_funcs {reference} does not name its parameters. Call it in a function that takes completions."
        ) from error
    return function


class RewardSettings(Settings):
    """Rewards"""

    reward_funcs: list[str] = Field(
        [], description="What scores replies: functions in TRL's form, each as file.py:name, or built-in scores' names."
    )
    reward_weights: Annotated[list[float], BeforeValidator(_listed)] = Field(
        [], description="The weight of each in their sum, which is called reward. Default: all 1."
    )

    @field_validator("reward_funcs", mode="before")
    @classmethod
    def _names_or_code(cls, given: object, info: ValidationInfo) -> list[str]:
        entries = [as_listed(each, SCORE_NAMES) for each in _listed(given)]
        for each in entries:
            if isinstance(each, str) and not names_code(each) and each not in SCORE_NAMES and entries != ["none"]:
                raise ValueError(
                    f"give your own as file.py:name, or one of {', '.join(SCORE_NAMES)}."
                    f"{suggestion(each, SCORE_NAMES)}".rstrip(".")
                )
        return all_located(entries, info, words=SCORE_NAMES)

    @model_validator(mode="after")
    def _check_reward_weights(self) -> Self:
        if self.reward_funcs and self.reward_weights and len(self.reward_weights) != len(self.reward_funcs):
            counts = f"{len(self.reward_weights)} for {len(self.reward_funcs)}"
            raise ValueError(f"--reward_weights needs a weight for each of --reward_funcs, and has {counts}.")
        return self

    @property
    def sums_rewards(self) -> bool:
        """Whether their sum is a score of its own."""
        return len(self.reward_funcs) > 1 or bool(self.reward_funcs and self.reward_weights not in ([], [1]))

    @property
    def reward_names(self) -> list[str]:
        """The name of each one's score: its own, or NAME.2 if that is taken."""
        taken, names = ["loss", CUT, *([TOTAL] if self.sums_rewards else [])], list[str]()
        for reference in self.reward_funcs:
            names.append(first_free(reference.rpartition(":")[2], [*taken, *names]))
        return names

    @property
    def reward_columns(self) -> list[str]:
        """Those that the user's functions name as parameters. It imports them, so do not ask it of stored settings."""
        own = [load_reward(reference) for reference in self.reward_funcs if names_code(reference)]
        parameters = (each for function in own for each in inspect.signature(function).parameters.values())
        return sorted({each.name for each in parameters if each.kind is not each.VAR_KEYWORD} - {*ALWAYS_GIVEN})


class ReplyScoreSettings(RewardSettings):
    """Replies to validation prompts, for --reward_funcs"""

    max_new_tokens: int = Field(256, ge=1, le=2**20, description="The longest reply that is drawn to be scored.")
    eval_prompts: int = Field(
        1000, ge=1, description="The most validation prompts that are answered, spread evenly over all of them."
    )
    eval_num_samples: int = Field(1, ge=1, le=10_000, description="Replies to each, with a temperature above 0.")
    eval_temperature: float = Field(0.0, ge=0, description="How freely their tokens are sampled; 0 for the likeliest.")
    eval_generation_batch_size: int | None = Field(
        None, ge=1, description="The most replies that a rank draws at once, if they fit. Default: 256, on CPU 64."
    )


class BestModelSettings(RewardSettings):
    """The best model"""

    best_metric: str = Field(
        "loss", description="The validation metric that chooses the exported model and stops early, such as accuracy."
    )
    greater_is_better: BoolOrAuto = Field(
        None, description="Whether that metric should rise. Default: auto, true unless it is a loss or an error."
    )

    @property
    def judged_by(self) -> str:
        """--best_metric as metrics.jsonl has it. It may be given as that does, or as the Trainer or TRL log it."""
        name = self.best_metric.strip()
        if name not in self.reward_names:
            name = re.sub(r"^rewards/(.+)/mean$", r"\1", re.sub(r"^(val/|eval[_/])", "", name))
        if name == TOTAL and self.reward_funcs and not self.sums_rewards:
            [name] = self.reward_names
        return f"val/{_OF_DPO_IN_TRL.get(name, name)}"

    @property
    def is_judged_by_replies(self) -> bool:
        return bool(self.reward_funcs) and self.judged_by.removeprefix("val/") in (*self.reward_names, TOTAL, CUT)

    @property
    def best_is_highest(self) -> bool:
        """The user's reward is to rise, whatever its function's name."""
        if self.greater_is_better is None:
            is_own_reward = self.best_metric == TOTAL and any(map(names_code, self.reward_funcs))
            return is_own_reward or not _LOWER_IS_BETTER.fullmatch(self.judged_by)
        return self.greater_is_better

    def as_loss(self, score: float) -> float:
        """A value of that metric with the sign under which less is better, and back."""
        return -score if self.best_is_highest else score
