"""provenance.json: what an export was made from, and how. Its card is written from it.

It goes wherever the model goes, so it takes only what is known to be no text of the data and no local path.
"""

import logging
import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import yaml
from huggingface_hub import metadata_load
from pydantic import BaseModel, JsonValue
from transformers import CONFIG_MAPPING

from shardtune.configs.base import choices_of
from shardtune.configs.dialogue import PROMPT_STYLES
from shardtune.configs.errors import UserError, first_line
from shardtune.configs.files import read_config
from shardtune.configs.hub import HubData, at_revision, name_and_revision
from shardtune.configs.plugins import names_code
from shardtune.configs.train import TrainSettings
from shardtune.data.hub.models import model_file
from shardtune.data.storage.versioned import Versioned
from shardtune.trainers.lm.adapter_folder import base_of

log = logging.getLogger(__name__)

PROVENANCE, README = "provenance.json", "README.md"

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?")
_IN_HUB_CACHE = re.compile(r".*/models--([\w.-]+)/snapshots/([0-9a-f]{40})/?")
_ALWAYS_STATED = {
    *("objective", "optimizer", "learning_rate", "lr_schedule", "warmup_steps", "weight_decay", "total_batch_size"),
    *("max_length", "precision", "seed", "lora_rank", "lora_alpha", "dpo_beta", "dpo_loss", "hidden_size"),
    *("num_layers", "max_epochs", "num_generations", "grpo_beta", "grpo_loss", "distill_top_k"),
}
_NAMES_OF_PARTS = {"objective", "optimizer", "augment", "reader", "freeze"}
_NAMES_OF_PARTS |= {"lora_target_modules", "lora_modules_to_save", "reward_funcs", "tools"}
"""Any other setting is stated only if it is a number, a switch or one of its own choices."""
_COUNTS = (
    "conversations",
    "pictures",
    "train_samples",
    "val_samples",
    "train_tokens",
    "parameters",
    "trained_parameters",
)


class Base(BaseModel):
    """The model whose weights an export began with."""

    name: str | None = None
    """As NAME@COMMIT, if it is from the hub."""
    ancestor: str | None = None
    """The same for the model that it was made from in turn, if it is an export in a folder."""
    licence: dict[str, str | list[str]] = {}
    """The keys of its own card that state one."""
    runs_code: bool = False

    @classmethod
    def of(cls, model: str) -> Self:
        """`model` is a folder or a hub name, and need not be there any more."""
        base = cls(name=hub_name(model))
        if not base.name and not Path(model).is_dir():
            return base
        source = model if Path(model).is_dir() else str(base.name)
        try:
            if config := model_file(source, "config.json"):
                base.runs_code = runs_code(config)
            if not base.name and (earlier := Provenance.of_model(source)) and earlier.base:
                base.ancestor, base.licence = earlier.base.name or earlier.base.ancestor, earlier.base.licence
            if card := model_file(source, README):
                base.licence = _licence_in(metadata_load(card) or {}, base.name)
        except (ValueError, OSError, yaml.YAMLError) as error:
            log.warning("The model card states no licence, as its base's cannot be read: %s", first_line(error))
        return base


class Training(BaseModel):
    task: str
    settings: dict[str, JsonValue]
    datasets: list[str]
    """Those from the hub, as NAME@COMMIT."""
    counts: dict[str, int]
    began_with_adapter: bool
    total_steps: int
    judged_by: str
    """The score that chose the best step."""
    teacher: Base | None = None
    step: int = 0
    scores: dict[str, float] = {}
    scores_before: dict[str, float] = {}


