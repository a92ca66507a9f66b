"""Files, folders and patterns -> files, and the splits that their names put them in."""

import glob
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain, takewhile
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from shardtune.configs.data import DataSettings
from shardtune.configs.errors import UserError
from shardtune.configs.hub import HELD_OUT, VAL_SPLITS, is_saved_split

log = logging.getLogger(__name__)

FilesOf = Callable[[Sequence[Path]], list[Path]]
Marks = dict[Path, str | None]
"""The files of one entry, each with its split if it is named for one."""

PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jp2", ".ppm", ".pgm")

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(VAL_SPLITS, "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
_FILLERS = {"of", "part", "shard", "split", "set", "data", "dataset"}
_OF_A_RUN = {
    *("state.json", "config.json", "deepspeed.json", "paths.json", "persons.json", "scores.json", "report.html"),
    *("metrics.jsonl", "generations.jsonl", "reference.safetensors", "model", "checkpoints", "wandb"),
}
_CACHE_ENTRY = re.compile(r"dataset_.*_blk\d+_samples\w+_[0-9a-f]{16}")
_ABOUT_DATA = re.compile(r"(readme|licen[cs]e|notice|_success)(\.\w+)?|dataset_infos?\.json|.*\.(md|py|sh)", re.I)


def expand(paths: Iterable[Path]) -> list[Path]:
    """Each path's files. Those of a folder or a pattern come in natural order, without hidden ones or our outputs."""
    return [file for path in paths for file in _files_of(path)]


def record_files(paths: Iterable[Path]) -> list[Path]:
    """As `expand`, without the notes, licences and pictures that lie beside the data in a folder."""
    files = []
    for path in paths:
        found = [file for file in _but_pictures([path]) if not (path.is_dir() and _ABOUT_DATA.fullmatch(file.name))]
        if not found:
            raise UserError(f"{'The folder ' * path.is_dir()}{path} holds no data files.")
        if saved := next(
            (file.parent for file in found if file.suffix == ".arrow" and is_saved_split(file.parent)), None
        ):
            raise UserError(
                f"save_to_disk wrote {saved}. To train or evaluate on it, name that folder itself. For `generate`, "
                "write it as JSON Lines with `to_json`."
            )
        files += found
    return files


def is_picture(file: Path) -> bool:
    return file.suffix.lower() in PICTURE_SUFFIXES


def _but_pictures(paths: Iterable[Path]) -> list[Path]:
    return [file for path in paths for file in _files_of(path) if file == path or not is_picture(file)]


class SplitFiles(NamedTuple):
    train: list[list[Path]]
    """The files of each entry of --data. An entry that is all of another split has none."""
    val: list[list[Path]]
    """Those of each entry of --val_data, or else of each entry of --data that has a validation split."""


def sort_by_split(settings: DataSettings, files_of: FilesOf = record_files) -> SplitFiles:
    """What to train on and what to validate on. The log names the files that are in neither."""
    groups = [[entry] for entry in settings.data] if settings.data_weights else [settings.data]
    marks = [_marks(group, files_of) for group in groups]
    train = [files for each in marks for files in _train_files(each, settings.split)]
    data = [entry for each in marks for entry in each]
    _check_has(data, settings.split, "--split")
    if settings.data_weights and settings.split == "train":
        _refuse_weight_of_held_out(settings.data, files_of)

    if settings.val_data:
        val = [_val_files(path, settings, files_of) for path in settings.val_data]
    elif settings.val_split in ("none", "any"):
        val = []
    elif settings.val_split:
        _check_has(data, settings.val_split, "--val_split", needed=True)
        val = [_in_split(entry, settings.val_split) for entry in data]
        if not without(chain(*train), chain(*val)) or (
            settings.split != "all" and set(chain(*val)) & set(chain(*train))
        ):
            raise UserError(f"--val_split {settings.val_split} is also trained on. Name another, or use --val_ratio.")
    else:
        val = [without(_in_split(entry, "val"), chain(*train)) for entry in data] if settings.val_ratio else []
    val = [files for files in val if files]
    if any(kept := [without(files, chain(*val)) for files in train]):
        train = kept
    if val and not settings.val_data:
        log.info("Validating on %s.", named(list(chain(*val))))
    _log_left_out(data, [*train, *val])
    return SplitFiles(train, val)


def files_in_split(paths: Sequence[Path], split: str, files_of: FilesOf = record_files) -> list[list[Path]]:
    """The files of each path that are in `split`, for a command that does not validate."""
    data = _marks(paths, files_of)
    _check_has(data, split, "--split")
    chosen = _train_files(data, split)
    _log_left_out(data, chosen)
    return chosen


def has_splits(paths: Sequence[Path]) -> bool:
    """Whether any file is named as held out."""
    return any(mark in ("val", "test") for entry in _marks(paths, _but_pictures) for mark in entry.values())


def _refuse_weight_of_held_out(paths: Sequence[Path], files_of: FilesOf) -> None:
    """A weight does not make training data of what would be held out without one."""
    splits = [set(entry.values()) for entry in _marks(paths, files_of)]
    held_out = [path for path, found in zip(paths, splits, strict=True) if found <= {"val", "test"}]
    if 0 < len(held_out) < len(paths):
        raise UserError(f"{held_out[0]} is named as held out, but has a weight. Leave it out, or add --split all.")


def _train_files(data: list[Marks], split: str) -> list[list[Path]]:
    found = {mark for entry in data for mark in entry.values()}
    if split == HELD_OUT:
        split = next((mark for mark in ("val", "test") if mark in found), "train")
    if split == "train" and len(found) == 1:  # on its own, test is just a name
        return [list(entry) for entry in data]
    if split == "train" and found == {"val", "test"}:
        raise UserError(f"{named(list(chain(*data)))} are all named val or test. Name what to take as --split.")
    return [_in_split(entry, split) if any(entry.values()) else list(entry) for entry in data]


def _val_files(path: Path, settings: DataSettings, files_of: FilesOf) -> list[Path]:
    [entry] = _marks([path], files_of)
    found, split = set(entry.values()), None if settings.val_split == "none" else settings.val_split
    if found == {None} or split == "any" or (not split and (len(found) == 1 or settings.split == "all")):
        return list(entry)
    if split:
        _check_has([entry], split, "--val_split", needed=True)
    elif "val" not in found and "train" in found:
        raise UserError(f"--val_data {path} has no validation split. Name the one to validate on as --val_split.")
    return _in_split(entry, split or ("val" if "val" in found else "train"))


def _in_split(entry: Marks, split: str) -> list[Path]:
    """A file that is named for no split is training data. One such as train_sft is looked for as it is spelled."""

    def is_in(file: Path, name: str) -> bool:
        if name in _SPLITS:
            return (entry[file] or "train") == _SPLITS[name]
        return name == "all" or bool(re.search(rf"\b{re.escape(name)}(?![a-z])", f"{file.parent.name}/{file.name}"))

    return [file for file in entry if any(is_in(file, name) for name in split.split("+"))]


def _check_has(data: list[Marks], split: str, flag: str, needed: bool = False) -> None:
    if "[" in split:
        raise UserError(f"{flag} {split}: only a data set can be sliced. Name the folder as hf:FOLDER.")
    for name in split.split("+") if needed or split not in ("train", HELD_OUT) else ():
        if not any(_in_split(entry, name) for entry in data):
            found = ", ".join(sorted({mark or "train" for entry in data for mark in entry.values()}))
            raise UserError(f"{flag} {split}: {named(list(chain(*data)))} has no split {name}, only {found}.")


def _log_left_out(data: list[Marks], used: list[list[Path]]) -> None:
    if others := without(chain(*data), chain(*used)):
        log.info("Left out, as named for another split: %s. --split all takes every file.", named(others))


def _marks(paths: Sequence[Path], files_of: FilesOf) -> list[Marks]:
    """The names that count are a file's own, its folders' below the entry, and a folder's beside another split's.

    A name that only holds the word, as test_prep.jsonl does, counts beside one that is named train, or beside the
    same name without it.
    """
    entries = [(_root(path), files_of([path])) for path in paths]
    parents = {file.parent for _, files in entries for file in files}
    folders = {folder for parent in parents for folder in (parent, *parent.parents) if _plainly(folder.name)}
    beside = {each for each in folders if any(o.parent == each.parent and o != each for o in folders)}

    def names(file: Path, root: Path) -> list[str]:
        return [_stem(file), *(folder.name for folder in file.parents if root in folder.parents or folder in beside)]

    named_so = [{file: names(file, root) for file in files} for root, files in entries]
    has_train = any(split_in(name) == "train" for entry in named_so for each in entry.values() for name in each)
    stems = {tuple(_words(_stem(file))) for _, files in entries for file in files}

    def counts(name: str) -> bool:
        return has_train or tuple(word for word in _words(name) if word not in _SPLITS) in stems

    def mark(names: list[str]) -> str | None:
        found = {_plainly(name) for name in names} - {None} or {split_in(name) for name in names if counts(name)}
        return next((split for split in ("test", "val", "train") if split in found), None)

    return [{file: mark(names) for file, names in entry.items()} for entry in named_so]


def _root(path: Path) -> Path:
    """The folder that a pattern looks in."""
    return path if path.exists() else Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))


