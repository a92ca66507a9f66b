"""Files -> items, with an account of what is left out. A large file's records are read on all cores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Literal

from shardtune.configs.errors import UserError, listed
from shardtune.data.dialogue.counts import Counts
from shardtune.data.dialogue.formats.fields import NO_FIELD, WAYS, BadFieldError, Fields, Renames, as_json, shown
from shardtune.data.dialogue.formats.layouts import Format, dialogue_records, format_of, log_field
from shardtune.data.dialogue.formats.logs import holds_messages, is_transcript
from shardtune.data.dialogue.formats.messages import is_labelled_false, read_conversation, stated_weight, verdict
from shardtune.data.dialogue.formats.people import COLLECTIONS, read_item, read_person
from shardtune.data.dialogue.formats.pictures import picture_field, with_pictures
from shardtune.data.dialogue.formats.prompts import MARKS, read_completion, read_messages, read_preference
from shardtune.data.dialogue.formats.reply_trees import ReplyTree, nested_tree, read_tree, root_of
from shardtune.data.dialogue.formats.spellings import ANSWER, CHOSEN, CONVERSATION_ID, PARENT_ID
from shardtune.data.dialogue.formats.turn_rows import TurnRows, grouping_field
from shardtune.data.dialogue.formats.unread import check_unread
from shardtune.data.dialogue.formats.user_reader import first_records, load_reader, standard_records
from shardtune.data.dialogue.items import Anchor, Dropped, Item, Person, Purpose
from shardtune.data.dialogue.tokenised import BadIdsError, read_tokenised
from shardtune.data.io.records import OnBad, Record, batches, without_padding
from shardtune.data.io.workers import map_forked
from shardtune.data.pictures.decoding import BadPictureError
from shardtune.data.pictures.store import Picture, Source
from shardtune.data.storage.free_memory import usable_cores

Found = Item | Dropped | UserError | Record | set[str] | Literal["preference"]
"""Or a record that is a single turn; the fields of one that carry text and are not used; or that it was a pair."""
_MOST_NAMES = 20


class Reader:
    def __init__(
        self,
        renames: Renames,
        target: str,
        counts: Counts,
        on_bad: OnBad,
        folder: Path,
        purpose: Purpose = "replies",
        find_picture: Callable[[Source, Path, str], Picture] | None = None,
    ) -> None:
        """The items that it yields are for the caller to count. Scratch files are made in `folder`."""
        self.renames, self.target_speaker, self.purpose = renames, target.strip(), purpose
        self.counts, self.on_bad, self.folder = counts, on_bad, folder
        self.standard, self.has_classes = load_reader(renames), cache(self._has_classes)
        self.find_picture = find_picture
        """It is given the data file and the record's place. None for a model that takes no pictures."""
        self.paths: Sequence[Path] = ()
        self.path = Path()
        """The file that is being read."""
        self.others: dict[str, None] = {}
        """Some who speak where the target does not."""

    def items(self, paths: Sequence[Path], most_records: int | None = None) -> Iterator[Item]:
        self.paths = paths
        with TemporaryFile(dir=self.folder) as scratch:
            rows = TurnRows(scratch, self.renames, self.counts)
            for number, self.path in enumerate(paths):
                records = islice(dialogue_records(self.path, self.renames, self.on_bad), most_records)
                for _, (found, met) in map_forked(self._read_batch, batches(records), usable_cores()):
                    self.renames.met |= met
                    yield from self._counted(found, rows, number)
                if not rows.has_ids or number == len(paths) - 1:
                    yield from self._counted(self._read_rows(rows), rows, number)
                    rows = TurnRows(scratch, self.renames, self.counts)

    def check_settings(self) -> None:
        """Once all is read: a name that never came up is misspelt."""
        optional = {"continuation", *ANSWER} if self.purpose == "answer" else set()
        for ours in sorted(self.renames.keys() - self.renames.met - optional):
            if self.renames[ours] != NO_FIELD:
                raise UserError(f"--columns {ours}={self.renames[ours]}: no record has a field {self.renames[ours]}.")
        if self.others and self.counts.dropped.total() == self.counts.items:
            speakers = listed(list(self.others), 8)
            raise UserError(f"--target_speaker {self.target_speaker} never speaks. The speakers are: {speakers}.")

    def _read_batch(self, records: Sequence[Record]) -> tuple[list[Found], set[str]]:
        """A worker's task, so it counts nothing. It also gives the names of --columns that have come up."""
        return [each for record in records for each in _or_fault(record.place, self._read(record))], self.renames.met

    def _read(self, written: Record) -> Iterator[Found]:
        if not (standard := self.standard(written)):
            yield "dropped_by_reader"
        for record in standard:
            yield from _or_fault(record.place, self._read_standard(record))

    def _read_standard(self, whole: Record) -> Iterator[Found]:
        is_bare = isinstance(whole.value, list) or (isinstance(whole.value, str) and is_transcript(whole.value))
        record, place = Fields({"messages": whole.value} if is_bare else whole.value, "", self.renames), whole.place
        match found := format_of(record):
            case None:
                lacks = "a prompt" if record.find(*ANSWER) else "a conversation, or a prompt and its completion"
                ways = WAYS.format("prompt=question completion=answer")
                raise BadFieldError(f"no known format has the keys {record.listed()}. It lacks {lacks}. {ways}.")
            case "turn":
                yield whole
            case "person":
                yield from self._read_person(record, place)
            case "tree":
                yield from self._read_tree(record, nested_tree(root_of(record) or record), place)
            case "preference":
                sides = read_preference(record, self.target_speaker, self.purpose == "pairs")
                yield from [*self._checked(sides, [record], place), "preference"]
            case _ if self.purpose == "pairs" or not self._is_unwanted(record):
                yield from self._checked([self._item(record, found)], [record], place)
            case _ if self.purpose == "answer":
                item = self._item(record, found)
                item = item._replace(reply=item.reply._replace(weight=0.0), unwanted=1)
                yield from self._checked([item], [record], place)
            case _:
                yield "labelled_false"

    def _item(self, record: Fields, found: Format, person: Person | None = None) -> Item:
        if found == "tokenised":  # its reader checks its fields
            record.read.update(record.values)
            return read_tokenised(record.values, self.purpose == "pairs")
        if found == "log":
            return read_messages(record, log_field(record) or "", self.target_speaker)
        replies = ("continuation",) if found == "item" else ANSWER
        if self.purpose in ("answer", "history") and not record.find(*replies):
            record.values[replies[0]] = None
        if found == "item":
            return read_item(record, person or read_person(record), self.target_speaker)
        return read_completion(record, found == "instruction")

    def _read_person(self, record: Fields, place: str) -> Iterator[Found]:
        def read(raw: Any, path: str) -> Iterator[Found]:
            item = self._item(fields := Fields(raw, path, self.renames), "item", person)
            item = item._replace(anchor=Anchor(path=path), weight=stated_weight(record), split=record.split())
            yield from self._checked([item], [fields], place)

        person = read_person(record)
        person = person._replace(key=person.key or place)
        for collection in record.object("task").objects(COLLECTIONS):
            for index, raw in enumerate(collection.members(collection.require("data"))):
                yield from _or_fault(place, read(raw, f"{collection.path}.data[{index}]"))  # the others are kept

    def _read_rows(self, rows: TurnRows) -> Iterator[Found]:
        def read(turns: list[Fields]) -> Iterator[Found]:
            item = read_conversation(turns[0], turns, self.target_speaker)
            yield from self._checked([item._replace(anchor=Anchor(turns[-1].place))], turns, turns[0].place)

        for turns in rows.conversations():
            self.counts.files_as_conversations += not turns[0].find(*CONVERSATION_ID)
            yield from _or_fault(f"the conversation that begins at {turns[0].place}", read(turns))
        for tree in rows.trees():
            root = next(iter(tree))
            yield from _or_fault(f"the tree that begins at {root.place}", self._read_tree(root, tree, root.place))

    def _read_tree(self, record: Fields, tree: ReplyTree, place: str) -> Iterator[Found]:
        found = read_tree(record, tree, self.target_speaker, self.purpose)
        yield from self._checked(found, [record, *tree], place, record.label(record.find(*CONVERSATION_ID)) or place)

    def _checked(
        self, found: Iterable[Item | Dropped], sources: Sequence[Fields], place: str, tree_id: str = ""
    ) -> list[Found]:
        """What was `found` in `sources`, of which the first has the fields of the whole."""
        read = [_placed(each, sources[0], place, tree_id) if isinstance(each, Item) else each for each in found]
        if self.purpose == "pairs":
            read = ["no_pair" if isinstance(each, Item) and each.rival is None else each for each in read]
        name, find = picture_field(sources[0]), partial(self._picture, place) if self.find_picture else None
        read = [with_pictures(each, sources[0], name, find) if isinstance(each, Item) else each for each in read]
        items = [each for each in read if isinstance(each, Item)]
        return [*read, unused] if items and (unused := check_unread(sources, items)) else [*read]

    def _picture(self, place: str, source: Source) -> Picture:
        """A conversation of single turns is read once all its files are, and its paths start at the first."""
        assert self.find_picture
        file = next((path for path in chain([self.path], self.paths) if place.startswith(f"{path},")), self.path)
        return self.find_picture(source, file, place)

    def _is_unwanted(self, record: Fields) -> bool:
        """Here `chosen` can only be a mark."""
        is_unchosen = record.find(*CHOSEN) == "chosen" and MARKS.get(record.label("chosen").lower()) is False
        return is_labelled_false(record) or is_unchosen or (verdict(record) == "0" and not self.has_classes(self.path))

    def _has_classes(self, path: Path) -> bool:
        """Whether the file's labels are more than yes and no, so that 0 is one class among others."""
        values = (record.value for record in standard_records(path, self.renames))
        labels = (verdict(Fields(value, "", self.renames)) for value in values if isinstance(value, dict))
        return any(label not in ("", "0", "1", "false", "true") for label in labels)

    def _counted(self, found: Iterable[Found], rows: TurnRows, file: int) -> Iterator[Item]:
        for each in found:
            if isinstance(each, UserError):
                self.on_bad(each)
            elif isinstance(each, Record):
                self._add_row(each, rows, file)
            elif isinstance(each, set):
                noted = self.counts.unused_fields
                noted.update(name for name in sorted(each) if name in noted or len(noted) < _MOST_NAMES)
            elif each == "preference":
                self.counts.preference_pairs += 1
            elif isinstance(each, str):
                self._drop(each)
            elif each.basis == "absent" and self.purpose != "answer":
                speakers = dict.fromkeys(turn.speaker for turn in each.context if turn.speaker)
                self.others = dict.fromkeys(islice(self.others | speakers, _MOST_NAMES))
                self._drop("target_never_speaks")
            elif each.unwanted and self.purpose == "replies":
                self._drop("labelled_false", each.unwanted)
                yield from () if each.reply.is_blank else (each,)
            else:
                yield each

    def _drop(self, reason: str, count: int = 1) -> None:
        self.counts.items += count
        self.counts.dropped[reason] += count

    def _add_row(self, record: Record, rows: TurnRows, file: int) -> None:
        try:
            row = Fields(record.value, "", self.renames)
            if not rows.files or rows.files[-1] != file:
                self._check_grouping(row)
            rows.add(record, row, file)
            self.counts.turn_rows += 1
        except BadFieldError as fault:
            self.on_bad(UserError(f"{record.place}: {fault}"))

    def _check_grouping(self, row: Fields) -> None:
        """A file whose rows name no conversation is one, unless a field seems to tell several apart."""
        if "conversation_id" in self.renames or row.find(*CONVERSATION_ID) or row.find(*PARENT_ID):
            return
        rows = first_records(self.path, self.renames)
        name = grouping_field(rows, {*self.renames.values(), *self.renames.ignored})
        if name and not any(each.find(*PARENT_ID) for each in rows):
            raise UserError(
                f'{self.path} has one turn a row, with the keys {row.listed()}, and "{name}" seems to tell its '
                f"conversations apart. Add --columns conversation_id={name}, or conversation_id=none if all are one."
            )


