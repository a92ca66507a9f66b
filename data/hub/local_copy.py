"""Data that is not yet local files, written to the cache: the splits of a data set, or records in memory."""

import glob
import hashlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, NamedTuple, Self

from huggingface_hub import snapshot_download, try_to_load_from_cache

from shardtune.configs.data import CacheSettings, DataSettings
from shardtune.configs.errors import UserError
from shardtune.configs.hub import HubData
from shardtune.data.hub.data_set import Content, DataSet, chosen_split, names_in, opening, rows_in, undecoded, unpadded
from shardtune.data.hub.origins import note_origin
from shardtune.data.io.files import expand, is_picture, without
from shardtune.data.io.progress import progress
from shardtune.data.io.records import DIALOGUE_FIELDS, PICTURE_FIELDS, as_plain, read_records
from shardtune.data.storage.cache import Entry, cached, content_digest

_ROWS = "rows.jsonl"
_READING_VERSION = 3

_DATA = ("data", "val_data", "history_data", "train_dataset", "eval_dataset")
_FOLDER = "records"
"""A folder of their own, away from the cache entry's manifest."""


class Use(NamedTuple):
    """What the settings say of a data set's columns."""

    ignored: tuple[str, ...] = ()
    is_dialogue: bool | None = None
    """None where its columns decide: one with a `text` and no sign of a dialogue is raw text."""
    asked_for: tuple[str, ...] | None = ()
    """The fields that --columns names. None under --reader, which may read any."""

    @classmethod
    def of(cls, settings: DataSettings) -> Self:
        given = settings.model_dump(include={"task", "text_field", "columns", "reader", "ignore_fields"})
        is_dialogue = given.get("task") == "dialogue" or bool(given.get("columns") or given.get("reader"))
        is_text = given.get("task") in ("tokens", "features") or bool(given.get("text_field"))
        named = tuple(name.lower() for pair in given.get("columns", ()) for name in pair.split("="))
        asked_for = None if given.get("reader") else named
        return cls(tuple(given.get("ignore_fields", ())), False if is_text else is_dialogue or None, asked_for)

    def pictures(self, data: HubData, columns: Mapping[str, Content]) -> list[str]:
        """The columns of pictures that are copied. Raw text is never shown any."""
        names, ignored = set(map(str.lower, columns)), set(map(str.lower, self.ignored))
        is_text = "text" in names and names.isdisjoint({*DIALOGUE_FIELDS, "role", "speaker", "chosen"})
        if self.is_dialogue is False or (is_text and not self.is_dialogue):
            return []
        read = {name: content for name, content in columns.items() if name.lower() not in ignored}
        for name in (name for name, content in read.items() if content == "video or audio" and "*" not in ignored):
            raise UserError(
                f'The column "{name}" of {data.name} holds video or audio. Only text and pictures are trained on, and '
                f"--ignore_fields {name} leaves it out."
            )
        if "*" in ignored and self.asked_for is not None:
            read = {name: read[name] for name in read if name.lower() in (*PICTURE_FIELDS, *self.asked_for)}
        return [name for name, content in read.items() if content == "pictures"]


class LocalCopy:
    """What has been read once is read again without asking the hub."""

    def __init__(self, data: HubData, subset: str | None, cache_dir: Path, use: Use) -> None:
        """`data` is at a commit."""
        self.data, self.subset, self.cache_dir, self.use = data, subset, cache_dir, use
        with opening(data):
            files = expand([Path(data.name)]) if data.is_folder else []
            self._content = {str(file): is_picture(file) or content_digest(file, cache_dir) for file in files}

    @cached_property
    def splits(self) -> dict[str, list[str]]:
        """Each one's files in the data set."""
        return dict(self._cached(None, lambda folder: DataSet(self.data, self.subset).files).facts)

    def chosen(self, splits: Sequence[str]) -> str:
        return chosen_split(self.data.name, splits, list(self.splits))

    def files(self, split: str) -> list[Path]:
        if "[" not in split:
            return self._whole(split)

        def build(folder: Path) -> dict[str, Any]:
            parts = (islice(self._values(name), rows.start, rows.stop) for name, rows in self._rows(split))
            if not self._copy(chain.from_iterable(parts), split, folder, "slicing"):
                raise UserError(f"The split {split} of {self.data.name} has no rows. Take a larger slice.")
            return {}

        return [self._cached(split, build, self._pictures(names_in(split)[0])).folder / _ROWS]

    def shares_rows(self, split: str, other: "LocalCopy", other_split: str) -> bool:
        """Two splits, or two subsets, may list the same files."""

        def files(copy: LocalCopy, name: str) -> set[str]:
            return set(copy.splits[name] or [f"{copy.subset}/{name}"])

        if self.data.name != other.data.name:
            return False
        if "[" not in split or "[" not in other_split:
            return any(files(self, a) & files(other, b) for a, b in product(names_in(split), names_in(other_split)))
        return any(
            files(self, a) & files(other, b)
            and (files(self, a) != files(other, b) or max(ours.start, theirs.start) < min(ours.stop, theirs.stop))
            for (a, ours), (b, theirs) in product(self._rows(split), other._rows(other_split))
        )

    def copied_files(self, split: str) -> list[Path]:
        """The data set's own files, as far as they are on this machine, whose rows `files` holds a copy of."""
        listed = [file for name in names_in(split) for file in self.splits[name] if "://" not in file]
        if self.data.is_folder:
            return without((Path(self.data.name, file) for file in listed), self.files(split))
        find = partial(try_to_load_from_cache, self.data.name, revision=self.data.revision, repo_type="dataset")
        return without((Path(file) for file in map(find, listed) if isinstance(file, str)), self.files(split))

    def _whole(self, split: str) -> list[Path]:
        """The split's own files, or a copy of its rows."""

        def build(folder: Path) -> dict[str, Any]:
            records = DataSet(self.data, self.subset, [split]).records(pictures=pictures)
            self._copy((record.value for record in records), split, folder, "reading")
            return {}

        if not (files := self._described(split)["files"]):
            return [self._cached(split, build, pictures := self._pictures(split)).folder / _ROWS]
        root = Path(self.data.name) if self.data.is_folder else download(self.data, list(map(glob.escape, files)))
        return [root / file for file in files]

    def _copy(self, rows: Iterable[Any], split: str, folder: Path, doing: str) -> int:
        count = _write_rows(rows, folder / _ROWS, f"{doing} {self.data.name}")
        note_origin(folder, self.data, [file for name in names_in(split) for file in self.splits[name]])
        return count

    def _described(self, split: str) -> dict[str, Any]:
        """Its files, if they can be read as they are, or else its columns."""

        def build(folder: Path) -> dict[str, Any]:
            files = (data_set := DataSet(self.data, self.subset, [split])).text_files()
            return {"files": files, "columns": {} if files else data_set.columns()}

        return self._cached(f"about({split})", build).facts

    def _pictures(self, split: str) -> list[str]:
        return self.use.pictures(self.data, self._described(split)["columns"])

    def _values(self, name: str) -> Iterable[Any]:
        return (record.value for file in self._whole(name) for record in read_records(file))

    def _rows(self, split: str) -> list[tuple[str, range]]:
        def count(name: str) -> int:
            entry = self._cached(f"len({name})", lambda folder: {"rows": sum(1 for _ in self._values(name))})
            return int(entry.facts["rows"])

        return rows_in(split, {name: count(name) for name in names_in(split)})

    def _cached(self, what: str | None, build: Callable[[Path], dict[str, Any]], pictures: Sequence[str] = ()) -> Entry:
        key = {"data": self.data, "content": self._content, "subset": self.subset, "split": what, "pictures": pictures}
        return cached(self.cache_dir, f"hf-{Path(self.data.name).name}", 0, None, key, build, reading=_READING_VERSION)


