"""An export's README.md: a model card, as the Hugging Face hub reads one."""

import re
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from shardtune.configs.hub import name_and_revision
from shardtune.data.dialogue.render.prompting import PROMPTING, Prompting
from shardtune.data.storage.atomic import writing
from shardtune.data.storage.checksums import Checksum
from shardtune.trainers.features.model import is_feature_model, read_model_config
from shardtune.trainers.lm.adapter_folder import base_of
from shardtune.trainers.model_card.provenance import PROVENANCE, README, Base, Provenance, Training
from shardtune.trainers.model_card.snippet import Place, snippet

_MARK = b"<!-- shardtune replaces this card at each export, unless it has been edited. Checksum: "
_PLAIN = re.compile(r"[\w .,:/@+=*?\[\]-]+")
_FEATURE_TASKS = {"classes": "tabular-classification", "regression": "tabular-regression", "mask": "image-segmentation"}
_DATA = {"dialogue": "dialogues", "tokens": "plain text", "features": "rows of features"}
_COUNTS = {
    "conversations": "conversations",
    "pictures": "different pictures",
    "train_samples": "training examples",
    "val_samples": "validation examples",
    "dropped": "dropped from the data",
    "train_tokens": "tokens in the training examples",
    "parameters": "parameters",
    "trained_parameters": "trained parameters",
}


def write_card(folder: Path, provenance: Provenance, place: Place | None = None) -> None:
    """Complete a new folder that holds all of a model, and nothing else."""
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    provenance.model_copy(update={"files": sorted({*files, PROVENANCE} - {README})}).write(folder / PROVENANCE)
    text = "\n\n".join(_blocks(folder, provenance, place)).encode() + b"\n\n"
    with writing(folder / README):
        (folder / README).write_bytes(text + _mark_for(text))


def has_users_readme(folder: Path) -> bool:
    """Whether its README.md is anything but a card as we wrote it. That holds wherever the folder has been moved."""
    if not (path := folder / README).is_file():
        return path.exists() or path.is_symlink()
    text, mark, rest = path.read_bytes().rpartition(_MARK)
    return path.is_symlink() or mark + rest != _mark_for(text)


def _mark_for(text: bytes) -> bytes:
    return _MARK + f"{Checksum(text).hexdigest()} -->\n".encode()


def _blocks(folder: Path, provenance: Provenance, place: Place | None) -> Iterator[str]:
    base, training, is_adapter = provenance.base, provenance.training, bool(base_of(folder))
    title = place.name.rpartition("/")[2] if place else _title(provenance, is_adapter)
    yield f"---\n{_metadata(folder, provenance, title).to_yaml()}\n---"
    yield f"# {_escaped(title)}"
    yield " ".join(_origin(provenance, is_adapter))
    yield _licence(base)
    yield "## Use"
    yield f"```python\n{(code := snippet(folder, provenance, place))}\n```"
    if provenance.is_of_pictures and "AutoProcessor" not in code:
        yield "Its prompts have a style of their own. `shardtune generate` makes them for pictures too."
    if is_adapter and base and not base.name:
        yield "Have the base in the folder that `adapter_config.json` names, or give its place in the code above."
    if (folder / PROMPTING).is_file() and {*Prompting.read(folder / PROMPTING).withheld} - {"id", "name"}:
        yield "Its prompts held system text, tools or profiles from the data. They are not in these files: give yours."
    if training:
        yield from _about(training)


def _title(provenance: Provenance, is_adapter: bool) -> str:
    if not (base := provenance.base):
        return "A model trained from scratch"
    name = name_and_revision(base.name)[0].rpartition("/")[2] if base.name else "A language model"
    return f"{name}, {'in bf16' if provenance.is_dequantised else 'adapted' if is_adapter else 'fine-tuned'}"


