"""--data and --val_data that name the hub -> local files.

Downloads and cache entries are made under file locks. So one rank of a node does the work, and the others wait for it
outside any collective.
"""

import glob
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shardtune.configs.data import DataSettings
from shardtune.configs.errors import UserError
from shardtune.configs.hub import HELD_OUT, VAL_SPLITS, HubData, is_saved_split
from shardtune.data.hub.data_set import at_commit
from shardtune.data.hub.local_copy import LocalCopy, Use, download
from shardtune.data.hub.models import Commits
from shardtune.data.hub.origins import LINKS
from shardtune.data.io.files import expand, has_splits, split_of, without
from shardtune.data.storage.atomic import writing
from shardtune.data.storage.checksums import Checksum

log = logging.getLogger(__name__)

_PLAIN_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")


class _Split(NamedTuple):
    copy: LocalCopy
    name: str

    def shares_rows(self, other: "_Split") -> bool:
        return self.copy.shares_rows(self.name, other.copy, other.name)


def data_at_hand(settings: DataSettings, cache_dir: Path, commits: Commits, may_overlap: bool) -> dict[str, Any]:
    """The settings that name the same data as local files. Only with `may_overlap` can a row be on both sides."""
    trained = {data.name for data in map(HubData.named_by, settings.data) if data}

    def opened(source: Path, own_subset: str | None = None) -> LocalCopy | Path:
        if not (data := HubData.named_by(source)):
            return source
        is_other = trained and data.name not in trained
        subset, revision = (None, None) if is_other else (settings.subset, settings.data_revision)
        data = at_commit(data._replace(revision=data.revision or revision), commits)
        return download_path(data) if data.path else LocalCopy(data, own_subset or subset, cache_dir, Use.of(settings))

    data = [opened(source) for source in settings.data]
    val_data = [opened(source, settings.val_subset) for source in settings.val_data]
    files = [entry for entry in (*data, *val_data) if isinstance(entry, Path)]
    if len(files) == len(data) + len(val_data):
        if subset := settings.subset or settings.val_subset:
            raise UserError(f"Only a data set has a subset such as {subset}. Name it as hf:NAME or hf:FOLDER.")
        return {"data": data, "val_data": val_data}

    if settings.split == "train":
        _check_none_is_held_out(sorted(map(Path, trained)))
    train = [_Split(each, each.chosen([settings.split])) if isinstance(each, LocalCopy) else each for each in data]
    sets = [each for each in train if isinstance(each, _Split)]
    val = [_given_split(each, settings, trained) if isinstance(each, LocalCopy) else each for each in val_data]
    val = val or [*_own_splits(sets, settings)]
    if not may_overlap:
        train = [_apart(each, val, settings) if isinstance(each, _Split) else each for each in train]

    # The splits are chosen now, so the names of their files must not decide again.
    sorts = has_splits([file for file in files if file in data]) or has_splits([f for f in files if not f.is_file()])

    def entries(source: _Split | Path) -> list[Path]:
        """Under --data_weights an entry must stay one, and keep its name."""
        if isinstance(source, Path):
            return [source]
        name, commit, _ = source.copy.data
        log.info("Data set: %s, split %s%s", name, source.name, f", commit {commit}" if commit else "")
        found = source.copy.files(source.name)
        is_one = settings.data_weights or sorts
        return [_as_folder(found, Path(name).name, cache_dir)] if is_one else found

    local = {
        "data": [entry for source in train for entry in entries(source)],
        "val_data": [entry for source in val for entry in entries(source)],
    }
    if sorts:
        return local
    # A data set that is all train may still mark its rows in a column.
    is_usual = settings.split.partition("[")[0] in ("train", HELD_OUT) and not has_splits(local["data"])
    by_column = is_usual and all(each.name.partition("[")[0] == "train" for each in sets)
    val_split = "any" if val or not by_column else settings.val_split
    return local | {"split": settings.split.partition("[")[0] if by_column else "all", "val_split": val_split}


