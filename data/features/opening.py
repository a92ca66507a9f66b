"""--data and --val_data -> sets of shards."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardtune.configs.errors import UserError, in_units
from shardtune.configs.features import LabeledTableSettings, ShardSettings
from shardtune.configs.train import FeatureDataSettings
from shardtune.data.features.categories import Categorical
from shardtune.data.features.manifest import MANIFEST, VAL_FOLDER, FeatureManifest
from shardtune.data.features.sharding import write_shards
from shardtune.data.features.shards import ShardSet
from shardtune.data.features.sources import id_column, open_for_sharding
from shardtune.data.features.spelling import missing_texts, plain
from shardtune.data.features.unguarded import open_verified
from shardtune.data.storage.cache import REBUILD, cached, content_digest

log = logging.getLogger(__name__)

TABLE_VERSION = 2
"""Version 1 took no label for missing, and no column of labels for ids. Runs that began with it go on with it."""

_MOST_BYTES_TO_SHARD_UNASKED = 2 << 30


def open_sets(
    settings: FeatureDataSettings, known: Sequence[Categorical] | None, table_version: int
) -> tuple[ShardSet, ShardSet | None]:
    """The set to train on, and a set of its own to validate on, if there is one."""
    shards = _open(settings.data, settings.labels, settings, "--data", known, table_version)
    if shards.manifest:
        shards.manifest.warn_of_twins(settings.data[0])
    return shards, _own_validation(shards, settings, table_version)


def _open(
    paths: Sequence[Path],
    labels: Path | None,
    settings: FeatureDataSettings,
    flag: str,
    known: Sequence[Categorical] | None,
    table_version: int,
) -> ShardSet:
    """A shard folder as it is. A single file is sharded into the cache."""
    if len(paths) > 1:
        raise UserError(f"{flag} takes one shard folder or one file for features. `shard` joins several inputs.")
    [path] = paths
    if path.is_dir() or path.name == MANIFEST:
        shards = open_verified(path if path.is_dir() else path.parent)
        if labels:
            raise UserError(f"The shards in {shards.folder} have their own labels. To use {labels}, run `shard` again.")
        return shards
    files = [file for file in (path, labels) if file and file.is_file()]
    if (size := sum(file.stat().st_size for file in files)) > _MOST_BYTES_TO_SHARD_UNASKED:
        raise UserError(f"{path} is too large ({in_units(size)}) to copy into the cache. Run `shardtune shard` on it.")
    if labels and labels not in files:
        raise UserError(f"--labels {labels} is not a file. For other kinds of labels, run `shardtune shard` first.")
    columns = settings.model_dump(include=LabeledTableSettings.model_fields.keys() - {"verbose"})
    if is_first_reading := table_version == 1:
        columns["missing_values"] = settings.missing_values or [""]

    def build(folder: Path) -> dict[str, Any]:
        sharding = ShardSettings(features=[str(path)], labels=labels, output_dir=folder, **columns)
        sources = open_for_sharding(sharding.features, labels, sharding, known, seeks_ids=not is_first_reading)
        manifest = write_shards(sources, sharding, folder, "--cache_dir")
        (folder / MANIFEST).unlink()  # the cache has a file of that name, which keeps what this one held
        return {"shards": manifest.model_dump()}

    key = {"shards": [content_digest(file, settings.cache_dir) for file in files]} | columns
    key |= {} if known is None else {"known": [each.model_dump() for each in known]}
    entry = cached(settings.cache_dir, path.stem, 0, None, key, build, table=table_version)
    manifest = FeatureManifest.model_validate(entry.facts["shards"])
    shards = replace(ShardSet.open(entry.folder, manifest, REBUILD), cache_entry=entry)
    if is_first_reading:
        _warn_of_first_reading(shards, path, labels, settings)
    return shards


def _own_validation(shards: ShardSet, settings: FeatureDataSettings, table_version: int) -> ShardSet | None:
    if settings.val_data:
        if (path := settings.val_data[0]).suffix.lower() == ".npy":
            raise UserError(f"--val_data {path} has no labels. Run `shardtune shard` on it, and give that folder.")
        if shards.manifest and not settings.missing_values:
            settings = settings.model_copy(update={"missing_values": shards.manifest.missing_values})
        known = shards.categories(next(iter(shards.inputs)))
        return _open(settings.val_data, None, settings, "--val_data", known, table_version)
    if shards.manifest and shards.manifest.val_rows and settings.val_ratio:
        tail = ShardSet.open(shards.folder / VAL_FOLDER)
        if not tail.manifest:
            raise UserError(f"{tail.folder / MANIFEST} is missing. Put it back, or make the shards again.")
        if tail.manifest.arrays != shards.manifest.arrays:
            raise UserError(f"{tail.folder} was not made together with {shards.folder}. Make the shards again.")
        return tail
    return None


def _warn_of_first_reading(shards: ShardSet, path: Path, labels: Path | None, settings: FeatureDataSettings) -> None:
    goes_on = "The run goes on as it began, but a new one would take"
    if missing := [name for name in shards.classes or () if plain(name) in missing_texts(settings.missing_values)]:
        log.warning("%s has the class %r. %s that for a missing label.", labels or path, missing[0], goes_on)
    if labels and (ids := id_column(labels, settings)):
        log.warning("The column %s of %s is trained as a target. %s it for ids.", ids, labels, goes_on)
