"""python -m benchmarks.tokens [prepare] [loader] [open] [cache] [--scale 0.1]

The speed of the token path, each part beside its baseline. The text is the Dolly slice and Tiny Shakespeare, repeated.
"""

import argparse
import json
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks.measure import CORPORA, best_seconds, print_table, run_measured
from benchmarks.turns import median_seconds
from shardtune.configs.tokens import PrepareSettings
from shardtune.configs.train import TrainSettings
from shardtune.data.dialogue.preparation import prepare_dialogues
from shardtune.data.dialogue.render.template import PLAIN_TEMPLATE, ChatTemplate
from shardtune.data.examples import Layout
from shardtune.data.storage.block_checksums import ChecksumWriter
from shardtune.data.storage.cache import SETTLED_SECONDS
from shardtune.data.tokenizer import load_tokenizer
from shardtune.data.tokens.corpus import open_corpus
from shardtune.data.tokens.manifest import TokenManifest, checksums_path, manifest_path
from shardtune.data.tokens.preparation import prepare_shards
from shardtune.data.tokens.stream import Stream
from shardtune.data.tokens.windows import Windows
from shardtune.data.tokens.writer import BLOCK_BYTES, write_shards

VOCAB_SIZE, LENGTH, BATCH_SIZE, WINDOWS_A_STEP = 50_257, 1024, 16, 512


def write_text(path, characters):
    """As JSON Lines, or as one text. Returns the documents."""
    play = (CORPORA / "tiny_shakespeare" / "input.txt").read_text()
    records = map(json.loads, (CORPORA / "dolly" / "dolly_slice.jsonl").read_text().splitlines())
    texts = [play[start : start + 4000] for start in range(0, len(play), 4000)]
    texts += [f"{record['instruction']}\n{record['context']}\n{record['response']}" for record in records]
    texts = list(islice(cycle(texts), int(characters * len(texts) / sum(map(len, texts)))))
    with path.open("w") as file:
        file.writelines(texts if path.suffix == ".txt" else (json.dumps({"text": text}) + "\n" for text in texts))
    return texts


def prepare(folder, scale):
    tokenizer = load_tokenizer("gpt2")
    texts = write_text(folder / "text.jsonl", 40e6 * scale)
    write_text(folder / "text.txt", 40e6 * scale)
    batches = [texts[start : start + 1000] for start in range(0, len(texts), 1000)]

    def in_batches(encode):
        for batch in batches:
            encode(batch, add_special_tokens=False)

    def prepare_file(name):
        return prepare_shards(PrepareSettings(data=[str(folder / name)], output_dir=folder / "out", overwrite=True))

    tokens = prepare_file("text.jsonl").total_tokens
    ways = {
        "`tokenizer(batch)`, text in memory": partial(in_batches, tokenizer),
        "its Rust core alone, ids never fetched": partial(in_batches, tokenizer.backend_tokenizer.encode_batch_fast),
        "`prepare`, JSON Lines": partial(prepare_file, "text.jsonl"),
        "`prepare`, one text file": partial(prepare_file, "text.txt"),
    }
    seconds = dict(zip(ways, median_seconds(ways.values(), turns=3), strict=True))
    own = next(iter(seconds.values()))
    rows = [[name, f"{tokens / each / 1e6:.2f}", f"{own / each:.0%}"] for name, each in seconds.items()]
    print_table([f"{tokens:,} tokens", "M tokens/s", "of the tokenizer's"], rows)

    rows = []
    for megabytes in (10 * scale, 100 * scale):
        write_text(folder / "text.jsonl", megabytes * 1e6)
        flags = ["--data", folder / "text.jsonl", "--output_dir", folder / "out", "--overwrite"]
        usage = run_measured([sys.executable, "-m", "shardtune.launch.prepare", *flags])
        rows.append([f"{megabytes:g} MB", f"{usage.seconds:.1f}", f"{usage.private_bytes / 2**20:.0f}"])
    print_table(["`prepare` as a command", "seconds", "peak private MiB"], rows)


def corpus_of(data):
    return open_corpus(TrainSettings.parse({"data": data, "val_ratio": 0}), VOCAB_SIZE, get_tokenizer=None)


