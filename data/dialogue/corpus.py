"""All items of a job, grouped into conversations and split. Their text stays on disk."""

import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import numpy as np
from numpy.typing import NDArray

from shardtune.configs.dialogue import Extractor
from shardtune.configs.errors import UserError, suggestion
from shardtune.configs.train import DialogueDataSettings
from shardtune.data.dialogue.counts import Counts
from shardtune.data.dialogue.extractors import Extracted, earlier_replies, extract, trained_turns
from shardtune.data.dialogue.formats.columns import read_renames
from shardtune.data.dialogue.formats.fields import folded_key
from shardtune.data.dialogue.formats.readers import Reader
from shardtune.data.dialogue.history import History, Timelines
from shardtune.data.dialogue.items import Item, Purpose, Spool, Turn
from shardtune.data.dialogue.split import (
    MARKS,
    Conversations,
    Numbers,
    exchanges,
    hold_out,
    marks_of_data,
    marks_of_val_data,
)
from shardtune.data.dialogue.tools import tools_as_json
from shardtune.data.io.files import without
from shardtune.data.io.progress import progress
from shardtune.data.pictures import marks as picture_marks
from shardtune.data.pictures.store import PictureListing, PictureWriter

_RECORDS_TO_TELL, _MOST_SPEAKERS = 8, 1000


