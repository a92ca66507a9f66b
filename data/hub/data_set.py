"""A split of a data set, such as train+test or train[:50%], as the `datasets` library finds, slices and streams it."""

import glob
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import fields
from functools import lru_cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple
from zipfile import ZipFile

import fsspec

from shardtune.configs.errors import RunError, UserError
from shardtune.configs.extras import import_extra
from shardtune.configs.hub import HELD_OUT, VAL_SPLITS, HubData, hub_says, is_saved_split, was_saved_to_disk
from shardtune.data.hub.models import Commits, commit_of
from shardtune.data.io.files import expand, holds_outputs
from shardtune.data.io.records import Record

log = logging.getLogger(__name__)

Content = Literal["text", "pictures", "video or audio", "other bytes"]

_NOT_OPTIONS = {"name", "version", "data_dir", "data_files", "description", "features", "chunksize"}
"""These fields of a builder's config say nothing about how a file is parsed."""


def chosen_split(data_set: str, splits: Sequence[str], known: Sequence[str]) -> str:
    """The first of `splits` that can be made of the `known` ones."""
    meanings = {"all": ["+".join(known)], HELD_OUT: [*VAL_SPLITS, "test", "train"]}
    splits = [each for split in splits for each in ([split] if split in known else meanings.get(split, [split]))]
    if found := next((split for split in splits if set(names_in(split)) <= set(known)), None):
        return found
    raise UserError(
        f"Cannot open the data set {data_set}: it has no split {' or '.join(splits)}, only {', '.join(known)}. "
        "Name one as --split, or as --val_split to validate on."
    )


def names_in(split: str) -> list[str]:
    """The split that each part is taken from."""
    return [re.split(r"[\[(]", part)[0].strip() for part in split.split("+")]


def rows_in(split: str, counts: Mapping[str, int]) -> list[tuple[str, range]]:
    """The rows of each part, given how many each split has."""
    datasets = import_extra("datasets", f"Slicing {split}")
    try:
        parts = datasets.ReadInstruction.from_spec(split).to_absolute(counts)
    except ValueError as error:
        raise UserError(
            f"Cannot take the split {split}: {error}. Write a slice as train[:50%] or train[100:]."
        ) from error
    return [(part.splitname, range(part.from_, part.to)) for part in parts]


class BrokenStreamError(RunError):
    """The rows before it were whole, so it may be tried again from there."""


class StreamPosition(NamedTuple):
    """The next row to read. With its file known, no earlier file is downloaded again."""

    file: int = 0
    row_in_file: int = 0
    row: int = 0


@contextmanager
def opening(data: HubData) -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except Exception as error:  # the hub client, fsspec and datasets each raise their own kinds
        words = hub_says(error)
        fix = " Choose one with --subset." if "available configs" in words.lower() or "BuilderConfig" in words else ""
        raise UserError(f"Cannot open the data set {data.name}: {words}{fix}") from error


def at_commit(data: HubData, commits: Commits) -> HubData:
    with opening(data):
        return data if data.is_folder else data._replace(revision=commit_of(data.name, data.revision, commits, True))


