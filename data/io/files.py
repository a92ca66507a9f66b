"""Files, folders and patterns -> files."""

import glob
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from shardtune.configs.errors import UserError

log = logging.getLogger(__name__)

_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_ABOUT_DATA = re.compile(r"(readme|licen[cs]e|notice|_success)(\.\w+)?|dataset_infos?\.json|.*\.(md|py|sh)", re.I)


def expand(paths: Iterable[Path]) -> list[Path]:
    """Each path's files. Those of a folder or a pattern come in natural order, without the hidden ones."""
    return [file for path in paths for file in _files_of(path)]


def record_files(paths: Iterable[Path]) -> list[Path]:
    """As `expand`, without the notes and licences that lie beside the data in a folder."""
    files = []
    for path in paths:
        found = [file for file in _files_of(path) if not (path.is_dir() and _ABOUT_DATA.fullmatch(file.name))]
        if not found:
            raise UserError(f"The folder {path} holds no data files.")
        files += found
    return files


def without(files: Iterable[Path], held_out: Iterable[Path]) -> list[Path]:
    """`files` but for those held out, under whatever name."""
    places = {file.resolve() for file in held_out}
    return [file for file in files if file.resolve() not in places]


def split_of(path: Path) -> str | None:
    """The split that a file's name marks it for. The last mark counts, since a data set's name may hold one too."""
    words = re.findall(r"[a-z]+", path.stem.lower())
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)


def named(paths: Sequence[Path | str]) -> str:
    return f"{paths[0]}" + f" and {len(paths) - 1:,} more" * (len(paths) > 1)


def warn_of_mixed_splits(files: Sequence[Path], consequence: str) -> None:
    """A data set is often one folder of all its splits, told apart by the names of files or of subfolders."""
    marks = {file: split_of(file) or _SPLITS.get(file.parent.name.lower()) for file in files}
    if "train" in marks.values() and (others := [file for file, mark in marks.items() if mark in ("val", "test")]):
        log.warning("%s %s", named(others), consequence)


def natural_order(path: Path) -> list[tuple[int, str]]:
    """A sort key under which part_9 comes before part_10."""
    return [(int(digits), "") if digits else (-1, text) for digits, text in re.findall(r"(\d+)|(\D+)", str(path))]


def _files_of(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    files = [file for file in map(Path, glob.iglob(pattern, recursive=True)) if file.is_file()]  # noqa: PTH207
    if not files:
        raise UserError(f"The folder {path} is empty." if path.is_dir() else f"The data file {path} does not exist.")
    return sorted(files, key=natural_order)