class Provenance(Versioned):
    advice = "Export the model again."

    base: Base | None = None
    """None for a model that began with random weights."""
    training: Training | None = None
    """None for a model that was trained elsewhere."""
    is_dequantised: bool = False
    is_on_four_bits: bool = False
    """Whether its adapter lies on the base's weights in 4 bits, or was merged into those."""
    files: list[str] = []
    """Those that the export wrote, besides its card. People add others."""

    @property
    def is_of_pictures(self) -> bool:
        return bool(self.training and self.training.counts.get("pictures"))

    @classmethod
    def of_model(cls, model: str) -> Self | None:
        """That of a folder or a hub name, if it has a whole one."""
        with suppress(UserError):
            return cls.read(path) if (path := model_file(model, PROVENANCE)) else None
        return None

    @classmethod
    def of_run(
        cls, settings: TrainSettings, idle: Collection[str], total_steps: int, folder: Path, plan: Mapping[str, Any]
    ) -> Self:
        """For the model that `folder` describes. `plan` is what `plan --json` prints; `idle` settings are left out."""
        counts = {name: plan[name] for name in _COUNTS if name in plan}
        counts |= {"dropped": sum(plan["dropped"].values())} if plan else {}
        named, adapted = at_revision(settings.model, settings.revision), base_of(settings.model)
        training = Training(
            task=str(settings.task),
            settings=_stated(settings, {*idle, *settings.unused(settings.task)}),
            datasets=_datasets(settings),
            counts=counts,
            began_with_adapter=bool(adapted) or base_of(folder) not in (None, settings.model, _pinned(named, settings)),
            total_steps=total_steps,
            judged_by=settings.judged_by if _is_score(settings.judged_by, 0) else "the loss on a part of the data",
            teacher=Base.of(_pinned(settings.teacher, settings)) if settings.is_taught and settings.teacher else None,
        )
        if settings.task == "features" or settings.from_scratch:
            return cls(training=training)
        base = base_of(folder) or adapted or (settings.model if Path(settings.model).is_absolute() else named)
        return cls(base=Base.of(_pinned(base, settings)), training=training, is_on_four_bits=settings.load_in_4bit)

    def at(self, step: int, rows: Iterable[Mapping[str, Any]]) -> Self:
        """For the weights of `step`, with the scores in these rows of the run's metrics."""
        scores: dict[int, dict[str, float]] = {0: {}, step: {}}
        for row in (row for row in rows if row["step"] in scores):
            scores[row["step"]] |= {name: value for name, value in row.items() if _is_score(name, value)}
        changes = {"step": step, "scores": scores[step], "scores_before": scores[0]}
        return self.model_copy(update={"training": self.training and self.training.model_copy(update=changes)})


def hub_name(model: str) -> str | None:
    """NAME@REVISION, also of a folder in the hub's cache. Any other folder has none."""
    if cached := _IN_HUB_CACHE.fullmatch(model):
        return at_revision(cached[1].replace("--", "/"), cached[2])
    return model if _HUB_NAME.fullmatch(model) and not Path(model).is_dir() else None


def runs_code(config: Path) -> bool:
    stated = read_config(config)
    return "auto_map" in stated and stated.get("model_type") not in CONFIG_MAPPING


def _pinned(model: str, settings: TrainSettings) -> str:
    commit = settings.hub_commits.get(model)
    return at_revision(name_and_revision(model)[0], commit) if commit else model


def _licence_in(card: Mapping[str, Any], name: str | None) -> dict[str, str | list[str]]:
    """A link to a file of the base must still lead there."""
    stated = {key: card[key] for key in ("license", "license_name", "license_link") if _is_words(card.get(key))}
    if (link := str(stated.get("license_link", ""))) and not link.startswith(("https://", "http://")):
        if name:
            repository, revision = name_and_revision(name)
            stated["license_link"] = f"https://huggingface.co/{repository}/blob/{revision or 'main'}/{link}"
        elif "/" in link:
            del stated["license_link"]
    return stated


def _is_words(value: object) -> bool:
    words = value if isinstance(value, list) else [value]
    return bool(value) and all(isinstance(word, str) and word.isprintable() for word in words)


def _stated(settings: TrainSettings, left_out: Collection[str]) -> dict[str, JsonValue]:
    stated: dict[str, JsonValue] = {} if settings.task == "features" else {"objective": "sft"}
    for name, value in settings.model_dump(mode="json", exclude={*left_out}).items():
        field, items = TrainSettings.model_fields[name], value if isinstance(value, list) else [value]
        if value is None or (value == field.default and name not in _ALWAYS_STATED):
            continue
        if all(isinstance(item, int | float) or item in (*choices_of(field), *PROMPT_STYLES) for item in items):
            stated[name] = value
        elif name in _NAMES_OF_PARTS or (name == "model" and settings.task == "features" and _is_network(value)):
            stated[name] = " ".join(item.rpartition(":")[2] if names_code(item) else item for item in items)
    return stated


def _is_network(model: str) -> bool:
    return names_code(model) or not Path(model).is_absolute()


def _datasets(settings: TrainSettings) -> list[str]:
    names = []
    for data in filter(None, map(HubData.named_by, settings.data)):
        commits = (commit for key, commit in settings.hub_commits.items() if key.split("@")[0] == f"hf:{data.name}")
        names += [] if data.is_folder else [at_revision(data.name, commit) for commit in commits] or [data.name]
    return list(dict.fromkeys(names))


def _is_score(name: str, value: Any) -> bool:
    """The loss on each entry of --data is named after its file."""
    is_of_all_data = name.startswith("val/") and not name.startswith("val/loss/")
    return is_of_all_data and isinstance(value, int | float) and math.isfinite(value)
