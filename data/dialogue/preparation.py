"""Dialogue files -> tokenised samples in the cache, with an account of every item."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pydantic import BaseModel, Field

from shardtune.configs.dialogue import SampleSettings
from shardtune.configs.errors import UserError
from shardtune.configs.train import TrainSettings
from shardtune.data.cache import cached, content_digest
from shardtune.data.dialogue.conversations import hold_out, number_conversations
from shardtune.data.dialogue.extractors import earlier_replies, extract
from shardtune.data.dialogue.items import Item
from shardtune.data.dialogue.readers import read_items
from shardtune.data.dialogue.rendering import Renderer
from shardtune.data.dialogue.samples import Samples, SampleWriter
from shardtune.data.dialogue.template import ChatTemplate
from shardtune.data.progress import progress
from shardtune.data.tokenizer import tokenizer_digest

RENDERING_VERSION = 1
"""Raise this with any change to the ids that the same data and settings give, so that caches are built anew."""

_SAMPLES_AT_ONCE = 256


class Counts(BaseModel):
    """items + derived = samples kept + samples dropped."""

    items: int = 0
    conversations: int = 0
    derived: int = 0
    derivable: int = 0
    """What `derived` is under the expanded extractor."""
    items_without_target: int = 0
    target_turns: int = 0
    dropped: Counter[str] = Field(default_factory=Counter)
    truncated: Counter[str] = Field(default_factory=Counter)
    highest_id: int = 0


@dataclass(frozen=True)
class Prepared:
    train: Samples
    val: Samples
    counts: Counts
    fingerprint: str


def prepare_dialogues(settings: TrainSettings, template: ChatTemplate) -> Prepared:
    key = {
        "rendering": RENDERING_VERSION,
        "data": [content_digest(path) for path in settings.data],
        "val_data": [content_digest(path) for path in settings.val_data],
        "split": [settings.val_ratio, settings.seed] if settings.val_ratio and not settings.val_data else None,
        "tokenizer": tokenizer_digest(template.tokenizer),
        "template": template.tokenizer.chat_template,
        "settings": settings.model_dump(include=set(SampleSettings.__annotations__) - {"chat_template"}),
    }
    entry = cached(
        settings.cache_dir,
        settings.data[0].stem,
        settings.max_length,
        settings.max_samples,
        key,
        build=lambda folder: _build(folder, settings, template).model_dump(),
    )
    train, val = (Samples.open(entry.folder, split) for split in ("train", "val"))
    return Prepared(train, val, Counts.model_validate(entry.facts), entry.fingerprint)


def _build(folder: Path, settings: TrainSettings, template: ChatTemplate) -> Counts:
    renderer = Renderer(template, settings.max_length, settings.max_context_turns)
    counts = Counts()
    for split, (items, conversations) in _split(settings).items():
        counts.items += len(items)
        counts.conversations += len(set(conversations))
        counts.derivable += sum(len(earlier_replies(item)) for item in items)
        counts.items_without_target += sum(not item.target_known for item in items)
        counts.target_turns += sum(turn.by_target for item in items for turn in item.context)

        expanded = settings.extractor == "expanded"
        samples = extract(items, conversations, expanded, counts.dropped)
        with ExitStack() as files, progress(f"tokenising {split}", unit=" samples") as bar:
            writer = SampleWriter(folder, split, files)
            limit = settings.max_samples or float("inf")
            while chunk := list(islice(samples, int(min(_SAMPLES_AT_ONCE, limit - writer.samples)))):
                for (conversation, _), rendered in zip(chunk, renderer.render([s for _, s in chunk]), strict=True):
                    if rendered is None:
                        counts.dropped["too_long"] += 1
                    else:
                        writer.add(rendered.prompt, rendered.target, conversation)
                        counts.truncated.update(rendered.cuts)
                bar.update(len(chunk))
        counts.dropped.update("over_max_samples" for _ in samples)
        counts.derived = counts.derivable if expanded else 0
        counts.highest_id = max(counts.highest_id, writer.highest_id)
        if not writer.samples and (split == "train" or settings.val_data):
            raise _nothing_usable(settings.data if split == "train" else settings.val_data, counts)
    return counts


def _split(settings: TrainSettings) -> dict[str, tuple[list[Item], list[int]]]:
    """Each split's items, and the conversation of each."""
    items = list(read_items(settings.data, settings.target_speaker))
    conversations = number_conversations(items)
    if settings.val_data:
        val_items = list(read_items(settings.val_data, settings.target_speaker))
        return {"train": (items, conversations), "val": (val_items, number_conversations(val_items))}
    is_val = hold_out(len(set(conversations)), settings.val_ratio, settings.seed)
    splits: dict[str, tuple[list[Item], list[int]]] = {"train": ([], []), "val": ([], [])}
    for item, conversation in zip(items, conversations, strict=True):
        split_items, split_conversations = splits["val" if is_val[conversation] else "train"]
        split_items.append(item)
        split_conversations.append(conversation)
    return splits


def _nothing_usable(paths: Sequence[Path], counts: Counts) -> UserError:
    files = ", ".join(map(str, paths))
    if not counts.dropped:
        return UserError(f"No usable sample in {files}: it holds no items.")
    reasons = ", ".join(f"{count} {reason}" for reason, count in counts.dropped.items())
    mend = " Raise --max_length." if counts.dropped["too_long"] else ""
    return UserError(f"No usable sample in {files}. Dropped: {reasons}.{mend}")