def _stem(file: Path) -> str:
    return re.sub(r"(\.(jsonl?|ndjson|[ct]sv|txt))?\.\w+$", "", file.name, flags=re.I)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"-of-\d+-[0-9a-f]+$", "", name.lower()))


def _parted_words(name: str) -> list[str]:
    """TrainData, testset and devtest are two words each, and held_out is one."""
    plain = normalize("NFKC", name).replace("_", " ")
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=dev)(?=test)|(?=set\b|data(set)?\b)", " ", plain)
    return _words(re.sub(r"(?i)(?<=held|hold)[- ](?=out)", "", parted))


def _plainly(name: str) -> str | None:
    """The split that a name ends in, as test, wiki.valid, dev_set and web_val_000001 do."""
    return next((_SPLITS.get(word) for word in reversed(_parted_words(name)) if word not in _FILLERS), None)


@lru_cache(maxsize=1024)
def split_in(name: str) -> str | None:
    """train, val or test, for a name such as test_sft. The last counts, as a data set's name may hold one too."""
    return next((_SPLITS[word] for word in reversed(_parted_words(name)) if word in _SPLITS), None)


def without(files: Iterable[Path], held_out: Iterable[Path]) -> list[Path]:
    """`files` but for those held out, under whatever name."""
    places = {file.resolve() for file in held_out}
    return [file for file in files if file.resolve() not in places]


