"""Narrows a source's values chunk by chunk, and looks at them on the way."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtune.configs.errors import UserError
from shardtune.data.features.arrays import Source

_NARROWER = {np.dtype(np.float64): np.dtype(np.float32), np.dtype(np.int64): np.dtype(np.int32)}


@dataclass
class Conversion:
    source: Source
    keep_dtype: bool
    fill: float | None
    nans: int = 0
    infinities: int = 0
    first_bad_row: int | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        native = self.source.dtype.newbyteorder("=")
        return native if self.keep_dtype else _NARROWER.get(native, native)

    @property
    def row_bytes(self) -> int:
        return self.source.row_bytes // self.source.dtype.itemsize * self.dtype.itemsize

    def apply(self, chunk: NDArray[Any], start: int) -> NDArray[Any]:
        """`start` is the number of the chunk's first row."""
        with np.errstate(over="ignore"):
            values = chunk.astype(self.dtype, copy=False)
        if values.dtype.kind == "i" and values.itemsize < chunk.itemsize:
            self._refuse_overflow(values != chunk, chunk, start)
        elif values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            self._refuse_overflow(~finite & np.isfinite(chunk), chunk, start)
            nans = int(np.isnan(values).sum())
            self.nans, self.infinities = self.nans + nans, self.infinities + int((~finite).sum()) - nans
            if self.first_bad_row is None:
                self.first_bad_row = start + int(np.unravel_index(finite.argmin(), finite.shape)[0])
            if self.fill is not None:
                values = np.where(finite, values, self.dtype.type(self.fill))
        return values

    def note(self) -> str | None:
        if self.first_bad_row is None:
            return None
        outcome = "They are kept" if self.fill is None else f"They are replaced by {self.fill:g}"
        return (
            f"{self.source.origin} holds {self.nans:,} NaN and {self.infinities:,} infinite values, "
            f"the first in {self._place(self.first_bad_row)}. {outcome}."
        )

    def _refuse_overflow(self, overflows: NDArray[np.bool_], chunk: NDArray[Any], start: int) -> None:
        if overflows.any():
            at = np.unravel_index(overflows.argmax(), overflows.shape)
            raise UserError(
                f"{self.source.origin}, {self._place(start + int(at[0]))}: {chunk[at]} would overflow {self.dtype}. "
                "Scale the values, or give --keep_dtype."
            )

    def _place(self, row: int) -> str:
        return f"sample {self.source.keys[row]}" if self.source.keys else f"row {row} (counting from 0)"
