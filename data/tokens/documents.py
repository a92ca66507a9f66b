"""Text files and records -> documents."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from pydantic import BaseModel

from shardtune.configs.errors import UserError, suggestion
from shardtune.configs.text import PastLimit, open_text
from shardtune.data.io.files import expand, named, split_of
from shardtune.data.io.records import DIALOGUE_FIELDS, OnBad, Record, kind_of, read_records
from shardtune.data.tokens.manifest import is_manifest
from shardtune.data.tokens.shards import is_shard

log = logging.getLogger(__name__)

Document = Iterable[str]
"""A document's text in blocks, because one file may be larger than memory."""

_BLOCK_CHARS = 1 << 16
_MAX_BLANK_CHARS = 1 << 22
_RECORDS_TO_RECOGNISE = 10
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw")
_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
_NOTES = re.compile(r"(readme|licen[cs]e|notice)\.\w+|source\.md|dataset_infos?\.json", re.I)
_TARGET_FIELDS = {"labels", "loss_mask", "completion_mask", "assistant_masks", "assistant_mask"}
_SECTIONS = {"Instruction": ("instruction",), "Context": ("context", "input"), "Response": ("response", "output")}


class BadRecords(BaseModel):
    """Counts the records that cannot be read, or refuses the first."""

    skips: bool
    count: int = 0
    first: str = ""

    def add(self, fault: UserError) -> None:
        if not self.skips:
            raise UserError(f"{fault} (--skip_bad_records counts such records and goes on.)") from fault
        self.count += 1
        self.first = self.first or str(fault)

    @property
    def dropped(self) -> dict[str, int]:
        return {"bad_record": self.count} if self.count else {}

    @property
    def note(self) -> str:
        return f"The first bad record: {self.first}" if self.first else ""


class SplitFields:
    """Finds records for training among those whose field "split" says validation or test. Text is split by file."""

    def __init__(self, may_mix: bool) -> None:
        self.may_mix = may_mix
        self._first: dict[bool, str] = {}
        """The place of the first record that is held out, and of the first that is not."""

    def watch(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            fields = record.value if isinstance(record.value, dict) else {}
            word = fields.get("split") or fields.get("Split") or fields.get("SPLIT")
            if (is_held_out := isinstance(word, str) and _is_held_out(word.strip())) not in self._first:
                self._first[is_held_out] = str(record.place)
                self.check(self.mixed_at)
            yield record

    @property
    def mixed_at(self) -> str:
        return self._first[True] if len(self._first) > 1 else ""

    def check(self, mixed_at: str) -> None:
        if mixed_at and not self.may_mix:
            raise UserError(
                f'{mixed_at} is held out by its field "split", among records for training. Put each split in a file '
                "of its own, such as train.jsonl and test.jsonl, or take all records with --split all."
            )


def text_files(paths: Sequence[Path]) -> list[Path]:
    """The files to read. Those of a folder that are not data are left out, and the log says so."""
    files = []
    for path in paths:
        found = expand([path])
        data = list(filter(_is_data, found)) if path.is_dir() else found
        if not data:
            raise UserError(
                f"The folder {path} holds no token shards, no text ({' '.join(_TEXT_SUFFIXES)}) and no records "
                f"({' '.join(_RECORD_SUFFIXES)}). To read other files as text, name them with a pattern."
            )
        if shard := next(filter(is_shard, data), None):
            raise UserError(f"{shard} is a token shard, where text was expected. Give either shards or text.")
        if others := sorted(set(found) - set(data)):
            log.info("Left out of %s as not data: %s.", path, named([file.name for file in others]))
        files += data
    return files


def holds_plain_text(path: Path, text_field: str | None) -> bool:
    """Whether a file, folder or pattern is text and not dialogue, by the first record in it that shows which."""
    files = [file for file in expand([path]) if _is_data(file) or not path.is_dir()]
    file = next(filter(holds_records, files), files[0] if files else None)
    if file is None:
        return False
    if not holds_records(file):
        with open_text(file) as text:  # a table of dialogues may be named .txt
            header = [name.strip(' \n"').lower() for name in re.split(r"[,;\t|]", text.readline(1000))]
        is_table = not set(header).isdisjoint({*DIALOGUE_FIELDS, "input_ids"})
        return len(header) < 2 or not is_table or any(" " in name for name in header)
    with suppress(UserError):  # whichever task takes the file will say what is wrong with it
        for record in islice(read_records(file, on_bad=lambda fault: None), _RECORDS_TO_RECOGNISE):
            names = {str(name).lower() for name in record.value} if isinstance(record.value, dict) else set()
            if not text_field and "input_ids" in names and not names.isdisjoint(_TARGET_FIELDS):
                return False
            if (text_field or "text").lower() in names or not names.isdisjoint(DIALOGUE_FIELDS):
                return text_field.lower() in names if text_field else names.isdisjoint(DIALOGUE_FIELDS)
    return False


def holds_records(path: Path) -> bool:
    return _suffix(path) in _RECORD_SUFFIXES or _is_parquet(path) or _opens_with_object(path)


def read_documents(
    path: Path, text_field: str | None, on_bad: OnBad, splits: SplitFields | None = None
) -> Iterator[Document]:
    """Each record is a document, and so is a whole text file."""
    if holds_records(path):
        records = read_records(path, on_bad=on_bad)
        yield from documents_of(splits.watch(records) if splits else records, text_field, on_bad)
    else:
        yield _blocks(path)


def documents_of(records: Iterable[Record], text_field: str | None, on_bad: OnBad) -> Iterator[Document]:
    for record in records:
        try:
            text = _text_of(record, text_field)
        except UserError as fault:
            on_bad(fault)
        else:
            yield [text]


def text_columns(columns: list[str], text_field: str | None) -> list[str]:
    """Those that a record's text is taken from. If there are none, all, for the refusal to list."""
    own = [name for name in columns if name.lower() == (text_field or "text").lower()]
    sections = [name for name in columns if any(name in names for names in _SECTIONS.values())]
    return own or (sections if not text_field and _is_instruction(columns) else columns)


@lru_cache
def _is_held_out(split: str) -> bool:
    return split.isalpha() and split_of(Path(split)) in ("val", "test")


def _suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name.lower())).suffix