def _given_split(copy: LocalCopy, settings: DataSettings, trained: set[str]) -> _Split:
    """Of a data set in --val_data."""
    is_other = copy.data.name not in trained
    if settings.val_split == "any":
        splits = [split for split in (*VAL_SPLITS, "test") if is_other or split != settings.split]
        return _Split(copy, copy.chosen([*splits, "train"] if is_other else splits))
    if settings.val_split not in (None, "none"):
        return _Split(copy, copy.chosen([settings.val_split]))
    is_unsplit = list(copy.splits) == ["train"] and (is_other or settings.val_subset)
    return _Split(copy, copy.chosen(["train"] if is_unsplit else VAL_SPLITS))


def _own_splits(train: list[_Split], settings: DataSettings) -> list[_Split]:
    """What the data sets of --data have to validate on."""
    if settings.val_split in ("none", "any"):
        return []
    copies = [each.copy for each in train]
    if settings.val_subset:
        copies = [LocalCopy(copy.data, settings.val_subset, copy.cache_dir, copy.use) for copy in copies]
    if settings.val_split or settings.val_subset:
        return [_given_split(copy, settings, {copy.data.name}) for copy in copies]
    found = [_Split(copy, copy.chosen(VAL_SPLITS)) for copy in copies if copy.splits.keys() & VAL_SPLITS]
    return [each for each in found if settings.val_ratio and not any(map(each.shares_rows, train))]


def _check_none_is_held_out(folders: list[Path]) -> None:
    """Each split of a saved DatasetDict opens on its own, too, and is then its own train."""
    saved = {split_of(folder): folder for folder in folders if is_saved_split(folder)}
    if "train" in saved and (held_out := saved.get("test") or saved.get("val")):
        raise UserError(f"{held_out} is named as held out. Move it to --val_data, or add --split all to train on it.")


def _apart(train: _Split, val_data: list[_Split | Path], settings: DataSettings) -> _Split:
    """--split all is all that is not validated on."""
    val = [each for each in val_data if isinstance(each, _Split)]
    if settings.split == "all" and not any("[" in each.name for each in val):
        names = [name for name in train.copy.splits if not any(map(_Split(train.copy, name).shares_rows, val))]
        train = train._replace(name="+".join(names) or train.name)
    if both := next(filter(train.shares_rows, val), None):
        raise UserError(
            f"The split {both.name} of {train.copy.data.name} is also trained on, in {train.name}. Name another "
            "--split or --val_split, or hold out a part by --val_ratio."
        )
    for path in (each for each in val_data if isinstance(each, Path) and not (each.is_dir() and has_splits([each]))):
        if without(files := expand([path]), train.copy.copied_files(train.name)) != files:
            raise UserError(
                f"--val_data {path} is also trained on, in {train.name} of {train.copy.data.name}. Name another "
                "--split, or give --val_split in its place."
            )
    return train


def _as_folder(files: Sequence[Path], name: str, cache_dir: Path) -> Path:
    """A folder of links to the files, whose names hold no split."""
    folder = cache_dir / LINKS / Checksum(os.fsencode("\n".join(map(str, files)))).hexdigest() / name
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for number, file in enumerate(files):
            kind = "".join(file.suffixes[-2:]) if file.suffix not in _PLAIN_SUFFIXES else file.suffix
            with suppress(FileExistsError):
                (folder / f"{number}{kind}").symlink_to(file)
    return folder


def download_path(data: HubData) -> Path:
    """A file, folder or pattern of a data set, as the same in the hub's cache."""
    path = str(data.path)
    # In the hub's patterns * also matches a slash, and **/ matches no fewer than one.
    wanted = [path.replace("**/", "*"), f"{path}/*"]
    too_deep = ["*/" * (path.count("/") + 1) + "*"] if glob.has_magic(path) and "**" not in path else []
    local = download(data, wanted, too_deep) / path
    if not local.exists() and not glob.glob(str(local), recursive=True):  # noqa: PTH207
        raise UserError(f"The data set {data.name} has no file {path}. Its page on the hub lists them.")
    return local
