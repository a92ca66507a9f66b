"""Records saved as files, and files read as far as their samples, with no tokenizer."""

import csv
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pyarrow
import pyarrow.parquet

from shardtune.configs.train import TrainSettings
from shardtune.data.dialogue.corpus import DialogueCorpus
from shardtune.data.dialogue.counts import Counts
from shardtune.data.dialogue.formats.columns import read_renames
from shardtune.data.dialogue.formats.readers import Reader
from shardtune.data.io.files import record_files
from shardtune.data.io.records import refuse
from shardtune.data.pictures.marks import MARK
from shardtune.data.pictures.store import PictureWriter


def saved(content, name="data"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def as_json(value, name="data.json"):
    return saved(json.dumps(value, indent=1), name)


def as_lines(rows, name="data.jsonl"):
    return saved("".join(f"{json.dumps(row)}\n" for row in rows), name)


def as_csv(rows, cell=json.dumps, **dialect):
    with Path("table").open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)), **dialect)
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str | None) else cell(v) for k, v in row.items()} for row in rows)
    return Path("table")


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(rows)), "parquet")
    return Path("parquet")


SAVERS = (as_json, as_lines, as_csv, as_parquet)


def read_items(path, purpose="replies", **flags):
    """The items of a file, before any sample is made of them."""
    reader = Reader(
        read_renames(flags.get("columns", ()), flags.get("ignored", ())), "", Counts(), refuse, Path(), purpose
    )
    return list(reader.items([path]))


class Read:
    """`data` is a path or a list of records. Every reading checks that nothing is lost silently."""

    def __init__(self, data, takes_pictures=False, **flags):
        path = as_lines(data) if isinstance(data, list) else data
        settings = TrainSettings.parse({"data": path, "val_ratio": 0, "extractor": "expanded"} | flags)
        with ExitStack() as files:
            writer = PictureWriter(settings, Path(tempfile.mkdtemp(dir=".")), files) if takes_pictures else None
            purpose = "pairs" if settings.on_pairs else "replies"
            corpus = DialogueCorpus(settings, [record_files([path])], [], Path.cwd(), files, purpose, None, writer)
            self.samples, self.val = (
                [each.sample for each in corpus.samples(split, corpus.counts.dropped)] for split in ("train", "val")
            )
        self.pictures, self.conversations = corpus.pictures, corpus.conversations.tolist()
        self.counts = counts = corpus.counts
        self.notes = "\n".join(counts.notes(settings))
        assert counts.items + counts.derived == len(self.samples) + len(self.val) + counts.dropped.total()

    @property
    def dialogues(self):
        """Each sample as `u:question|a:reply`. A picture is shown by its width, as in `<3>`."""
        return [
            "|".join(f"{turn.role[0]}:{MARK.sub(self._width, turn.text)}" for turn in (*sample.context, sample.reply))
            for sample in self.samples
        ]

    def _width(self, mark):
        return f"<{self.pictures.image(int(mark[1])).width}>"

    @property
    def replies(self):
        return [sample.reply.text for sample in self.samples]