def names_splits(choice: str | None) -> bool:
    """Whether a --split or --val_split holds only the usual names, as train+dev does."""
    return choice is not None and all(name in _SPLITS for name in choice.split("+"))


def split_of(path: Path) -> str | None:
    """The split that a file's own name holds a whole word for. Stored runs rely on exactly this."""
    return next((_SPLITS[word] for word in reversed(_words(path.stem)) if word in _SPLITS), None)


def named(paths: Sequence[Path | str]) -> str:
    return f"{paths[0]} and {len(paths) - 1:,} more" if len(paths) > 1 else str(paths[0])


def _natural_order(path: Path) -> list[tuple[int, str]]:
    """A sort key under which part_9 comes before part_10."""
    return [(int(digits), "") if digits else (-1, text) for digits, text in re.findall(r"(\d+)|(\D+)", str(path))]


def check_run_is_apart(output_dir: Path, paths: Iterable[Path]) -> None:
    """Files in a run's folder are no part of a data folder around it, so the run would lose them as it began."""
    run = output_dir.resolve()
    for path in (path for path in paths if run.is_dir() and _root(path).resolve() in run.parents):
        if file := next((file for file in _files_of(path) if file.parent.resolve().is_relative_to(run)), None):
            raise UserError(f"--output_dir {output_dir} holds {file}, which is data of {path}. Choose another folder.")


def holds_outputs(folder: Path) -> bool:
    return len(_files_of(folder)) < len(_found(folder))


def _found(path: Path) -> list[Path]:
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    return [file for file in map(Path, glob.iglob(pattern, recursive=True)) if file.is_file()]  # noqa: PTH207


def _files_of(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not (found := _found(path)):
        raise UserError(f"The folder {path} is empty." if path.is_dir() else f"The data file {path} does not exist.")
    if not (files := _without_outputs(found, _root(path))):
        raise UserError(f"{path} holds no data, only runs, models or caches. To read a file of those, name it.")
    return sorted(files, key=_natural_order)


def _without_outputs(files: list[Path], root: Path) -> list[Path]:
    """Runs, models and cache entries below `root` are left out whole. Data may lie in a run that is `root` itself."""
    own = {root / name for name in _OF_A_RUN} if _is_run(root) else set()

    @cache
    def is_output(folder: Path) -> bool:
        if root not in folder.parents:
            return False
        is_model = any(folder.glob("*config.json")) and any(folder.glob("*.safetensors"))
        is_cached = bool(_CACHE_ENTRY.fullmatch(folder.name))
        return is_output(folder.parent) or folder in own or is_model or is_cached or _is_run(folder)

    return [file for file in files if file not in own and not is_output(file.parent)]


def _is_run(folder: Path) -> bool:
    """If its own state is lost, a checkpoint's still tells."""
    for state in chain([folder / "state.json"], folder.glob("checkpoints/step-*/state.json")):
        with suppress(OSError), state.open("rb") as file:
            if b'"total_batch_size"' in (start := file.read(1 << 20)) and b'"wandb_id"' in start:
                return True
    return False
