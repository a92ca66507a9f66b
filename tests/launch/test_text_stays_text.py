"""Users' text never steers the terminal, and a file past a limit is refused before it fills the memory."""

import gzip
import re

import pytest

from shardtune.configs.errors import UserError
from shardtune.configs.text import read_text
from shardtune.data.io import json_values, tables
from shardtune.data.io.records import read_records
from shardtune.data.tokens.documents import read_documents
from tests.support import tiny

STEERING = "\x1b[2J\x9b\u202e"


def test_escapes_in_labels_keys_and_file_names_are_shown_and_not_obeyed(shardtune, models, tmp_path):
    table = tmp_path / f"rows{STEERING}.csv"
    table.write_text("x,kind\n" + "".join(f"{n},{STEERING}{'ab'[n % 2]}\n" for n in range(20)))
    record = {"prompt": "a", "completion": STEERING, f"note{STEERING}": "Some words."}
    runs = [
        shardtune("shard", features=table, label_column="kind", output_dir=f"shards{STEERING}"),
        shardtune("shard", features=table, label_column="missing", output_dir="other"),
        shardtune("plan", model="mlp", data=table, label_column="kind"),
        shardtune("plan", model=models(), data=tiny.write_jsonl(tmp_path / "talk.jsonl", [record])),
        shardtune("preview", model=models(), data="talk.jsonl"),
    ]
    assert [run.status for run in runs] == [0, 2, 0, 0, 0]
    for run in runs:
        assert not re.search("[\x1b\x9b\u202e]", run.out + run.err)
        assert r"\x1b[2" in run.out + run.err


@pytest.mark.parametrize(
    ("name", "start", "filler", "limit"),
    [
        ("a.csv.gz", "a,b\n1,", "x", "row at line 2 has over"),
        ("a.csv.gz", 'a,b\n1,"', "x" * 99 + '","\n', "row at line .* has over"),
        ("a.csv.gz", "a,b\n", "," * 2000 + "\n", "line 2 has over 1,000 cells"),
        ("a.csv.gz", "a,b\n", "\n", "blank rows"),
        ("a.csv.gz", "a,b\n", " " * 9999 + "\n", "blank characters"),
        ("a.jsonl.gz", "{}\n", " ", "blank characters"),
        ("a.jsonl.gz", "", "\n", "blank characters"),
    ],
)
def test_a_file_that_unpacks_to_too_much_is_refused_before_its_end(name, start, filler, limit, tmp_path, monkeypatch):
    for module, constant in ((tables, "MAX_ROW_CHARS"), (tables, "MAX_BLANK_CHARS"), (json_values, "MAX_RECORD_CHARS")):
        monkeypatch.setattr(module, constant, 1 << 21)
    for constant in ("MAX_CELLS", "MAX_BLANK_ROWS"):
        monkeypatch.setattr(tables, constant, 1000)
    packed = gzip.compress((start + filler * (2**23 // len(filler))).encode(), compresslevel=1)
    (tmp_path / name).write_bytes(packed[:-8])  # reading to the end would find it cut off
    with pytest.raises(UserError, match=f"{name}: .*{limit}"):
        list(read_records(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "start", "read"),
    [
        ("a.jinja.gz", "", read_text),
        ("a.txt.gz", "", lambda path: list(next(read_documents(path, None, None)))),
        ("a.jsonl.gz", "{}\n{x", lambda path: list(read_records(path, on_bad=lambda fault: None))),
    ],
)
def test_so_is_a_template_raw_text_or_a_bad_record(name, start, read, tmp_path, monkeypatch):
    monkeypatch.setattr(json_values, "MAX_RECORD_CHARS", 1 << 20)
    (tmp_path / name).write_bytes(gzip.compress(start.encode() + b"\n" * 2**23, compresslevel=1)[:-8])
    with pytest.raises(UserError, match=f"{name}: .*characters.*the limit"):
        read(tmp_path / name)
