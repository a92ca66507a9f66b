"""Dialogue files -> tokenised samples in the cache, with an account of every item."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from shardtune.configs.errors import UserError, listed
from shardtune.configs.plugins import result_digest
from shardtune.configs.train import DialogueDataSettings
from shardtune.data.dialogue.building import Builder
from shardtune.data.dialogue.corpus import DialogueCorpus, is_tokenised
from shardtune.data.dialogue.counts import Counts, Lengths
from shardtune.data.dialogue.items import Item, Purpose
from shardtune.data.dialogue.render.prompting import Persona, Prompting
from shardtune.data.dialogue.render.rendering import Renderer
from shardtune.data.dialogue.render.template import ChatTemplate
from shardtune.data.dialogue.samples import ROW, Samples, SampleWriter
from shardtune.data.dialogue.tools import tools_as_json
from shardtune.data.io.files import SplitFiles, has_splits, names_splits, record_files, sort_by_split
from shardtune.data.pictures.store import PictureListing, Pictures, PictureWriter, state_of_files
from shardtune.data.storage.cache import Entry, cached, content_digest
from shardtune.data.storage.checksums import Checksum
from shardtune.data.tokenizer import tokenizer_digest

RENDERING_VERSION = 3
"""Raise this with any change to the ids that the same data and settings give, so that caches are built anew."""

_DECIDING = {"extractor", "columns", "skip_bad_records", "target_speaker", "max_samples_per_user"}
"""The settings that change the samples and are not part of `Prompting`."""
_DECIDING_LATER = {"auto_thinking", "strip_template", "allow_cuts", "ignore_fields"}
_DECIDING_LATER |= {"allow_val_overlap", "allow_history_leaks", "split", "val_split", "val_ratio"}
_DECIDING_IF_SET = {"one_sample_per_user", "sample_seed", "max_prompt_length"}

_ADVICE = {
    "no_pair": "The objective needs preference pairs: records with chosen and rejected, or ranked replies in a tree.",
    "no_target": "All labels are -100, or the mask is all 0. The first id is never a target.",
    "marked_test": "Their `split` field holds them out. --ignore_fields split trains on them all the same.",
    "in_validation": "The validation files hold these replies too. --allow_val_overlap trains on them all the same.",
    "context_ends_with_target": 'The target is the one who says the continuation; in items, that is the source "user". '
    "--target_speaker names another.",
}


@dataclass(frozen=True)
class PreparedDialogues:
    train: Samples
    val: Samples
    counts: Counts
    lengths: Lengths
    prompting: Prompting
    entry: Entry
    pictures: Pictures | None = None


def needs_template(settings: DialogueDataSettings) -> bool:
    """Token ids need none, unless one is asked for, to be exported with the model."""
    is_asked_for = bool(settings.chat_template or settings.template_variables or settings.draws_replies)
    return is_asked_for or not is_tokenised(settings, record_files([*settings.data, *settings.val_data]))


def prepare_dialogues(
    settings: DialogueDataSettings,
    template: ChatTemplate | None,
    for_pictures: Callable[[], ChatTemplate] | None = None,
) -> PreparedDialogues:
    """`template` is None for data that needs none. `for_pictures` gives the one with the model's processor, if it has
    one, and is called only for data with pictures.

    Such data has two cache entries. The first only lists its picture files, whose state is in the key of the second.
    """
    sources, pictures = _sources(settings), None
    entry, prompting = _entry(settings, sources, template, lists_pictures=bool(for_pictures))
    if for_pictures and entry.facts.get("is_listing"):
        files = list(chain(*sources.train, *sources.val))
        state = state_of_files(entry.folder, files, settings, may_lack=settings.skip_bad_records)
        entry, prompting = _entry(settings, sources, template := for_pictures(), picture_files=state)
        if fingerprint := entry.facts["pictures"]:
            pictures = template.encoder.pictures = Pictures(entry.folder, settings.max_image_pixels, fingerprint)
    # The key cannot know that --split chooses among the rows, nor what the pictures show.
    for found in filter(None, (entry.facts["marks"], entry.facts.get("pictures"))):
        entry = replace(entry, fingerprint=Checksum(f"{entry.fingerprint} {found}".encode()).hexdigest()[:16])
    train, val = (Samples.open(entry.folder, split) for split in ("train", "val"))
    prompting.persons = list(map(Persona.model_validate, entry.facts["persons"]))
    prompting.data_fingerprint = entry.fingerprint
    counts, lengths = Counts.model_validate(entry.facts["counts"]), Lengths.model_validate(entry.facts["lengths"])
    return PreparedDialogues(train, val, counts, lengths, prompting, entry, pictures)


def _entry(
    settings: DialogueDataSettings,
    split_files: SplitFiles,
    template: ChatTemplate | None,
    lists_pictures: bool = False,
    picture_files: str = "",
) -> tuple[Entry, Prompting]:
    sources, val_sources = split_files
    data, val_data = list(chain(*sources)), list(chain(*val_sources))
    holds_out = settings.val_ratio and not settings.val_data and not (val_data and all(val_sources))
    in_data = template.in_data if template else []
    prompting = Prompting.of(settings, in_data)
    purpose: Purpose = "pairs" if settings.on_pairs else "replies"
    # Stored runs know their data by this key, so a new setting may join it only where it is not at its default.
    unkeyed = {
        "target_speaker",
        "withholds_target",
        "withheld",
        "data_fingerprint",
        *_DECIDING_LATER,
        *_DECIDING_IF_SET,
    }
    if not settings.history_strategy:
        unkeyed.add("history")
    if not in_data:
        unkeyed.add("special_tokens")
    key: dict[str, Any] = {
        "data": [content_digest(path, settings.cache_dir) for path in data],
        "val_data": [content_digest(path, settings.cache_dir) for path in val_data],
        "split": [settings.val_ratio, settings.seed] if holds_out else None,
        "tokenizer": template and tokenizer_digest(template.tokenizer),
        "template": template and template.source,
        "prompting": prompting.model_dump(mode="json", exclude=unkeyed) | {"format_version": 1},
        "history": settings.max_history if settings.ablation.use_history else None,
        "settings": settings.model_dump(include=_DECIDING)
        | settings.model_dump(include=_DECIDING_IF_SET, exclude_defaults=True),
    }
    if settings.on_pairs:
        key["settings"]["objective"] = "dpo"  # the word that stored runs have for pairs
    if settings.on_pairs and settings.extractor == "auto":  # pairs have no use for it, so a run does not restore it
        key["settings"]["extractor"] = "continuation"
    if reply_tokens := settings.max_new_tokens if settings.draws_replies else 0:
        key["drawn"] = [reply_tokens, tools_as_json(settings.tools)]
    if settings.reader:
        key["reader"] = result_digest(settings.reader, "--reader")
    if settings.skip_bad_records and settings.reward_columns:  # a record is not bad for a field that they read
        key["for_rewards"] = settings.reward_columns
    if settings.data_weights:
        key["sources"] = [list(map(len, sources)), list(map(len, val_sources))]
    if picture_files and template and template.processor:
        key["processor"] = template.processor.digest

    def build(folder: Path) -> dict[str, Any]:
        with ExitStack() as files:
            renderer = Renderer(template, prompting, reply_tokens) if template else None
            stripped = renderer.stripped if renderer else None
            listing = PictureListing([*data, *val_data], folder, files) if lists_pictures else None
            writer = PictureWriter(settings, folder, files) if picture_files else listing
            corpus = DialogueCorpus(settings, sources, val_sources, folder, files, purpose, stripped, writer)
            if listing and listing.listing:
                return {"is_listing": True}
            if picture_files and not corpus.pictures:
                raise UserError(
                    "No picture of the data can be read, so --skip_bad_records would train on none. "
                    f"{corpus.counts.first_fault}"
                )
            if template and corpus.pictures:
                template.encoder.pictures = corpus.pictures
            builder = Builder(corpus, renderer)
            for split, of_split in (("train", sources), ("val", val_sources)):
                written = builder.write(split, SampleWriter(folder, split, files))
                if unusable := [paths for source, paths in enumerate(of_split) if paths and not written[source]]:
                    raise _nothing_usable(unusable[0], builder)
            if settings.reward_funcs or settings.draws_replies:
                builder.write_questions(folder)
        persons = [persona.model_dump(mode="json") for persona in builder.personas.values()]
        facts = {"counts": builder.counts.model_dump(), "lengths": builder.lengths.model_dump(), "persons": persons}
        return facts | {"marks": corpus.chosen_marks, "pictures": corpus.pictures and corpus.pictures.fingerprint}

    sizes = (settings.max_length, settings.max_samples)
    later = settings.model_dump(include=_DECIDING_LATER) | {"table": ROW.descr}
    if template:
        later |= {"tool_template": template.tool_source, "thinks": template.preamble.thinks}
    if settings.reward_funcs or settings.draws_replies:
        later |= {"stored_questions": [settings.eval_prompts, Item._fields], "for_rewards": settings.reward_columns}
    if lists_pictures or picture_files:
        later["pictures"] = [picture_files, settings.max_image_pixels] if picture_files else "listed"
    return cached(settings.cache_dir, data[0].stem, *sizes, key, build, later, rendering=RENDERING_VERSION), prompting


def _sources(settings: DialogueDataSettings) -> SplitFiles:
    """The files of each source. Without --data_weights, all are one. A source's own val split has its number."""
    by_file = {}
    if not has_splits(settings.data):  # then a split can only be one that records are marked for
        by_file = {"split": "all"} if names_splits(settings.split) else {}
        if names_splits(settings.val_split) and not settings.val_data:
            by_file["val_split"] = "none"
    train, val = sort_by_split(settings.model_copy(update=by_file))
    if not settings.data_weights:
        return SplitFiles([list(chain(*train))], [list(chain(*val))] if val else [])
    if [] in train:
        raise UserError(f"All of {settings.data[train.index([])]} is held out, which leaves nothing for its weight.")
    if val and not settings.val_data:
        named_val = set(chain(*val))
        val = [[file for file in record_files([entry]) if file in named_val] for entry in settings.data]
    return SplitFiles(train, val)


def _nothing_usable(paths: Sequence[Path], builder: Builder) -> UserError:
    files, counts, lengths = listed([str(path) for path in paths], 3), builder.counts, builder.lengths
    if not counts.dropped:
        return UserError(f"No usable sample in {files}: it holds no items.")
    reasons = ", ".join(f"{count} {reason}" for reason, count in counts.dropped.items())
    advice = [counts.first_fault, lengths.advice(), *(_ADVICE.get(reason) for reason in counts.dropped)]
    if counts.dropped["too_long"] and (most := builder.settings.max_prompt_length):
        advice.append(f"--max_prompt_length {most} must leave space for the system text and a turn.")
    return UserError(" ".join([f"No usable sample in {files}. Dropped: {reasons}.", *filter(None, advice)]))
