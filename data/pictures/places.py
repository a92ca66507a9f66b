"""Where the paths in a data file lead. Those of a hub data set lead only to its own files, or into --image_dir."""

import os
import re
from functools import cache
from pathlib import Path

from shardtune.configs.text import printable
from shardtune.data.hub.origins import Origin, origin_of
from shardtune.data.pictures.decoding import BadPictureError

_OUTSIDE = re.compile(r"/|\.\.(/|$)|.:")


class Places:
    def __init__(self, image_dir: Path | None) -> None:
        self.image_dir, self.origin_of = image_dir, cache(origin_of)

    def path(self, data_file: Path, written: str) -> Path:
        """There may be no such file. One of a data set is downloaded."""
        origin = self.origin_of(data_file)
        ways = [os.path.join(start, written) for start in ([""] if self.image_dir else origin.starts)]  # noqa: PTH118
        from_windows = [way.replace("\\", "/") for way in ways]
        if origin.data:
            return self._in_data_set(origin, list(map(os.path.normpath, from_windows)), written)
        paths = [(self.image_dir or origin.root) / way for way in dict.fromkeys(ways + from_windows)]
        return next(filter(os.path.exists, paths), paths[0]) if len(paths) > 1 else paths[0]

    def _in_data_set(self, origin: Origin, ways: list[str], written: str) -> Path:
        if inside := [way for way in ways if not _OUTSIDE.match(way)]:
            paths = [(self.image_dir or origin.root) / way for way in inside]
            has = os.path.exists if self.image_dir else origin.fetch
            path = next(filter(has, paths), paths[0])
            if self.image_dir or origin.holds(path):
                return path
        raise BadPictureError(
            f"the picture {printable(written)} lies outside {self.image_dir or 'its data set'}. "
            "A data set from the hub can name only its own files, or those in --image_dir."
        )