def _metadata(folder: Path, provenance: Provenance, title: str) -> ModelCardData:
    base, training, is_adapter = provenance.base, provenance.training, bool(base_of(folder))
    is_language = not is_feature_model(folder)
    task = "text-generation" if is_language else _FEATURE_TASKS[read_model_config(folder).target.objective]
    task = "image-text-to-text" if provenance.is_of_pictures else task
    stated: dict[str, Any] = (
        {key: each for key, each in base.licence.items() if key.startswith("license")} if base else {}
    )
    if base and base.name:
        stated["base_model"], stated["base_model_revision"] = name_and_revision(base.name)
        if not provenance.is_dequantised:
            stated["base_model_relation"] = "adapter" if is_adapter else "finetune"
    if training and training.datasets:
        stated["datasets"] = list(dict.fromkeys(name.partition("@")[0] for name in training.datasets))
    if training and training.scores:
        stated["model_name"] = title
        stated["eval_results"] = [
            EvalResult(task, "validation", "The run's validation data", name.removeprefix("val/"), score)
            for name, score in training.scores.items()
        ]
    library = "peft" if is_adapter else "transformers" if is_language else "shardtune"
    return ModelCardData(library_name=library, pipeline_tag=task, tags=["shardtune"], **stated)


def _origin(provenance: Provenance, is_adapter: bool) -> Iterator[str]:
    base, training = provenance.base, provenance.training
    named = _on_hub(base.name) if base and base.name else "a model from a local folder"
    if not base:
        yield "This model began with random weights."
    elif provenance.is_dequantised:
        yield f"This is {named}, with its quantised weights turned to bf16."
    elif is_adapter:
        yield f"This is an adapter for {named}."
    elif not training or training.settings.get("use_lora"):
        yield f"This is {named}, with an adapter merged into it."
    else:
        yield f"This is {named}, fine-tuned."
    if provenance.is_on_four_bits:
        yield f"The base's weights {'are to be loaded in' if is_adapter else 'were first rounded to'} 4 bits."
    if base and base.ancestor:
        yield f"That model was made from {_on_hub(base.ancestor)}."
    if training:
        data = f", from {' and '.join(map(_on_hub, training.datasets))}" if training.datasets else ""
        kind = "its own replies to prompts" if "num_generations" in training.settings else _DATA.get(training.task)
        yield f"It was trained on {kind or 'data'}{' with pictures' if provenance.is_of_pictures else ''}{data}."
        if teacher := training.teacher:
            terms = teacher.licence.get("license_name") or teacher.licence.get("license")
            name = _on_hub(teacher.name) if teacher.name else "a model from a local folder"
            yield f"Its teacher was {name}{f', whose licence is {_code(terms)}' if terms else ''}."
        yield from ["Training went on from an earlier adapter."] if training.began_with_adapter else []
        yield f"These are the weights of step {training.step:,} of {training.total_steps:,}."
    yield f"The card was written by shardtune {version('shardtune')}, with transformers {version('transformers')}."


def _licence(base: Base | None) -> str:
    if not base:
        return "No licence has been chosen for it."
    if stated := base.licence.get("license_name") or base.licence.get("license"):
        return f"The base model's licence is {_code(stated)}. The training data may have terms of its own."
    return "No licence was found in the base model's card, so none is stated here."


def _about(training: Training) -> Iterator[str]:
    yield "## Scores"
    if training.scores:
        before = training.scores_before
        rows = [(_code(name), _number(before.get(name)), _number(score)) for name, score in training.scores.items()]
        yield f"The run chose its best step by {_code(training.judged_by)}, so these scores may flatter it."
        yield _table(["on the validation data", "before training", f"step {training.step:,}"], rows)
    else:
        yield "This step was not validated."
    yield "## Training"
    if counts := [(label, f"{training.counts[name]:,}") for name, label in _COUNTS.items() if name in training.counts]:
        yield _table(["count", "value"], counts)
    yield _table(["setting", "value"], [(_code(name), _code(value)) for name, value in training.settings.items()])


def _on_hub(name: str) -> str:
    repository, _, revision = name.partition("@")
    return f"{_code(repository)} at {_code(revision)}" if revision else _code(repository)


def _number(score: float | None) -> str:
    return "" if score is None else f"{score:.4f}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _code(value: object) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    text = text.lower() if isinstance(value, bool) else text
    return f"`{text}`" if _PLAIN.fullmatch(text) else _escaped(text)


def _escaped(text: str) -> str:
    """Markdown and HTML show it as it is, also in a table."""
    return re.sub(r"[^a-zA-Z0-9 .,-]", lambda found: f"&#{ord(found[0])};", text)
