"""--data and --val_data that name the hub -> local files.

Downloads and cache entries are made under file locks. So one rank of a node does the work, and the others wait for it
outside any collective.
"""

import glob
import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from shardtune.configs.errors import UserError
from shardtune.configs.hub import HubData
from shardtune.configs.train import DataSettings
from shardtune.data.hub.commits import Commits
from shardtune.data.hub.data_set import DataSet, at_commit, opening
from shardtune.data.io.files import expand
from shardtune.data.io.progress import progress
from shardtune.data.storage.atomic import writing
from shardtune.data.storage.cache import cached, content_digest
from shardtune.data.storage.checksums import Checksum

log = logging.getLogger(__name__)

_ROWS = "rows.jsonl"
_VAL_SPLITS = ("validation", "valid", "val", "dev", "test")


def local_data(settings: DataSettings, cache_dir: Path, commits: Commits) -> tuple[list[Path], list[Path]]:
    """--data and --val_data, with files in place of what is on the hub."""
    trained = {data.name for data in map(HubData.named_by, settings.data) if data}
    val_data = settings.val_data or [path for path in settings.data if settings.val_split and _is_data_set(path)]
    _check_splits(settings, val_data)

    def files(source: Path, validates: bool) -> list[Path]:
        if not (data := HubData.named_by(source)):
            return [source]
        subset, revision = settings.subset, settings.data_revision
        if trained and data.name not in trained:
            subset = revision = None
        data = at_commit(data._replace(revision=data.revision or revision), commits)
        if data.path:
            return [download_path(data)]
        if not validates:
            return _split_files(data, subset, [settings.split], cache_dir)
        splits = [split for split in _VAL_SPLITS if split != settings.split or data.name not in trained]
        splits += ["train"] * (data.name not in trained)  # the only split of most data sets
        return _split_files(
            data, settings.val_subset or subset, [settings.val_split] if settings.val_split else splits, cache_dir
        )

    def entries(source: Path, validates: bool) -> list[Path]:
        """Under --data_weights an entry must stay one, and keep its name."""
        found, data = files(source, validates), HubData.named_by(source)
        return (
            [_as_folder(found, Path(data.name).name, cache_dir)]
            if settings.data_weights and data and not data.path
            else found
        )

    train = [entry for source in settings.data for entry in entries(source, validates=False)]
    return train, [entry for source in val_data for entry in entries(source, validates=True)]


def _as_folder(files: Sequence[Path], name: str, cache_dir: Path) -> Path:
    """A folder of links to the files."""
    folder = cache_dir / ".links" / Checksum(os.fsencode("\n".join(map(str, files)))).hexdigest() / name
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for number, file in enumerate(files):
            with suppress(FileExistsError):
                (folder / f"{number}{''.join(file.suffixes)}").symlink_to(file)
    return folder


def download_path(data: HubData) -> Path:
    """A file, folder or pattern of a data set, as the same in the hub's cache."""
    path = str(data.path)
    # In the hub's patterns * also matches a slash, and **/ matches no fewer than one.
    wanted = [path.replace("**/", "*"), f"{path}/*"]
    too_deep = ["*/" * (path.count("/") + 1) + "*"] * (glob.has_magic(path) and "**" not in path)
    local = _download(data, wanted, too_deep) / path
    if not local.exists() and not glob.glob(str(local), recursive=True):  # noqa: PTH207
        raise UserError(f"The data set {data.name} has no file {path}. Its page on the hub lists them.")
    return local


def _is_data_set(source: Path) -> bool:
    return bool((data := HubData.named_by(source)) and not data.path)


def _check_splits(settings: DataSettings, val_data: Sequence[Path]) -> None:
    if not any(map(_is_data_set, (*settings.data, *val_data))):
        if idle := settings.model_dump(include={"subset", "split", "val_split", "val_subset"}, exclude_defaults=True):
            log.warning("These have no effect without a data set named hf:NAME: --%s.", ", --".join(idle))
    elif (
        settings.val_split in settings.split.split("+")
        and settings.val_subset in (None, settings.subset)
        and any(map(_is_data_set, set(val_data) & set(settings.data)))
    ):
        raise UserError(f"--val_split {settings.val_split} is also trained on. Name another, or use --val_ratio.")


def _split_files(data: HubData, subset: str | None, splits: Sequence[str], cache_dir: Path) -> list[Path]:
    """The cache entry lists the split's own files, or holds its rows. With it, nothing more is asked of the hub."""

    def build(folder: Path) -> dict[str, Any]:
        data_set = DataSet(data, subset, splits)
        if not (files := data_set.text_files()):
            records = data_set.records()
            with (folder / _ROWS).open("w") as file, progress(f"reading {data.name}", unit=" rows") as bar:
                for record in records:
                    print(json.dumps(record.value, default=_as_text), file=file)
                    bar.update()
        return {"split": data_set.split, "files": files}

    with opening(data):
        digests = [content_digest(file, cache_dir) for file in expand([Path(data.name)])] if data.is_folder else None
    key = {"data": data, "content": digests, "subset": subset, "splits": splits}
    entry = cached(cache_dir, f"hf-{Path(data.name).name}", 0, None, key, build)
    log.info("Data set: %s, split %s%s", data.name, entry.facts["split"], f", commit {data.revision}" * (not digests))
    if not (files := entry.facts["files"]):
        return [entry.folder / _ROWS]
    root = Path(data.name) if data.is_folder else _download(data, list(map(glob.escape, files)))
    return [root / file for file in files]


def _download(data: HubData, wanted: list[str], unwanted: list[str] | None = None) -> Path:
    with opening(data):
        folder = snapshot_download(
            data.name, repo_type="dataset", revision=data.revision, allow_patterns=wanted, ignore_patterns=unwanted
        )
    return Path(folder)


def _as_text(value: object) -> str | None:
    """For times and decimals, and for the bytes of an image inside a message."""
    return None if isinstance(value, bytes) else str(value)
