"""Text -> a set of token shards with its manifest."""

import glob
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from shardtune.configs.errors import UserError
from shardtune.configs.tokens import PrepareSettings
from shardtune.data.io.files import warn_of_mixed_splits
from shardtune.data.storage.atomic import flush_to_disk, staging
from shardtune.data.tokenizer import load_tokenizer, vocabulary_digest
from shardtune.data.tokens.documents import Document, read_documents, stream_documents, text_files
from shardtune.data.tokens.encoding import DocumentEncoder
from shardtune.data.tokens.manifest import ListedShard, TokenManifest, manifest_path, name_of_set
from shardtune.data.tokens.writer import write_shards

_HUB = re.compile(r"^hf:(//datasets/)?")


def prepare_shards(settings: PrepareSettings) -> TokenManifest:
    folder, name = settings.output_dir, settings.name or name_of_data(settings.data[0])
    sources = [_documents(source, settings) for source in settings.data]
    if (old := _shards_of(folder, name)) and not settings.overwrite:
        raise UserError(f"{old[0]} exists already. Choose another --name or --output_dir, or add --overwrite.")
    tokenizer = load_tokenizer(settings.tokenizer, settings.trust_remote_code)
    encoder = DocumentEncoder(tokenizer, settings.add_bos)

    draft = folder / f".{name}.draft"
    with staging(draft, f"Another `prepare` is writing {name} into {folder}. Wait for it to end."):
        documents = islice(chain(*sources), settings.max_documents)
        shards = write_shards(encoder.encode(documents), encoder.dtype, draft, settings.shard_size)
        if not shards:
            raise UserError(f"There is no text in {', '.join(settings.data)}.")
        val_shards = min(settings.val_shards, len(shards) - 1)
        manifest = TokenManifest(
            tokenizer=settings.tokenizer,
            vocab_size=encoder.vocab_size,
            vocab_sha256=vocabulary_digest(tokenizer, encoder.vocab_size),
            end_of_text_id=encoder.end_of_text_id,
            dtype=encoder.dtype.name,
            documents=encoder.documents,
            dropped=encoder.dropped,
            total_tokens=sum(shard.tokens for shard in shards),
            shards=[
                shard.model_copy(update={"file": f"{name}_{'val' if index < val_shards else 'train'}_{shard.file}"})
                for index, shard in enumerate(shards)
            ],
        )
        _publish(draft, shards, manifest, folder, name)
    return manifest


def name_of_data(source: str) -> str:
    """A name for what is made of a file, folder, pattern or data set."""
    path = Path(_HUB.sub("", source)).absolute()
    name = next((part for part in reversed(path.parts) if not re.search(r"[*?]", part)), "")
    return re.sub(r"[^\w+-]+", "-", name.partition(".")[0]).strip("+-") or "tokens"


def _documents(source: str, settings: PrepareSettings) -> Iterator[Document]:
    """Files are looked for at once, and read later."""
    if _HUB.match(source):
        return stream_documents(_HUB.sub("", source), settings.subset, settings.split, settings.text_field)
    path = Path(source).expanduser().absolute()
    if re.fullmatch(r"[\w-]+/[\w-]+", source) and not path.parent.exists():
        raise UserError(f"The data file {path} does not exist. To stream from the Hugging Face hub, write hf:{source}.")
    files = text_files([path])
    warn_of_mixed_splits(files, "goes into the same shards as the training text. Prepare each split apart.")
    return (document for file in files for document in read_documents(file, settings.text_field))


def _shards_of(folder: Path, name: str) -> list[Path]:
    return sorted(path for path in folder.glob(f"{glob.escape(name)}_*.npy") if name_of_set(path) == name)


def _publish(draft: Path, written: list[ListedShard], manifest: TokenManifest, folder: Path, name: str) -> None:
    """The manifest comes before its shards, so that a run killed in between leaves a set that is seen to lack some."""
    flush_to_disk(*(draft / shard.file for shard in written))
    for old in _shards_of(folder, name):
        old.unlink()
    manifest.write(manifest_path(folder, name))
    for shard, listed in zip(written, manifest.shards, strict=True):
        (draft / shard.file).rename(folder / listed.file)
