"""A model's folder without the weights. A job makes it once, as the background cannot ask a model in training."""

import shutil
from collections.abc import Callable
from pathlib import Path

from shardtune.data.storage.atomic import replacing
from shardtune.trainers.checkpoints.listing import Listing, fault_of, files_in


class Description:
    def __init__(self, folder: Path) -> None:
        self.folder, self.listing = folder, Listing(folder)

    def write(self, describe: Callable[[Path], None]) -> None:
        with replacing(self.folder, as_folder=True) as draft:
            describe(draft)
            self.listing = Listing(draft)
            self.listing.add(files_in(draft))

    def copy_to(self, target: Path) -> None:
        """The copy is checked, since it is about to get checksums of its own."""
        shutil.copytree(self.folder, target, dirs_exist_ok=True)
        for name, size in self.listing.sizes.items():
            if fault := fault_of(target / name, size, self.listing.checksums[name]):
                raise OSError(f"{self.folder / name} {fault}")

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