def download(data: HubData, wanted: list[str], unwanted: list[str] | None = None) -> Path:
    with opening(data):
        folder = snapshot_download(
            data.name, repo_type="dataset", revision=data.revision, allow_patterns=wanted, ignore_patterns=unwanted
        )
    return Path(folder)


def _write_rows(rows: Iterable[Any], path: Path, doing: str) -> int:
    """Returns how many there were."""
    count = 0
    with path.open("w") as file, progress(doing, unit=" rows") as bar:
        for row in rows:
            file.write(_as_line(row))
            count += 1
            bar.update()
    return count


def _as_line(row: Any) -> str:
    try:
        return json.dumps(row, default=as_plain) + "\n"
    except (TypeError, ValueError) as error:
        raise UserError(f"A record is not text, numbers, lists and dicts alone: {error}.") from error


def with_records_as_files(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The data may be a list of records, a Dataset or a DatasetDict; or a list of those and of paths.

    Each file is known by its content, so that a run on it resumes.
    """
    cache_dir = CacheSettings.parse({"cache_dir": folder} if (folder := settings.get("cache_dir")) else {}).cache_dir

    def located(name: str, value: Any) -> Any:
        if value is None or isinstance(value, str | Path):
            return value
        if _is_a(value, "DatasetDict"):
            files = {f"data/{split}-00000-of-00001.jsonl": rows for split, rows in value.items() if len(rows)}
            return f"hf:{_written(files, cache_dir)}"  # by such names `datasets` knows any split
        if _is_a(value, "Dataset") or (isinstance(value, Sequence) and value and _is_record(value[0])):
            return _written({_ROWS: value}, cache_dir) / _ROWS
        if isinstance(value, list | tuple):
            return [located(name, entry) for entry in value]
        raise UserError(f"{name} is a {type(value).__name__}. Give paths, a list of records or a datasets.Dataset.")

    return {name: located(name, value) if name in _DATA else value for name, value in settings.items()}


def _is_a(value: Any, kind: str) -> bool:
    return "datasets" in sys.modules and isinstance(value, getattr(sys.modules["datasets"], kind, ()))


def _is_record(value: Any) -> bool:
    """A dict, or a list of messages. A list of records looks like the second, unless it has no roles."""
    if isinstance(value, list) and value:
        return isinstance(value[0], Mapping) and not {"role", "from"}.isdisjoint(value[0])
    return isinstance(value, Mapping) and not _is_a(value, "DatasetDict")


def _rows(records: Any) -> Iterator[Any]:
    """A custom format is that of `with_transform`, which makes the rows."""
    if _is_a(records, "Dataset") and records.format["type"] != "custom":
        plain = undecoded(records.with_format(None))
        records = (unpadded(row, plain.features) for row in plain)
    yield from records


def _written(files: Mapping[str, Any], cache_dir: Path) -> Path:
    """Every rank finds the same digest, and the first to take the lock writes."""
    digest = hashlib.sha256()
    for name, records in files.items():
        digest.update(name.encode())
        for row in _rows(records):
            digest.update(_as_line(row).encode())

    def build(folder: Path) -> dict[str, Any]:
        for name, records in files.items():
            (file := folder / _FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
            _write_rows(_rows(records), file, "writing records")
        return {}

    return cached(cache_dir, "records", 0, None, {"records": digest.hexdigest()}, build).folder / _FOLDER
