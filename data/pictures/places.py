"""Where the paths in a data file lead."""

from pathlib import Path


class Places:
    def __init__(self, image_dir: Path | None) -> None:
        self.image_dir = image_dir

    def path(self, data_file: Path, written: str) -> Path:
        return (self.image_dir or data_file.absolute().parent) / written
