"""Records -> items, with an account of what is left out."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile

from shardtune.configs.errors import UserError, listed
from shardtune.data.dialogue.counts import Counts
from shardtune.data.dialogue.formats.columns import check_grouping
from shardtune.data.dialogue.formats.fields import NO_FIELD, BadFieldError, Fields, Renames, as_json, shown
from shardtune.data.dialogue.formats.instructions import read_completion, read_instruction
from shardtune.data.dialogue.formats.layouts import Format, as_fields, dialogue_records, format_of, log_field
from shardtune.data.dialogue.formats.logs import read_log
from shardtune.data.dialogue.formats.messages import read_conversation
from shardtune.data.dialogue.formats.people import COLLECTIONS, read_item, read_person
from shardtune.data.dialogue.formats.preferences import read_preference, verdict
from shardtune.data.dialogue.formats.reply_trees import ReplyTree, nested_tree, read_tree, root_of
from shardtune.data.dialogue.formats.spellings import CONVERSATION_ID
from shardtune.data.dialogue.formats.turn_rows import TurnRows
from shardtune.data.dialogue.formats.unused import unused_fields
from shardtune.data.dialogue.items import Dropped, Item
from shardtune.data.io.records import OnBad, without_padding

_MOST_NAMES = 20


class Reader:
    def __init__(self, renames: Renames, target_speaker: str, counts: Counts, on_bad: OnBad, folder: Path) -> None:
        """The items that it yields are for the caller to count. Scratch files are made in `folder`."""
        self.renames, self.target_speaker = renames, target_speaker.strip()
        self.counts, self.on_bad, self.folder = counts, on_bad, folder
        self.path = Path()
        """The file that is being read."""
        self.others: dict[str, None] = {}
        """Some who speak where the target does not."""
        self._has_classes = lru_cache(maxsize=1)(self._find_classes)

    def items(self, paths: Sequence[Path], most_records: int | None = None) -> Iterator[Item]:
        with TemporaryFile(dir=self.folder) as scratch:
            rows = TurnRows(scratch, self.renames, self.counts)
            for number, self.path in enumerate(paths):
                is_first_row = True
                for record in islice(dialogue_records(self.path, self.renames, self.on_bad), most_records):
                    with self._blaming(record.place):
                        fields = as_fields(record.value, self.renames)
                        if (found := format_of(fields)) != "turn":
                            yield from self._items_of(fields, found, record.place)
                            continue
                        if is_first_row:
                            check_grouping(self.path, fields, self.renames)
                        rows.add(record, fields, number)
                        self.counts.turn_rows += 1
                        is_first_row = False
                if not rows.has_ids or number == len(paths) - 1:
                    yield from self._items_of_rows(rows)
                    rows = TurnRows(scratch, self.renames, self.counts)

    def check_settings(self) -> None:
        """Once all is read: a name that never came up is misspelt."""
        for ours in sorted(self.renames.keys() - self.renames.met):
            if self.renames[ours] != NO_FIELD:
                raise UserError(f"--columns {ours}={self.renames[ours]}: no record has a field {self.renames[ours]}.")
        if self.others and self.counts.dropped.total() == self.counts.items:
            speakers = listed(list(self.others), 8)
            raise UserError(f"--target_speaker {self.target_speaker} never speaks. The speakers are: {speakers}.")

    @contextmanager
    def _blaming(self, place: str) -> Iterator[None]:
        try:
            yield
        except BadFieldError as fault:
            self.on_bad(UserError(f"{place}: {fault}"))

    def _items_of(self, record: Fields, found: Format | None, place: str) -> Iterator[Item]:
        if found == "person":
            yield from self._items_of_person(record, place)
        elif found == "tree":
            root = root_of(record) or record
            yield from self._items_of_tree(record, nested_tree(root), place)
        elif found and found != "preference" and self._is_unwanted(record):
            yield from self._kept(["labelled_false"], [record], place)
        else:
            yield from self._kept([self._item(record, found)], [record], place)

    def _item(self, record: Fields, found: Format | None) -> Item:
        match found:
            case "item":
                return read_item(record, read_person(record), self.target_speaker)
            case "log":
                return read_conversation(record, read_log(record, log_field(record) or ""), self.target_speaker)
            case "instruction":
                return read_instruction(record)
            case "completion":
                return read_completion(record)
            case "preference":
                item = read_preference(record, self.target_speaker)
                self.counts.preference_pairs += 1
                return item
        raise BadFieldError(f"no known format has the keys {record.listed()}.")

    def _items_of_person(self, record: Fields, place: str) -> Iterator[Item]:
        person = read_person(record)
        person = person._replace(key=person.key or place)
        for collection in record.object("task").objects(COLLECTIONS):
            for index, raw in enumerate(collection.members(collection.require("data"))):
                with self._blaming(place):  # a bad item does not cost the person's others
                    item = Fields(raw, f"{collection.path}.data[{index}]", self.renames)
                    yield from self._kept([read_item(item, person, self.target_speaker)], [item], place)

    def _items_of_tree(self, record: Fields, tree: ReplyTree, place: str) -> Iterator[Item]:
        for item in self._kept(read_tree(record, tree, self.target_speaker), [record, *tree], place):
            yield item._replace(conversation_id=record.label(record.find(*CONVERSATION_ID)) or place)

    def _items_of_rows(self, rows: TurnRows) -> Iterator[Item]:
        for conversation in rows.conversations():
            first, turns = conversation[0], [row.fields for row in conversation]
            self.counts.files_as_conversations += not first.fields.find(*CONVERSATION_ID)
            with self._blaming(f"the conversation that begins at {first.place}"):
                yield from self._kept([read_conversation(first.fields, turns, self.target_speaker)], turns, first.place)
        for root, tree in rows.trees():
            with self._blaming(f"the tree that begins at {root.place}"):
                yield from self._items_of_tree(root.fields, tree, root.place)

    def _kept(self, found: Iterable[Item | Dropped], sources: Sequence[Fields], place: str) -> Iterator[Item]:
        """What was `found` in `sources`, of which the first has the fields of the whole."""
        said: set[str] = set()
        for item in found:
            if isinstance(item, Item) and item.basis != "absent":
                said.update(turn.text.strip() for turn in (*item.context, item.reply))
                yield _placed(item, sources[0], place)
                continue
            if isinstance(item, Item) and len(self.others) < _MOST_NAMES:
                self.others |= dict.fromkeys(turn.speaker for turn in item.context if turn.speaker)
            self.counts.items += 1
            self.counts.dropped["target_never_speaks" if isinstance(item, Item) else item] += 1
        unused = self.counts.unused_fields
        for name in sorted(unused_fields(sources, said)) if said else ():
            if name in unused or len(unused) < _MOST_NAMES:
                unused[name] += 1

    def _is_unwanted(self, record: Fields) -> bool:
        label = verdict(record)
        return label == "false" or (label == "0" and not self._has_classes(self.path))

    def _find_classes(self, path: Path) -> bool:
        """Whether the file's labels are more than yes and no, so that 0 is one class among others."""
        values = (record.value for record in dialogue_records(path, self.renames, lambda fault: None))
        labels = (verdict(Fields(value, "", self.renames)) for value in values if isinstance(value, dict))
        return any(label not in ("", "0", "1", "false", "true") for label in labels)


def _placed(item: Item, fields: Fields, place: str) -> Item:
    """`item` with the fields that every format may have."""
    key = item.person.key or fields.label(fields.filled("user_hash", "user_id"))
    variables = fields.nested("chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise fields.fault("chat_template_kwargs", f"must be an object, but is {shown(variables)}")
    return item._replace(
        person=item.person._replace(key=key, template_kwargs=as_json(variables) if without_padding(variables) else ""),
        conversation_id=fields.label("conversation_id"),
        timestamp=fields.label("timestamp"),
        place=place,
    )
