"""One array in a file."""

import math
import mmap
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

from shardtune.configs.errors import RunError, UserError, first_line
from shardtune.configs.text import reading


@dataclass(frozen=True)
class StoredArray:
    """Where an array lies in a file. It holds no file open, so there may be thousands."""

    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int = 0
    fortran_order: bool = False

    @classmethod
    def of_npy(cls, path: Path) -> Self:
        with reading(path), path.open("rb") as file:
            stored = cls.from_header(file, path)
            size = os.fstat(file.fileno()).st_size
        if size < stored.end:
            raise UserError(f"{path} is cut short: it has {size:,} of its {stored.end:,} bytes. Copy or make it again.")
        return stored

    @classmethod
    def from_header(cls, file: IO[bytes], path: Path) -> Self:
        """Reads the header of the .npy format, and never a pickle."""
        try:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shape, fortran_order, dtype = read(file)
        except ValueError as error:
            raise UserError(f"{path} is not a .npy file ({first_line(error)}). Write it with numpy.save.") from error
        if dtype.hasobject:
            raise UserError(f"{path} holds pickled Python objects, which are never loaded. Save an array of numbers.")
        return cls(path, dtype, shape, file.tell(), fortran_order)

    @cached_property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def _name(self) -> bytes:
        return os.fsencode(self.path)

    def map(self) -> NDArray[Any]:
        if 0 in self.shape:  # an empty file cannot be mapped
            return np.empty(self.shape, self.dtype)
        self.check()
        try:
            with self.path.open("rb", buffering=0) as file:
                pages = mmap.mmap(file.fileno(), self.end, access=mmap.ACCESS_READ)
        except OSError as error:
            raise self._lost(error.strerror) from error
        return np.ndarray(self.shape, self.dtype, pages, self.offset, order="F" if self.fortran_order else "C")

    def read(self, start: int, count: int) -> NDArray[Any]:
        """Up to `count` values of a flat array. For a few, this is much quicker than mapping the file."""
        size = min(count, self.shape[0] - start) * self.dtype.itemsize
        try:
            descriptor = os.open(self._name, os.O_RDONLY)
            try:
                stored = os.pread(descriptor, size, self.offset + start * self.dtype.itemsize)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._lost(error.strerror) from error
        if len(stored) < size:
            raise self._lost("it has been cut short")
        return np.frombuffer(stored, self.dtype)

    def check(self) -> None:
        """Reading a mapped file that has shrunk would kill the process without a word."""
        try:
            size = os.stat(self._name).st_size  # noqa: PTH116 (Path.stat costs twice as much, in every batch)
        except OSError as error:
            raise self._lost(error.strerror) from error
        if size < self.end:
            raise self._lost("it has been cut short")

    def _lost(self, cause: str | None) -> RunError:
        return RunError(f"The data file {self.path} can no longer be read: {cause}. Put it back.")


def write_npy_header(file: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    """NumPy pads the header, so that a longer first axis can later be written over it."""
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