def _or_fault(place: str, found: Iterator[Found]) -> Iterator[Found]:
    try:
        yield from found
    except (BadFieldError, BadIdsError, BadPictureError) as fault:
        yield UserError(f"{place}: {fault}")


def _placed(item: Item, fields: Fields, place: str, tree_id: str) -> Item:
    """`item` with the fields that every format may have."""
    key = item.person.key or fields.label(fields.filled("user_hash", "user_id"))
    variables = without_padding(fields.nested("chat_template_kwargs")) or {}
    if not isinstance(variables, dict):
        raise fields.fault("chat_template_kwargs", f"must be an object, but is {shown(variables)}")
    return item._replace(
        person=item.person._replace(key=key, template_kwargs=as_json(variables) if variables else ""),
        conversation_id=tree_id or fields.label("conversation_id"),
        split=fields.split() or item.split,
        timestamp=fields.label("timestamp"),
        weight=item.weight * stated_weight(fields),
        place=place,
        anchor=Anchor(item.anchor.record or place, item.anchor.path),
        columns="" if fields.renames.for_rewards is None else _columns(fields),
    )


def _columns(fields: Fields) -> str:
    """What TRL would hand to a reward function, under the file's own names."""
    others = {str(name): value for name, value in fields.written.items() if name not in ("prompt", "completion")}
    prompt = fields.values.get("prompt") if "prompt" in fields.read else None
    is_text = isinstance(prompt, str) and not holds_messages(fields, "prompt")
    return as_json(others | {"prompt": prompt} if is_text else others)
