"""The data's pictures, known by a hash of their bytes. Files stay where they are, and other bytes are kept once."""

import hashlib
import io
import json
import os
import stat
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

from shardtune.configs.pictures import PictureSettings
from shardtune.configs.text import printable
from shardtune.data.io.workers import map_ahead
from shardtune.data.pictures.decoding import BadPictureError, check, decoded
from shardtune.data.pictures.places import Places

if TYPE_CHECKING:
    from PIL.Image import Image

Source = str | bytes
"""A path as a record gives it, or the bytes that it holds."""

_ROW = np.dtype([("digest", "V16"), ("size", "<i8"), ("start", "<i8"), ("name", "<i4"), ("is_file", "?")])
"""At `start` in the file of bytes lie so many bytes of its name, and then, unless that is its path, its own."""
_TABLE, _BYTES, _LISTING = "pictures.table", "pictures.bytes", "pictures.listing"
_MISSING = b"\0"
_LINES_AT_ONCE, _THREADS = 32, 8
"""For files that are on the hub, or on a slow file system."""


class Picture(NamedTuple):
    """One on its way from the worker that read its record to the table."""

    name: str
    digest: bytes = b""
    size: int = 0
    content: bytes = b""
    """Nothing for a file, whose name is its path."""


class Pictures:
    """It holds its files open, so it outlives their folder. Threads and forks may share it."""

    def __init__(self, folder: Path, most_pixels: int, fingerprint: str) -> None:
        self.most_pixels, self.fingerprint = most_pixels, fingerprint
        self.table = np.memmap(folder / _TABLE, _ROW, "r")
        self.descriptor = os.open(folder / _BYTES, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def __len__(self) -> int:
        return len(self.table)

    def digest(self, number: int) -> str:
        return bytes(self.table["digest"][number]).hex()

    def name(self, number: int) -> str:
        """Its path, or the record that first holds it."""
        return printable(self._name(number).decode(errors="replace"))

    def image(self, number: int) -> "Image":
        digest, size, start, name_size, is_file = self.table[number].item()
        name = f"The picture {self.name(number)}"
        if is_file:
            with _regular_file(Path(os.fsdecode(self._name(number))), name) as file:
                content = file.read(size + 1)
        else:
            content = os.pread(self.descriptor, size, start + name_size)
        if _digest(io.BytesIO(content)) != digest:
            raise BadPictureError(f"{name} has changed since the data was read.")
        return decoded(io.BytesIO(content), name, self.most_pixels)

    def _name(self, number: int) -> bytes:
        _, _, start, name_size, _ = self.table[number].item()
        return os.pread(self.descriptor, name_size, start)


class PictureWriter:
    """`find` may be called in forks. `add` is called in order, in the process that made it."""

    def __init__(self, settings: PictureSettings, folder: Path, files: ExitStack) -> None:
        self.folder, self.files, self.most_pixels = folder, files, settings.max_image_pixels
        self.places, self.numbers, self.uses = Places(settings.image_dir), dict[bytes, int](), hashlib.sha256()
        self._hashed = lru_cache(maxsize=1 << 14)(self._hash)

    def find(self, source: Source, data_file: Path, place: str) -> Picture:
        if isinstance(source, str):
            return self._hashed(self.places.path(data_file, source))
        check(io.BytesIO(source), "a picture in it", self.most_pixels)
        return Picture(f"in {place}", _digest(io.BytesIO(source)), len(source), source)

    def add(self, picture: Picture, record: int) -> int:
        """Gives its number."""
        self.uses.update(picture.digest + record.to_bytes(8))
        if not self.numbers:
            self.table, self.bytes = (self.files.enter_context((self.folder / n).open("wb")) for n in (_TABLE, _BYTES))
        if picture.digest not in self.numbers:
            self.numbers[picture.digest], name = len(self.numbers), os.fsencode(picture.name)
            row = (picture.digest, picture.size, self.bytes.tell(), len(name), not picture.content)
            self.table.write(np.array([row], _ROW).tobytes())
            self.bytes.writelines([name, picture.content])
        return self.numbers[picture.digest]

    def finish(self) -> Pictures | None:
        if not self.numbers:
            return None
        self.table.flush()
        self.bytes.flush()
        self.numbers.clear()
        return Pictures(self.folder, self.most_pixels, self.uses.hexdigest()[:32])

    def _hash(self, path: Path) -> Picture:
        name = f"the picture {printable(str(path))}"
        with _regular_file(path, name, " --image_dir says where paths start.") as file:
            check(file, name, self.most_pixels)
            file.seek(0)
            return Picture(str(path), _digest(file), file.tell())


class PictureListing:
    """In place of a writer, it opens no picture, and only notes which files the data names."""

    def __init__(self, data_files: Sequence[Path], folder: Path, files: ExitStack) -> None:
        self.folder, self.files = folder, files
        self.data_files = {path: number for number, path in enumerate(data_files)}
        self.listing: IO[str] | None = None

    def find(self, source: Source, data_file: Path, place: str) -> Picture:
        return Picture(json.dumps([self.data_files[data_file], source]) + "\n" if isinstance(source, str) else "")

    def add(self, picture: Picture, record: int) -> int:
        self.listing = self.listing or self.files.enter_context((self.folder / _LISTING).open("w"))
        self.listing.write(picture.name)
        return 0

    def finish(self) -> None:
        return None


def state_of_files(folder: Path, data_files: Sequence[Path], settings: PictureSettings, may_lack: bool) -> str:
    """A digest of the files that are listed in `folder`, which changes when one is moved, written, made or removed.

    Unless the data `may_lack` some, it ends at the first that is missing, so the hub is not asked for all in vain.
    """
    places, state = Places(settings.image_dir), hashlib.sha256()

    @lru_cache(maxsize=1 << 14)
    def state_of(line: str) -> bytes:
        number, written = json.loads(line)
        try:
            found = (path := places.path(data_files[number], written)).stat()
        except (OSError, BadPictureError):
            return _MISSING
        return repr((str(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns)).encode()

    with (folder / _LISTING).open() as lines:
        at_once = iter(lambda: list(islice(lines, _LINES_AT_ONCE)), [])
        for states in map_ahead(lambda some: b"".join(map(state_of, some)), at_once, threads=_THREADS):
            state.update(states)
            if _MISSING in states and not may_lack:
                break
    return state.hexdigest()


def _digest(file: io.BufferedReader | io.BytesIO) -> bytes:
    return hashlib.file_digest(file, "sha256").digest()[:16]


@contextmanager
def _regular_file(path: Path, name: str, if_missing: str = "") -> Iterator[io.BufferedReader]:
    """To open a pipe or a device could take for ever."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise BadPictureError(f"{name} is no regular file.")
        with path.open("rb") as file:
            yield file
    except FileNotFoundError as error:
        raise BadPictureError(f"{name} does not exist.{if_missing}") from error
    except OSError as error:
        raise BadPictureError(f"{name} cannot be read: {error.strerror or error}.") from error