def _is_data(path: Path) -> bool:
    is_about_data = _NOTES.fullmatch(path.name) or is_manifest(path)
    return _suffix(path) in _TEXT_SUFFIXES + _RECORD_SUFFIXES and not is_about_data


def _is_parquet(path: Path) -> bool:
    with suppress(UserError):  # what is neither that nor text is refused when it is read
        return kind_of(path) == "parquet"
    return False


def _opens_with_object(path: Path) -> bool:
    """JSON Lines are often saved as .txt."""
    with suppress(UserError), open_text(path) as file:
        if "".join(file.read(64).split()).startswith(('{"', '[{"')):
            return next(read_records(path), None) is not None
    return False


def _blocks(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        blank = 0
        while block := file.read(_BLOCK_CHARS):
            if (blank := blank + len(block) if block.isspace() else 0) > _MAX_BLANK_CHARS:
                raise PastLimit(f"it has a run of over {_MAX_BLANK_CHARS:,} blank characters")
            if "\0" in block and block.count("\0") > max(4, len(block) // 100):
                raise UserError(f"{path} is not text: it is full of zero bytes. Leave it out.")
            yield block


def _text_of(record: Record, text_field: str | None) -> str:
    fields = record.value
    if isinstance(fields, str):
        return fields
    if not isinstance(fields, dict):
        raise UserError(f"{record.place}: a record must be a string or an object with a text field.")
    if (wanted := text_field or "text") in fields:
        return _string(record, wanted)
    if name := next((name for name in fields if str(name).lower() == wanted.lower()), None):  # a column headed Text
        return _string(record, name)
    if not text_field and _is_instruction(fields):
        return _instruction_text(record)
    raise UserError(
        f'{record.place} has no field "{wanted}", only {", ".join(map(str, fields))[:200] or "none"}. '
        f"Name the one with the text in --text_field.{suggestion(wanted, map(str, fields))}"
    )


def _is_instruction(names: Collection[str]) -> bool:
    return "instruction" in names and any(name in names for name in _SECTIONS["Response"])


def _instruction_text(record: Record) -> str:
    sections = {
        heading: next((text for name in names if (text := _string(record, name)).strip()), "")
        for heading, names in _SECTIONS.items()
    }
    if not sections["Response"]:
        return ""
    return "\n\n".join(f"### {heading}:\n{text}" for heading, text in sections.items() if text)


def _string(record: Record, name: str) -> str:
    value = record.value.get(name)
    if value is None or isinstance(value, str):
        return value or ""
    if type(value) in (int, float):  # what a spreadsheet makes of "42", and pandas of an empty cell
        return "" if value != value else str(value)
    raise UserError(f'{record.place}: "{name}" must be a string, not a {type(value).__name__}.')
