"""Where a data file came from, and so where the files are that its records name."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError

from shardtune.configs.hub import HubData
from shardtune.data.hub.data_set import opening

LINKS = ".links"
"""The cache's folder of links to data files."""

_NOTE = "origin.json"
_SNAPSHOT = re.compile(r"(.*?/datasets--([^/]+)/snapshots/([0-9a-f]{40}))/(.+)", re.S)
_IN_MEMORY = re.compile(r"/dataset_records_blk0_samplesall_[0-9a-f]{16}/")
_COPY = re.compile(r"dataset_hf-.*_blk0_samplesall_[0-9a-f]{16}")


class Origin(NamedTuple):
    root: Path
    starts: tuple[str, ...] = ("",)
    """The folders below `root` at which a path may start, the likeliest first."""
    data: HubData | None = None
    """At a commit, if `root` is its folder in the hub's cache."""

    def fetch(self, path: Path) -> bool:
        """Whether the data set has this file below `root`, which is then there. The hub is asked only once."""
        if self.data and not os.path.lexists(path):
            file, cache_dir = str(path.relative_to(self.root)), self.root.parents[2]
            if try_to_load_from_cache(self.data.name, file, cache_dir, self.data.revision, "dataset") is None:
                with opening(self.data):
                    try:
                        where = {"repo_type": "dataset", "revision": self.data.revision, "cache_dir": cache_dir}
                        hf_hub_download(self.data.name, file, **where)  # type: ignore[call-overload]
                    except RemoteEntryNotFoundError:
                        return False
        return os.path.lexists(path)

    def holds(self, path: Path) -> bool:
        """Each file of a snapshot is a link to a blob, which data sets may share."""
        places = (self.root, self.root.parents[1] / "blobs", self.root.parents[2] / "blobs")
        return any(Path(os.path.realpath(path)).is_relative_to(place.resolve()) for place in places)


def note_origin(copy: Path, data: HubData, files: list[str]) -> None:
    """In the folder of a copy of the rows of a data set's `files`."""
    folders = {str(Path(file).parent) for file in files if "://" not in file}
    (copy / _NOTE).write_text(json.dumps([data.name, data.revision, sorted(folders) if len(folders) == 1 else []]))


def origin_of(data_file: Path) -> Origin:
    file = data_file.readlink() if LINKS in data_file.parts[-4:-3] and data_file.is_symlink() else data_file.absolute()
    if found := _SNAPSHOT.fullmatch(str(file)):
        root, name, commit, path = found.groups()
        return Origin(Path(root), (str(Path(path).parent), ""), HubData(name.replace("--", "/"), commit))
    if _COPY.fullmatch(file.parent.name) and (note := file.with_name(_NOTE)).exists():
        name, commit, folders = json.loads(note.read_bytes())
        if (data := HubData(name, commit)).is_folder:
            return Origin(Path.cwd() if _IN_MEMORY.search(name) else Path(name), ("", *folders))
        root = Path(constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}", "snapshots", commit)
        return Origin(root, ("", *folders), data)
    return Origin(Path.cwd() if _IN_MEMORY.search(str(file)) else file.parent)