class DialogueCorpus:
    def __init__(
        self,
        settings: DialogueDataSettings,
        data: Sequence[Sequence[Path]],
        val_data: Sequence[Sequence[Path]],
        folder: Path,
        files: ExitStack,
        purpose: Purpose = "replies",
        stripped: Callable[[Item], Item] | None = None,
        picture_writer: PictureWriter | PictureListing | None = None,
    ) -> None:
        """The data are the files of each source. Scratch files are made in `folder`, and go when `files` closes.

        To be answered, `val_data` is a test file, and `data` is its items' past. `stripped` takes a chat template off
        an item's text. For a run that draws its replies, each item is a prompt, and its own reply only a reference.
        Without a `picture_writer`, the model takes no pictures, and a record that has one is bad.
        """
        self.settings, self.counts, self.stripped = settings, Counts(), stripped
        self.picture_writer = picture_writer
        self.are_prompts = purpose == "replies" and settings.draws_replies
        self.tools = tools_as_json(settings.tools) if self.are_prompts else ""
        self.extractor: Extractor = "continuation" if purpose != "replies" or self.are_prompts else settings.extractor
        self.items = Spool[Item](files.enter_context(TemporaryFile(dir=folder)))  # noqa: SIM115
        self.marks = array("b")
        """Each item's split, as its place in MARKS."""
        self.chosen_marks: list[list[str]] = []
        """Those of the items to train on and to validate on, if a record is marked as held out."""
        self.speakers: set[str] = set()
        """Some who speak before --target_speaker first does."""
        self.timelines = Timelines() if settings.ablation.use_history else None
        grouping = Conversations(files.enter_context(TemporaryFile(dir=folder)))  # noqa: SIM115
        renames, is_test = read_renames(settings.columns, settings.ignore_fields, settings.reader), purpose == "answer"
        if settings.reward_funcs:
            renames.for_rewards = set(map(folded_key, settings.reward_columns))
        renames.reads_replies = not self.are_prompts

        def reader(purpose: Purpose) -> Reader:
            target, find = settings.target_speaker or "", picture_writer.find if picture_writer else None
            return Reader(renames, target, self.counts, self._skip_record, folder, purpose, find)

        self.reader = reader("history" if is_test else "answer" if self.are_prompts else purpose)
        sources = self._read_sources(data, grouping, usual_time=-math.inf if is_test else None)
        items_in_data = len(self.items)
        if is_test:  # the account is of the test file
            self.counts = Counts(first_fault=self.counts.first_fault)
            self.reader = reader(purpose)
        sources += self._read_sources(val_data, grouping, usual_time=math.inf if is_test else None)
        self.sources = np.asarray(sources)
        self.pictures = picture_writer.finish() if picture_writer else None
        self.reader.check_settings()
        if not is_test:
            self._check_target_speaker()

        self.conversations = grouping.numbers()
        self.counts.conversations = int(self.conversations.max(initial=-1)) + 1
        is_given = np.arange(len(self.items)) >= items_in_data
        is_train, is_val = (~is_given, is_given) if is_test else self._as_marked(is_given)
        self.is_left_out = ~(is_train | is_val)
        is_held = np.zeros_like(is_val) if settings.val_data or is_test else self._held_out(is_train, is_val)
        self.splits = {"train": np.flatnonzero(is_train & ~is_held), "val": np.flatnonzero(is_val | is_held)}
        if is_val.any() and not is_test:
            # The same data on both sides is asked for to see a model overfit.
            is_same_data = not self.chosen_marks and not without(chain(*data), chain(*val_data))
            self._keep_apart(np.flatnonzero(is_val), may_overlap=settings.allow_val_overlap or is_same_data)

    def skip(self, fault: UserError) -> None:
        """Count a bad record, if the settings allow that."""
        if not self.settings.skip_bad_records:
            raise UserError(f"{fault} (--skip_bad_records counts such records and goes on.)") from fault
        self.counts.dropped["bad_record"] += 1
        self.counts.first_fault = self.counts.first_fault or str(fault)

    def samples(self, split: str, dropped: Counter[str]) -> Iterator[Extracted]:
        return extract(
            self.extractor, self.items, self.splits[split], self.conversations, dropped, not self.are_prompts
        )

    def history(self, split: str) -> History | None:
        """No prompt shows a validation answer."""
        if self.timelines is None:
            return None
        rule, every = self.settings.history_rule(self.settings.seed), np.arange(len(self.items))
        leaks = self.settings.history_leaks and self.reader.purpose != "answer"
        shown = ~self.is_left_out if leaks else np.isin(every, self.splits["train"])
        members = self.splits["train"] if split == "train" else every
        return History(self.timelines, self.conversations, members, shown, lambda index: self.items[index].answer, rule)

    def _as_marked(self, is_given: NDArray[np.bool_]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Whether each item is to be trained on, and to be validated on. Those that are neither count as dropped."""
        marks = np.asarray(self.marks)

        def having(chosen: set[str]) -> NDArray[np.bool_]:
            return np.isin(marks, list(map(MARKS.index, chosen)))

        in_data, in_val_data = ({MARKS[mark] for mark in np.unique(marks[side])} for side in (~is_given, is_given))
        train, val = marks_of_data(in_data, self.settings)
        given = marks_of_val_data(in_val_data, self.settings)
        if (in_data | in_val_data) & {"val", "test"}:
            self.chosen_marks = [sorted(train), sorted(val), sorted(given)]
        is_train, is_val = ~is_given & having(train), np.where(is_given, having(given), having(val))
        # A file that is both --data and --val_data is read twice, so each of its rows is also dropped once.
        for number, mark in enumerate(MARKS):
            self._drop(np.flatnonzero(~is_train & ~is_val & (marks == number)).tolist(), f"marked_{mark or 'train'}")
        return is_train, is_val

    def _held_out(self, is_train: NDArray[np.bool_], is_val: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """For each item. Every source that names no validation split gives its share, so that each has a val/loss."""
        numbers, firsts = np.unique(self.conversations[is_train], return_index=True)
        sources, is_held = self.sources[is_train][firsts], np.zeros(self.counts.conversations, bool)
        for source in np.setdiff1d(sources, self.sources[is_val]):
            own = numbers[sources == source]
            is_held[own] = hold_out(len(own), self.settings.val_ratio, self.settings.seed)
        return np.asarray(is_train & is_held[self.conversations])

    def _keep_apart(self, val: Numbers, may_overlap: bool) -> None:
        """Leave out of training each item that holds a reply which its conversation is validated on.

        A shared conversation_id alone shows nothing, as each file may number its own from 0.
        """
        train, numbers = self.splits["train"], self.conversations
        in_both, scored = np.intersect1d(numbers[train], numbers[val]), set[int]()
        for index in map(int, val[np.isin(numbers[val], in_both)]):
            item = self.items[index]
            said = exchanges(self._as_compared(item), int(numbers[index]))
            scored.update(said[turn] for turn in trained_turns(item, self.extractor))
        leaks = [
            index
            for index in map(int, train[np.isin(numbers[train], in_both)])
            if not scored.isdisjoint(exchanges(self._as_compared(self.items[index]), int(numbers[index])))
        ]
        self.counts.conversations_in_both = len(np.unique(numbers[leaks]))
        if leaks and not may_overlap:
            self.splits["train"] = np.setdiff1d(train, leaks)
            self._drop(leaks, "in_validation")

    def _drop(self, indices: Iterable[int], reason: str) -> None:
        for index in indices:
            self.counts.dropped[reason] += 1 + len(earlier_replies(self.items[index], self.extractor))

    def _read_sources(
        self, sources: Sequence[Sequence[Path]], grouping: Conversations, usual_time: float | None
    ) -> "array[int]":
        """Gives the source of each item."""
        numbers = array("i")
        for number, paths in enumerate(sources):
            before = len(self.items)
            self._read(paths, grouping, number, usual_time)
            numbers.extend([number] * (len(self.items) - before))
        return numbers

    def _skip_record(self, fault: UserError) -> None:
        self.skip(fault)
        self.counts.items += 1

    def _read(self, paths: Sequence[Path], grouping: Conversations, source: int, usual_time: float | None) -> None:
        counts = self.counts
        with progress("reading", unit=" items") as bar:
            for read in self.reader.items(paths):
                try:
                    item = self._checked(read)
                    if self.timelines:
                        self.timelines.add(item, usual_time)
                except UserError as fault:
                    self.skip(fault)
                    counts.items += 1
                    continue
                self.marks.append(MARKS.index(item.split))
                self.items.add(item)
                grouping.add(self._as_compared(item), source)
                counts.items += 1
                counts.tokenised += bool(item.tokenised)
                counts.derived += len(earlier_replies(item, self.extractor))
                counts.derivable += 0 if self.are_prompts else len(earlier_replies(item, "expanded"))
                counts.items_without_target += not item.target_known
                counts.target_turns += _target_turns(item)
                counts.targets_by.update([item.basis] if item.basis in ("order", "alternation") else [])
                counts.empty_prompts += _has_empty_prompt(item)
                if item.tail and self.reader.purpose != "answer":
                    counts.truncated["after_last_reply"] += 1
                if self.settings.target_speaker and not counts.target_turns and len(self.speakers) < _MOST_SPEAKERS:
                    self.speakers.update(turn.speaker for turn in item.context if turn.role == "user")
                bar.update()

    def _checked(self, item: Item) -> Item:
        if item.pictures and self.picture_writer:
            marks = [
                picture_marks.mark(self.picture_writer.add(picture, self.counts.items)) for picture in item.pictures
            ]
            item = item.with_texts(partial(picture_marks.MARK.sub, lambda found: marks[int(found[1])]))._replace(
                pictures=()
            )
        if not item.tokenised:
            item = self.stripped(item) if self.stripped else item
            return self._as_prompt(item) if self.are_prompts else item
        if self.reader.purpose == "answer":
            raise UserError(
                f"{item.place} holds token ids, which can be trained on and scored, but not answered. "
                "If it has its text too, give --ignore_fields input_ids."
            )
        return item

    def _as_prompt(self, item: Item) -> Item:
        """A record that lists tools of its own is shown those."""
        item = item.to_its_end()
        if item.prefix and self.tools:
            raise UserError(f"{item.place} gives the start of its reply, after which no call of --tools is read.")
        reference = item.reply._replace(weight=1.0) if item.reply.trained else Turn("assistant", "")
        return item._replace(reply=reference, person=item.person._replace(tools=item.person.tools or self.tools))

    def _as_compared(self, item: Item) -> Item:
        """Equal prompts belong to one split, whatever their references."""
        return item._replace(reply=Turn("assistant", "")) if self.are_prompts else item

    def _check_target_speaker(self) -> None:
        """A target may well speak in no context. But under a misspelt name, their turns would count as another's."""
        name = self.settings.target_speaker
        if name and not self.counts.target_turns and (nearest := suggestion(name, self.speakers)):
            raise UserError(
                f"--target_speaker {name} speaks in no context.{nearest} If not, give the items a target_speaker field."
            )


def is_tokenised(settings: DialogueDataSettings, paths: Iterable[Path]) -> bool:
    """Whether each file begins with a record of token ids. Bad records are left to whoever reads them all."""
    renames = read_renames(settings.columns, settings.ignore_fields, settings.reader)
    purpose: Purpose = "pairs" if settings.on_pairs else "replies"
    with suppress(UserError), TemporaryDirectory() as folder:
        reader = Reader(renames, settings.target_speaker or "", Counts(), lambda fault: None, Path(folder), purpose)
        firsts = (next(reader.items([path], _RECORDS_TO_TELL), None) for path in paths)
        return all(item and item.tokenised for item in firsts)
    return False


def _target_turns(item: Item) -> int:
    """The turns that show that --target_speaker is spelled right."""
    return item.basis == "name" if item.from_messages else sum(turn.role == "assistant" for turn in item.context)


def _has_empty_prompt(item: Item) -> bool:
    """Whether a reply answers a blank turn, with nothing said since the reply before."""
    asked = list(takewhile(lambda turn: turn.role == "user", reversed(item.context)))
    return item.from_messages and not item.reply.is_blank and bool(asked) and all(turn.is_blank for turn in asked)
