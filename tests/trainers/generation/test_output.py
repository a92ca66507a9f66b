"""An answered file is the input, byte for byte, with the replies added."""

from pathlib import Path

import pyarrow as arrow
import pyarrow.parquet as parquet
import pytest

from shardtune.configs.generate import GenerateSettings
from shardtune.data.dialogue.render.parsing import Reply
from shardtune.trainers.generation.exam import Exam


@pytest.fixture
def answered(models):
    def answer(name):
        exam = Exam(GenerateSettings.parse({"model": models(), "data": name, "output": f"out/{name}"}))
        exam.write_replies([[Reply("é")] for _ in exam.questions])
        return Path("out", name)

    return answer


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"prompt":"a\\/b","id":1.10,"n":1e400«, "continuations": ["é"]»}\r\n'),
        ("a.jsonl", '{"prompt": "\\u00e9"«, "continuations": ["\\u00e9"]»}\n'),
        ("a.json", '[\n\t{\n\t\t"prompt": "a", "ids": [1,2]«,\n\t\t"continuations": [\n\t\t\t"é"\n\t\t]»\n\t}\n]'),
        ("a.csv", '"prompt",id«,continuations»\r\n"a\nb",007«,"[""é""]"»\r\n'),
    ],
)
def test_all_but_the_replies_stays_as_it_was_written(answered, name, text, encoding):
    before = text.split("«")[0] + "".join(part.partition("»")[2] for part in text.split("«")[1:])
    Path(name).write_bytes(before.encode(encoding))
    assert answered(name).read_bytes() == text.replace("«", "").replace("»", "").encode(encoding)


def test_answering_again_leaves_nothing_of_the_earlier_replies(answered):
    Path("a.jsonl").write_text('{"continuations": ["x", "y"], "continuation_reasoning": ["x", "y"], "prompt": "a"}')
    expected = '{"continuations": ["é"], "continuation_reasoning": [""], "prompt": "a"}'
    assert answered("a.jsonl").read_text() == expected


def test_a_nested_parquet_column_keeps_its_types(answered):
    fields = [("role", arrow.string()), ("text", arrow.string()), ("votes", arrow.int8())]
    kind = arrow.list_(arrow.struct(fields))
    replies = arrow.array([[{"role": "assistant", "text": "b", "votes": 3}]], kind)
    parquet.write_table(arrow.table({"role": ["prompter"], "text": ["a"], "replies": replies}), "a.parquet")
    column = parquet.read_table(answered("a.parquet"))["replies"]
    assert column.to_pylist() == [[{"role": "assistant", "text": "b", "votes": 3, "continuations": ["é"]}]]
    assert column.type.value_type.field("votes").type == "int8"
