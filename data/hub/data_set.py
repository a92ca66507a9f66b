"""A split of a data set, as the `datasets` library finds and streams it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from itertools import islice
from typing import Any, NamedTuple

from shardtune.configs.errors import RunError, UserError
from shardtune.configs.extras import import_extra
from shardtune.configs.hub import HubData, hub_says
from shardtune.data.hub.commits import Commits, commit_of
from shardtune.data.io.records import Record

log = logging.getLogger(__name__)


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
        mend = " Choose one with --subset." * ("available configs" in words.lower() or "BuilderConfig" in words)
        raise UserError(f"Cannot open the data set {data.name}: {words}{mend}") from error


def at_commit(data: HubData, commits: Commits) -> HubData:
    with opening(data):
        return data if data.is_folder else data._replace(revision=commit_of(data.name, data.revision, commits, True))


class DataSet:
    def __init__(self, data: HubData, subset: str | None, splits: Sequence[str]) -> None:
        """`data` is at a commit. The first of `splits` that it has is read."""
        self.data, self.subset = data, subset
        self.position = StreamPosition()
        with opening(data):
            self._builder = self._load()
            known = list(map(str, self._builder.config.data_files or self._builder.info.splits))
        splits = ["+".join(known) if split == "all" else split for split in splits]
        self.split = next((split for split in splits if set(split.split("+")) <= set(known)), "")
        if not self.split:
            raise UserError(
                f"Cannot open the data set {data.name}: it has no split {' or '.join(splits)}, only "
                f"{', '.join(known)}. Name one as --split, or as --val_split to validate on."
            )

    def text_files(self) -> list[str]:
        """The split's files, if they are plain JSON or CSV. Streamed, 1 could become 1.0, and a date a timestamp."""
        config, root = self._builder.config, f"hf://datasets/{self.data.name}@{self.data.revision}/"
        listed = (file for split in self.split.split("+") for file in (config.data_files or {}).get(split, ()))
        files = [str(file).removeprefix(root) for file in listed]
        is_plain = (
            self._builder.name in ("json", "csv")
            and not any(getattr(config, option, None) for option in ("field", "names", "column_names"))
            and not any("://" in file or file.endswith(".zip") for file in files)
        )
        return files if is_plain else []

    def records(self, choose: Callable[[list[str]], list[str]] = list) -> Iterator[Record]:
        """From `position` on, which follows them. They hold the columns that `choose` picks, and no audio or images."""
        with opening(self.data):
            rows = self._rows(choose)
        return self._stream(rows)

    def _load(self, **options: Any) -> Any:
        datasets = import_extra("datasets", f"Reading hf:{self.data.name}")
        builder = datasets.load_dataset_builder(self.data.name, self.subset, revision=self.data.revision, **options)
        if not self.data.is_folder and builder.hash != self.data.revision:  # it falls back on any copy of its own
            raise ConnectionError(f"The hub cannot be reached, and commit {self.data.revision} is not in the cache.")
        return builder

    def _rows(self, choose: Callable[[list[str]], list[str]]) -> Any:
        rows = self._builder.as_streaming_dataset(self.split)
        if not rows.features:
            return rows
        columns = choose([name for name, kind in rows.features.items() if not all(map(_is_binary, _leaves(kind)))])
        if not columns:
            raise UserError(f"The data set {self.data.name} holds no text, only {', '.join(rows.features)}.")
        if others := [name for name in rows.features if name not in columns]:
            log.info("Not read from %s: %s.", self.data.name, ", ".join(others))
            if self._builder.name == "parquet":  # then they are not downloaded either
                rows = self._load(columns=columns).as_streaming_dataset(self.split)
            rows = rows.select_columns(columns)
        features = deepcopy(rows.features)
        for leaf in (nested := list(filter(_is_binary, _leaves(features)))):
            leaf.decode = False
        return rows.cast(features) if nested else rows

    def _stream(self, rows: Any) -> Iterator[Record]:
        try:
            while (file := self.position.file) < rows.num_shards:
                for row in islice(rows.shard(rows.num_shards, file), self.position.row_in_file, None):
                    self.position = StreamPosition(file, self.position.row_in_file + 1, self.position.row + 1)
                    values = {name: _unpadded(row[name], kind) for name, kind in (rows.features or {}).items()}
                    yield Record(values or row, f"{self.data.name}, record {self.position.row}")
                self.position = StreamPosition(file + 1, 0, self.position.row)
        except Exception as error:
            raise BrokenStreamError(f"The stream of {self.data.name} broke off: {hub_says(error)}") from error


def _leaves(feature: Any) -> Iterator[Any]:
    if isinstance(feature, dict):
        for part in feature.values():
            yield from _leaves(part)
    elif hasattr(feature, "feature"):  # a list
        yield from _leaves(feature.feature)
    else:
        yield feature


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