def write_set(folder, ids, shards):
    """With a manifest and checksums, as `prepare` writes them. The folder bare holds links to the shards alone."""
    bare = folder / "bare"
    bare.mkdir(parents=True)
    checksums = ChecksumWriter(checksums_path(manifest_path(folder, "web")), BLOCK_BYTES)
    written = write_shards([ids], ids.dtype, folder, len(ids) // shards, checksums)
    for shard in written:
        path = (folder / shard.file).rename(folder / f"web_train_{shard.file}")
        (bare / path.name).hardlink_to(path)
        shard.file = path.name
    facts = {"tokenizer": "gpt2", "vocab_size": VOCAB_SIZE, "vocab_sha256": "", "end_of_text_id": 0, "dtype": "uint16"}
    facts |= {"documents": 1, "dropped": {}, "total_tokens": len(ids), "shards": written}
    TokenManifest(**facts, checksums=checksums.finish()).write(manifest_path(folder, "web"))
    return [corpus_of(place / "*.npy").train.shards for place in (folder, bare)]


def loader(folder, scale, turns=5):
    rng = np.random.default_rng(0)
    ids = rng.integers(VOCAB_SIZE, size=int(200e6 * max(scale, 0.2)), dtype=np.uint16)
    ids.tofile(folder / "train.bin")

    def as_nanogpt():
        """Its `get_batch`, on NumPy alone, for a tenth of an epoch."""
        for _ in range(len(ids) // LENGTH // BATCH_SIZE // 10):
            data = np.memmap(folder / "train.bin", np.uint16, "r")
            starts = rng.integers(len(data) - LENGTH, size=BATCH_SIZE)
            for shift in (0, 1):
                np.stack([data[start + shift : start + shift + LENGTH].astype(np.int64) for start in starts])

    def first_epoch(shards, seed, ranks):
        """Of the first rank. Nothing is open or verified yet."""
        windows, step = Windows(Stream.of(shards), LENGTH, VOCAB_SIZE, seed), WINDOWS_A_STEP * ranks
        for start in range(0, len(windows), step):
            windows.rank_batches(1, range(len(windows))[start : start + step], Layout(BATCH_SIZE, 0, ranks))

    [seconds] = median_seconds([as_nanogpt], turns)
    rows = [["nanoGPT's `get_batch`, 1 file", f"{len(ids) / 10 / seconds / 1e6:.0f}", "", ""]]
    for shards in (1, 100, 10_000):
        sets = write_set(folder / str(shards), ids, shards)
        for order, seed, ranks in (("shuffled", 0, 1), ("in sequence", None, 1), ("shuffled, one rank of 8", 0, 8)):
            checked, bare = median_seconds([partial(first_epoch, each, seed, ranks) for each in sets], turns)
            rates = [f"{len(ids) / ranks / each / 1e6:.0f}" for each in (checked, bare)]
            rows.append([f"shards: {shards:,}, {order}", *rates, f"{checked / bare - 1:.0%}"])
    print_table([f"an epoch of {len(ids):,} warm tokens", "M tokens/s", "without checksums", "their cost"], rows)


def opening(folder, scale):
    """The shards are sparse files of 100M tokens each."""
    rows, made = [], 0
    for shards in (int(1000 * scale), int(10_000 * scale)):
        for index in range(made, shards):
            np.lib.format.open_memmap(folder / f"web_train_{index}.npy", "w+", np.uint16, (100_000_000,))
        made = shards

        def first_step():
            windows = Windows(corpus_of(folder).train, LENGTH, VOCAB_SIZE, seed=0)
            windows.rank_batches(1, range(WINDOWS_A_STEP), Layout(BATCH_SIZE))

        plain = best_seconds(lambda: [len(np.load(path, mmap_mode="r")) for path in folder.iterdir()], repeats=2)
        seconds = best_seconds(first_step, repeats=2)
        tracemalloc.start()
        first_step()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        rows.append([f"{shards:,}", f"{shards * 1e8:.0e}", f"{plain:.2f}", f"{seconds:.2f}", f"{peak / 2**20:.0f}"])
    print_table(["shards", "tokens", "`np.load` of each, s", "open, check and first step, s", "peak MiB"], rows)


def cache(folder, scale):
    tokenizer = load_tokenizer("gpt2")
    tokenizer.chat_template = PLAIN_TEMPLATE
    template, samples = ChatTemplate(tokenizer), int(20_000 * scale)
    with (folder / "chat.jsonl").open("w") as file:
        for number, text in enumerate(islice(cycle(write_text(folder / "text.jsonl", 4 * LENGTH * samples)), samples)):
            item = {"context": [{"source": "other", "content": f"{number}. {text[:400]}"}], "continuation": text[-200:]}
            print(json.dumps(item), file=file)

    def settings(name):
        return TrainSettings.parse({"data": folder / name, "cache_dir": folder, "max_length": LENGTH, "val_ratio": 0})

    def open_text():
        stream = open_corpus(settings("text.jsonl"), VOCAB_SIZE, lambda: tokenizer).train
        return Windows(stream, LENGTH, VOCAB_SIZE)

    time.sleep(SETTLED_SECONDS)  # the digest of a file that is still being written is not remembered
    rows = []
    for name, work in (
        ("chat", lambda: prepare_dialogues(settings("chat.jsonl"), template).train),
        ("text", open_text),
    ):
        cold, warm = best_seconds(work, repeats=1), best_seconds(work, repeats=1)
        megabytes = (folder / f"{name}.jsonl").stat().st_size / 1e6
        rows.append([f"{name}, {megabytes:.0f} MB", f"{len(work()):,}", f"{cold:.1f}", f"{warm:.3f}"])
    print_table(["data", "samples", "cold, s", "warm, s"], rows)


if __name__ == "__main__":
    parts = {"prepare": prepare, "loader": loader, "open": opening, "cache": cache}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="|".join(parts))
    parser.add_argument("--scale", type=float, default=1.0)
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch), arguments.scale)