class DataSet:
    def __init__(self, data: HubData, subset: str | None, splits: Sequence[str] = ("all",)) -> None:
        """`data` is at a commit. The first of `splits` that it has is read."""
        self.data, self.subset = data, subset
        self.position = StreamPosition()
        self._pictures: Sequence[str] = ()
        self._archive = lru_cache(maxsize=4)(lambda path: ZipFile(fsspec.open(path).open()))
        with opening(data):
            self._place = self._without_outputs(Path(data.name)) if data.is_folder else data.name
            self._builder = self._load()
            config = self._builder.config
            self._root = f"{self._place}/" if data.is_folder else f"hf://datasets/{data.name}@{data.revision}/"
            listed = config.data_files or dict.fromkeys(self._builder.info.splits, ())
        self.files = {str(name): [str(file).removeprefix(self._root) for file in listed[name]] for name in listed}
        """Of every split."""
        self.split = chosen_split(data.name, splits, list(self.files))

    def text_files(self) -> list[str]:
        """The split's files, if they are plain JSON or CSV. Streamed, 1 could become 1.0, and a date a timestamp."""
        config = self._builder.config
        files = [file for name in names_in(self.split) for file in self.files[name]]
        if self._builder.name not in ("json", "csv") or any("://" in file or file.endswith(".zip") for file in files):
            return []
        usual = type(config)(**{"sep": "\t"} if all(".tsv" in Path(file).suffixes for file in files) else {})
        options = {field.name for field in fields(config)} - _NOT_OPTIONS
        return files if all(getattr(config, name) == getattr(usual, name) for name in options) else []

    def columns(self) -> dict[str, Content]:
        """None are known of files whose types `datasets` finds as it reads them."""
        with opening(self.data):
            features = self._builder.as_streaming_dataset("+".join(names_in(self.split))).features or {}
        return {name: _content(name, kind) for name, kind in features.items()}

    def records(
        self, choose: Callable[[list[str]], list[str]] = list, pictures: Sequence[str] = ()
    ) -> Iterator[Record]:
        """From `position` on, which follows them. They hold the columns that `choose` picks, and no audio or images
        but for the columns of `pictures`."""
        with opening(self.data):
            rows, self._pictures = self._rows(choose, pictures), pictures
            if "[" not in self.split:
                return self._stream(rows)
            counts, start, wanted = {name: self._count(name) for name in names_in(self.split)}, 0, []
            for name, span in rows_in(self.split, counts):
                wanted.append(range(start + span.start, start + span.stop))
                start += counts[name]
        return self._within(self._stream(rows), wanted)

    def _within(self, records: Iterator[Record], wanted: list[range]) -> Iterator[Record]:
        for record in records:
            if self.position.row > wanted[-1].stop:
                return
            if any(self.position.row - 1 in span for span in wanted):
                yield record

    def _count(self, name: str) -> int:
        """A stream has no length, unless the README states one."""
        stated = (self._builder.info.splits or {}).get(name)
        if stated and stated.num_examples:
            return int(stated.num_examples)
        return sum(1 for _ in undecoded(self._builder.as_streaming_dataset(name)))

    def _without_outputs(self, folder: Path) -> str:
        """`datasets` would take a run's files for data or for a split, so it is shown links to the others."""
        if not holds_outputs(folder) or was_saved_to_disk(folder):
            return str(folder)
        self._links = TemporaryDirectory()
        place = Path(self._links.name, folder.name).resolve()
        for file in expand([folder]):
            (link := place / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
        return str(place)

    def _load(self, **options: Any) -> Any:
        datasets = import_extra("datasets", f"Reading hf:{self.data.name}")
        if self.data.is_folder and was_saved_to_disk(folder := Path(self.data.name)):
            return datasets.load_dataset_builder("arrow", data_files=_saved_files(folder))
        builder = datasets.load_dataset_builder(self._place, self.subset, revision=self.data.revision, **options)
        if not self.data.is_folder and builder.hash != self.data.revision:  # it falls back on any copy of its own
            raise ConnectionError(f"The hub cannot be reached, and commit {self.data.revision} is not in the cache.")
        return builder

    def _rows(self, choose: Callable[[list[str]], list[str]], pictures: Sequence[str]) -> Any:
        whole = "+".join(names_in(self.split))
        rows = undecoded(self._builder.as_streaming_dataset(whole))
        if self._builder.name == "csv" and not self._builder.config.features:  # or 007 would be 7, and NA nothing
            datasets = import_extra("datasets", f"Reading hf:{self.data.name}")
            text = datasets.Features(dict.fromkeys(next(iter(rows), ()), datasets.Value("string")))
            rows = self._load(features=text, keep_default_na=False).as_streaming_dataset(whole)
        if not rows.features:
            return rows
        columns = choose([name for name, kind in rows.features.items() if not all(map(_is_binary, _leaves(kind)))])
        if not columns:
            raise UserError(
                f"The data set {self.data.name} holds no text, only {', '.join(rows.features)}. "
                f"If it has a file of records, name that as {self._files_by_name}."
            )
        columns = [name for name in rows.features if name in columns or name in pictures] if pictures else columns
        if others := [name for name in rows.features if name not in columns]:
            log.info("Not read from %s: %s.", self.data.name, ", ".join(others))
            if self._builder.name == "parquet":  # then they are not downloaded either
                rows = undecoded(self._load(columns=columns).as_streaming_dataset(whole))
            rows = rows.select_columns(columns)
        return rows

    def _stream(self, rows: Any) -> Iterator[Record]:
        try:
            while (file := self.position.file) < rows.num_shards:
                for row in islice(rows.shard(rows.num_shards, file), self.position.row_in_file, None):
                    self.position = StreamPosition(file, self.position.row_in_file + 1, self.position.row + 1)
                    values = unpadded(row, rows.features)
                    values |= {name: self._located(values[name], rows.features[name]) for name in self._pictures}
                    yield Record(values, f"{self.data.name}, record {self.position.row}")
                self.position = StreamPosition(file + 1, 0, self.position.row)
        except Exception as error:
            if self.data.is_folder or isinstance(error, ValueError | TypeError | KeyError | NotImplementedError):
                raise UserError(
                    f"`datasets` cannot read {self.data.name} after record {self.position.row}: {hub_says(error)} "
                    f"To read its files as they are, name them as {self._files_by_name}."
                ) from error
            raise BrokenStreamError(f"The stream of {self.data.name} broke off: {hub_says(error)}") from error

    def _located(self, value: Any, feature: Any) -> Any:
        """With the paths of pictures from the data set's top, and the bytes of those in its archives."""
        if isinstance(value, list) and hasattr(feature, "feature"):
            return [self._located(part, feature.feature) for part in value]
        if isinstance(value, dict) and isinstance(feature, dict):
            return {key: self._located(part, feature[key]) for key, part in value.items()}
        if type(feature).__name__ != "Image" or not value or value.get("bytes") or not (path := value.get("path")):
            return value
        zipped = re.fullmatch(f"zip://([^:]+)::({re.escape(self._root)}[^:]+)", path)
        if not zipped or ".." in Path(zipped[2]).parts:
            return {"path": path.removeprefix(self._root)}
        return {"bytes": self._archive(zipped[2]).read(zipped[1])}

    @property
    def _files_by_name(self) -> str:
        return f"{self.data.name}/PATH" if self.data.is_folder else f"hf://datasets/{self.data.name}/PATH"


def undecoded(rows: Any) -> Any:
    """A Dataset or an IterableDataset that leaves its audio and images as bytes."""
    features = deepcopy(rows.features or {})
    for leaf in (binary := list(filter(_is_binary, _leaves(features)))):
        leaf.decode = False
    if binary and hasattr(rows, "decode"):  # a stream decodes in a step of its own, which would fetch any address
        return rows.decode(False)
    return rows.cast(features) if binary else rows


def unpadded(row: dict[str, Any], features: dict[str, Any] | None) -> dict[str, Any]:
    return {name: _unpadded(row[name], kind) for name, kind in features.items()} if features else row


def _saved_files(folder: Path) -> dict[str, list[str]]:
    """The Arrow files of each split. A lone Dataset is the split train."""
    index = folder / "dataset_dict.json"
    inner = [place.name for place in sorted(folder.iterdir()) if is_saved_split(place)]
    names = json.loads(index.read_bytes())["splits"] if index.is_file() else inner
    splits = {"train": folder} if is_saved_split(folder) else {name: folder / name for name in names}
    listed = {name: json.loads((place / "state.json").read_bytes())["_data_files"] for name, place in splits.items()}
    return {
        name: [glob.escape(str(splits[name] / file["filename"])) for file in files]
        for name, files in listed.items()
        if files
    }


def _leaves(feature: Any) -> Iterator[Any]:
    if isinstance(feature, dict):
        for part in feature.values():
            yield from _leaves(part)
    elif hasattr(feature, "feature"):  # a list
        yield from _leaves(feature.feature)
    else:
        yield feature


def _content(name: str, feature: Any) -> Content:
    kinds = {type(leaf).__name__ for leaf in _leaves(feature)}
    if "Image" in kinds:
        return "pictures"
    if not all(map(_is_binary, _leaves(feature))):
        return "text"
    return "video or audio" if kinds & {"Audio", "Video"} else "pictures" if "image" in name.lower() else "other bytes"


def _is_binary(leaf: Any) -> bool:
    """Audio, images, video and documents are all stored as bytes with a path."""
    return "binary" in str(leaf())


def _unpadded(value: Any, feature: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _unpadded(part, feature[key]) for key, part in value.items() if part is not None}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_unpadded(part, feature.feature) for part in value]
    return value
