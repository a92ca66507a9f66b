"""Dialogue files -> tokenised samples in the cache, with an account of every item."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from shardtune.configs.errors import UserError, listed
from shardtune.configs.train import DialogueDataSettings
from shardtune.data.dialogue.corpus import DialogueCorpus
from shardtune.data.dialogue.counts import Counts
from shardtune.data.dialogue.extractors import Extracted
from shardtune.data.dialogue.history import History
from shardtune.data.dialogue.items import Person
from shardtune.data.dialogue.render.prompting import Persona, Prompting
from shardtune.data.dialogue.render.rendering import RefusedError, Rendered, Renderer
from shardtune.data.dialogue.render.template import ChatTemplate
from shardtune.data.dialogue.samples import Samples, SampleWriter
from shardtune.data.io.files import record_files, warn_of_mixed_splits, without
from shardtune.data.io.progress import progress
from shardtune.data.storage.cache import Entry, cached, content_digest
from shardtune.data.tokenizer import tokenizer_digest

RENDERING_VERSION = 1
"""Raise this with any change to the ids that the same data and settings give, so that caches are built anew."""

_DECIDING = {"extractor", "columns", "skip_bad_records", "target_speaker", "max_samples_per_user"}
"""The settings that change the samples and are not part of `Prompting`."""

_SAMPLES_AT_ONCE = 256
_PERSONS_DESCRIBED = 8
_MENDS = {
    "too_long": "Raise --max_length.",
    "context_ends_with_target": 'The target is the one who says the continuation; in items, that is the source "user". '
    "--target_speaker names another.",
}


@dataclass(frozen=True)
class PreparedDialogues:
    train: Samples
    val: Samples
    counts: Counts
    prompting: Prompting
    entry: Entry


def prepare_dialogues(settings: DialogueDataSettings, template: ChatTemplate) -> PreparedDialogues:
    data, val_data = record_files(settings.data), record_files(settings.val_data)
    data = without(data, val_data) or data
    warn_of_mixed_splits(data, "is taken for training data too. Give each split's files to --data or --val_data.")
    prompting = Prompting.of(settings, template.in_data)
    # Stored runs know their data by this key, so a new setting may join it only where it is not at its default.
    key = {
        "data": [content_digest(path, settings.cache_dir) for path in data],
        "val_data": [content_digest(path, settings.cache_dir) for path in val_data],
        "split": [settings.val_ratio, settings.seed] if settings.val_ratio and not val_data else None,
        "tokenizer": tokenizer_digest(template.tokenizer),
        "template": template.tokenizer.chat_template,
        "prompting": prompting.model_dump(mode="json", exclude=None if template.in_data else {"special_tokens"}),
        "history": settings.max_history if settings.ablation.use_history else None,
        "settings": settings.model_dump(include=_DECIDING),
    }

    def build(folder: Path) -> dict[str, Any]:
        with ExitStack() as files:
            builder = _Builder(DialogueCorpus(settings, data, val_data, folder, files), Renderer(template, prompting))
            for split, paths in (("train", data), ("val", val_data)):
                if not builder.write(split, SampleWriter(folder, split, files)) and paths:
                    raise _nothing_usable(paths, builder.counts)
        persons = [persona.model_dump(mode="json") for persona in builder.personas.values()]
        return {"counts": builder.counts.model_dump(), "persons": persons}

    sizes = (settings.max_length, settings.max_samples)
    entry = cached(settings.cache_dir, data[0].stem, *sizes, key, build, rendering=RENDERING_VERSION)
    train, val = (Samples.open(entry.folder, split) for split in ("train", "val"))
    prompting.persons = list(map(Persona.model_validate, entry.facts["persons"]))
    return PreparedDialogues(train, val, Counts.model_validate(entry.facts["counts"]), prompting, entry)


class _Builder:
    def __init__(self, corpus: DialogueCorpus, renderer: Renderer) -> None:
        self.corpus, self.renderer = corpus, renderer
        self.settings, self.counts = corpus.settings, corpus.counts
        self.personas: dict[Person, Persona] = {}

    def write(self, split: str, writer: SampleWriter) -> int:
        """Tokenise a split, and return its number of samples."""
        settings, counts, history = self.settings, self.counts, self.corpus.history(split)
        kept = Counter[str]()

        def is_wanted(extracted: Extracted) -> bool:
            if writer.samples == settings.max_samples:
                counts.dropped["over_max_samples"] += 1
            elif kept[extracted.sample.person.identity] == settings.max_samples_per_user:
                counts.dropped["over_max_samples_per_user"] += 1
            else:
                return True
            return False

        samples = filter(is_wanted, self.corpus.samples(split))
        with progress(f"tokenising {split}", unit=" samples") as bar:
            while chunk := [_with_history(each, history) for each in islice(samples, _SAMPLES_AT_ONCE)]:
                for extracted, rendered in self._rendered(chunk):
                    if not is_wanted(extracted):  # a limit may have been reached within the chunk
                        continue
                    person = extracted.sample.person
                    writer.add(rendered.prompt, rendered.target, int(self.corpus.conversations[extracted.origin]))
                    kept.update([person.identity] if settings.max_samples_per_user else [])
                    counts.truncated.update(rendered.cuts)
                    counts.samples_with_profile += bool(person.profile)
                    counts.samples_with_history += bool(person.history)
                    if split == "train" and len(self.personas) < _PERSONS_DESCRIBED:
                        self._describe(extracted, history)
                bar.update(len(chunk))
        counts.highest_id = max(counts.highest_id, writer.highest_id)
        return writer.samples

    def _rendered(self, chunk: Sequence[Extracted]) -> Iterator[tuple[Extracted, Rendered]]:
        try:
            results = self.renderer.render([extracted.sample for extracted in chunk])
        except RefusedError as fault:
            if len(chunk) == 1:
                self.corpus.skip(fault)
            else:  # one by one, the sample at fault shows
                for extracted in chunk:
                    yield from self._rendered([extracted])
            return
        for extracted, rendered in zip(chunk, results, strict=True):
            if rendered is None:
                self.counts.dropped["too_long"] += 1
            else:
                yield extracted, rendered

    def _describe(self, extracted: Extracted, history: History | None) -> None:
        person = extracted.sample.person._replace(history=())
        if person not in self.personas:
            shows_profile = self.settings.ablation.use_profile
            self.personas[person] = Persona(
                id=person.key if person.key not in (person.profile, extracted.sample.place) else "",
                name=person.name,
                profile=person.profile if shows_profile else "",
                task=person.task,
                tools=person.tools,
                history=history.latest(extracted.origin) if history else (),
            )


def _with_history(extracted: Extracted, history: History | None) -> Extracted:
    if history is None:
        return extracted
    sample = extracted.sample
    person = sample.person._replace(history=history.before(extracted.origin, sample.answer, extracted.derived))
    return extracted._replace(sample=sample._replace(person=person))


def _nothing_usable(paths: Sequence[Path], counts: Counts) -> UserError:
    files = listed([str(path) for path in paths], 3)
    if not counts.dropped:
        return UserError(f"No usable sample in {files}: it holds no items.")
    reasons = ", ".join(f"{count} {reason}" for reason, count in counts.dropped.items())
    advice = [counts.first_fault, *(_MENDS.get(reason) for reason in counts.dropped)]
    return UserError(" ".join([f"No usable sample in {files}. Dropped: {reasons}.", *filter(None, advice)]))
