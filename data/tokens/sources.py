"""The files and streams that `prepare` is given -> one run of documents."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from shardtune.configs.errors import UserError
from shardtune.configs.hub import HubData
from shardtune.configs.tokens import PrepareSettings
from shardtune.data.hub.data_set import BrokenStreamError, DataSet, StreamPosition, at_commit
from shardtune.data.hub.download import download_path
from shardtune.data.io.files import warn_of_mixed_splits
from shardtune.data.tokens.documents import Document, documents_of, read_documents, text_columns, text_files
from shardtune.data.tokens.unfinished import Unfinished


class TextSources:
    def __init__(self, settings: PrepareSettings) -> None:
        """Local files are looked for at once, and read later."""
        self.settings = settings
        self.broken: BrokenStreamError | None = None
        self._sources = [HubData.named_by(source) or _local_files(source) for source in settings.data]

    def documents(self, done: Unfinished) -> Iterator[Document]:
        """Those after `done`. If a stream breaks, they end there, and `done` says where that was."""
        text_field, start = self.settings.text_field, done.source
        opened = [self._open(source, done) for source in self._sources[start:]]  # a wrong name is refused now
        columns = partial(text_columns, text_field=text_field)
        streams = {source: source.records(columns) for source in opened if isinstance(source, DataSet)}
        for index, source in enumerate(opened, start):
            if not isinstance(source, DataSet):
                yield from (document for file in source for document in read_documents(file, text_field, done.bad.add))
                continue
            source.position = done.position if index == start else StreamPosition()
            try:
                yield from documents_of(streams[source], text_field, done.bad.add)
            except BrokenStreamError as error:
                self.broken, done.source, done.position = error, index, source.position
                return

    def _open(self, source: HubData | list[Path], done: Unfinished) -> DataSet | list[Path]:
        if not isinstance(source, HubData):
            return source
        data = at_commit(source._replace(revision=source.revision or self.settings.data_revision), done.commits)
        if data.path:
            return _text_files(download_path(data))
        return DataSet(data, self.settings.subset, [self.settings.split])


def _local_files(source: str) -> list[Path]:
    path = Path(source).expanduser().absolute()
    if re.fullmatch(r"[\w-]+/[\w-]+", source) and not path.parent.exists():
        raise UserError(f"The data file {path} does not exist. To stream from the Hugging Face hub, write hf:{source}.")
    return _text_files(path)


def _text_files(path: Path) -> list[Path]:
    files = text_files([path])
    warn_of_mixed_splits(files, "goes into the same shards as the training text. Prepare each split apart.")
    return files
