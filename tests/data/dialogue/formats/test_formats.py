"""Each format, and files as people save them."""

import gzip
import json
import re
from pathlib import Path

import pytest

from shardtune.configs.errors import UserError
from tests.support import tiny
from tests.support.dialogues import make, messages, person
from tests.support.records import as_csv, as_parquet, saved
from tests.support.tiny import item

SAID = ("system: s", "user: a", "assistant: b", "user: c", "assistant: d")
ONE_CONVERSATION = {
    "items": item("o: a", "user: b", "o: c", continuation="d", task="s"),
    "nested": {"task": person("", item("o: a", "user: b", "o: c", continuation="d"), task="s")["task"]},
    "messages": messages(*SAID),
    "bare list": messages(*SAID)["messages"],
    "parts": messages(
        *SAID[:3],
        {"role": "user", "content": [{"type": "text", "text": ""}, {"type": "input_text", "text": "c"}]},
        {"role": "assistant", "content": [{"type": "text", "value": "d"}], "loss_weight": 1.0},
    ),
    "aliases": messages("Developer: s", " Human : a", "GPT: b", "USER: c", "model: d"),
    "sharegpt": {
        "System": "s",
        "conversations": [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate("abcd")],
    },
    "alpaca": {"system": "s", "history": [["a", "b"]], "instruction": "c", "input": "", "output": "d"},
    "completion": {"prompt": messages(*SAID[:-1])["messages"], "completion": messages(SAID[-1])["messages"]},
}
RECORDS = [messages(f"user: {text}", f"assistant: {text}!") for text in ("é, 日本\u2028\x85😀", 'a\n"b";\tc', "3")]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
PAIRS = [(f"u:{said[0]['content']}|a:", said[1]["content"]) for said in (record["messages"] for record in RECORDS)]


@pytest.mark.parametrize("name", ONE_CONVERSATION)
def test_each_format_gives_the_same_samples_from_each_kind_of_file(name):
    record = ONE_CONVERSATION[name]
    expected = [("s:s|u:a|a:", "b"), ("s:s|u:a|a:b|u:c|a:", "d")]
    assert make([record], extractor="continuation").pairs() == expected[1:]
    assert make(saved(json.dumps([record])), extractor="expanded").pairs() == expected
    if isinstance(record, dict):
        assert make(as_csv([record]), extractor="expanded").pairs() == expected
    if name not in ("bare list", "parts"):  # a column has one type
        assert make(as_parquet([record]), extractor="expanded").pairs() == expected


def test_the_manuals_examples_give_their_replies():
    page = (tiny.ROOT / "docs" / "formats.md").read_text(encoding="utf-8").partition("## Pictures")[0]
    targets = make(
        saved("".join(re.findall(r"```json\n(.*?)```", page, re.DOTALL))), extractor="continuation"
    ).targets()
    assert targets[:4] == ["Get your boots.", "2", "4.5", "Just after six."]
    assert targets[4:] == [
        "Four mm.",
        "Maud.",
        "La marée est haute.",
        "In 1874.",
        "The tern.",
        *["Please."] * 4,
        "A little.",
        "None.",
        "4",
        "4",
    ]


def test_instruction_records_put_their_input_after_the_instruction():
    records = [
        {"instruction": "a", "input": "b", "output": 1},
        {"instruction": "a", "context": "b", "response": "2", "category": "qa"},
        {"prompt": "a\n\nb", "completion": 3},
        {"context": "a\n\nb", "continuation": 4},
    ]
    expected = [("u:a\n\nb|a:", str(number)) for number in (1, 2, 3, 4)]
    assert make(records).pairs() == make(as_csv(records)).pairs() == expected


@pytest.mark.parametrize(
    "content",
    [
        "\r\n\r\n".join(LINES).encode("utf-8-sig"),
        "\r".join(LINES),
        "\n".join(["```json", "// mine", *LINES, "# end", "```"]),
        "\n".join(f'{{"id": 1, "chat": {line}}}' for line in LINES),
        "\n\ufeff".join(LINES),
        ",\n".join(LINES) + ",\n",
        *("\n".join(LINES).encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        gzip.compress("\n".join(LINES).encode("utf-16"), mtime=0),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        json.dumps(RECORDS[:1]) + json.dumps(RECORDS[1:]),
        json.dumps({"version": 1, "tags": [{"a": 1}], "data": RECORDS, "count": 3}),
        json.dumps({"conversations": RECORDS}),
        json.dumps({"result": {"rows": RECORDS}}),
        json.dumps(dict(enumerate(RECORDS))),
        json.dumps(
            [record | {"role": "Ann", "id": extra} for record, extra in zip(RECORDS, (1, "b", [None]), strict=True)]
        ),
    ],
    ids=lambda content: "",
)
def test_a_file_reads_alike_however_it_was_saved(content):
    assert make(saved(content, "misleading.csv")).pairs() == PAIRS


def test_a_table_may_hold_lists_as_python_prints_them():
    assert make(as_csv([record | {"id": 1} for record in RECORDS], repr, delimiter=";")).pairs() == PAIRS


def test_folders_patterns_and_several_files_are_read_in_natural_order():
    Path("parts").mkdir()
    files = [saved(line, f"parts/{number}.jsonl") for number, line in zip((2, 9, 10), LINES, strict=True)]
    for name in ("README.md", "LICENSE.txt", ".DS_Store"):
        saved("No data.", f"parts/{name}")
    made = [make(data) for data in (Path("parts"), Path("parts/*.jsonl"), files)]
    assert [each.pairs() for each in made] == [PAIRS] * 3
    assert len({each.prepared.entry.fingerprint for each in made}) == 1


@pytest.mark.parametrize(
    "columns",
    [["prompt=Q text", "completion=a"], "prompt=Q text, completion=a", {"Q text": "prompt", "a": "completion"}],
)
def test_columns_map_other_names(columns):
    assert make([{"Q text": "a", "A": "b", "instruction": "no"}], columns=columns).pairs() == [("u:a|a:", "b")]


@pytest.mark.parametrize(
    ("columns", "cause"), [("input=contxt", "no record has"), ("promt=a", "Did you mean prompt"), ("a", "FIELD=")]
)
def test_misspelt_columns_are_refused(columns, cause):
    with pytest.raises(UserError, match=cause):
        make([{"instruction": "a", "output": "b"}], columns=columns)


def test_columns_reach_inside_messages():
    record = {"log": [{"who": "user", "said": "a"}, {"who": "bot", "said": "b"}]}
    assert make([record], columns="messages=log,role=who,content=said").pairs() == [("u:a|a:", "b")]


def test_null_is_no_text_and_half_an_emoji_is_replaced():
    silent = [messages("user: a", {"role": "assistant", "content": none}) for none in (None, [], "", float("nan"))]
    made = make(
        [*silent, messages({"role": "user", "content": None}, "user: \ud83d", {"role": "assistant", "content": 0})]
    )
    assert (made.pairs(), made.counts.dropped) == ([("u:\ufffd|a:", "0")], {"empty_continuation": 4})


def test_turns_that_do_not_alternate_follow_the_rules_of_items():
    records = [
        messages("assistant: a", "user: b", "user: c", "assistant: d", "user: unanswered"),
        messages("user: e", "assistant: f", "assistant: g"),
        messages("user: h"),
        messages("system: i", "assistant: j"),
        messages("user: k", "system: l", "user: m", "assistant: n"),
    ]
    made = make(records, extractor="expanded")
    assert made.pairs() == [("a:a|u:b\nc|a:", "d"), ("u:e|a:", "f"), ("s:i|a:", "j"), ("u:k|s:l|u:m|a:", "n")]
    assert made.counts.dropped == {"context_ends_with_target": 1, "empty_continuation": 1}
    assert made.counts.truncated == {"after_last_reply": 1}


def test_a_reply_of_weight_zero_is_context_only():
    def reply(text, weight):
        return {"role": "assistant", "content": text, "weight": weight}

    record = messages("user: a", reply("b", 0), "user: c", reply("d", 1), "user: e", reply("f", 0))
    assert make([record], extractor="expanded").pairs() == [("u:a|a:b|u:c|a:", "d")]


def test_words_of_weight_zero_are_not_learnt_with_the_call_that_follows_them():
    words = {"role": "assistant", "content": "b", "weight": 0}
    record = messages("user: a", words, 'function_call: {"name": "tide"}', "observation: 6", "assistant: c")
    assert make([record], extractor="expanded").targets() == ["c"]


BAD_RECORDS = {
    '{"messages": [{"role": "user", "content": "cut': "broken JSON",
    '{"messages": [': "broken JSON",
    "42": "a record must be an object, but is 42",
    '{"question": "a", "answer": "b"}': "no known format has the keys question, answer.*--columns",
    '{"contxt": [], "continuation": "a"}': '"context" is missing',
    '{"context": [], "continuation": {"a": 1}}': '"continuation" must be text',
    '{"messages": "Hello"}': '"messages" must be a list',
    json.dumps(messages("user: a", "narrator: b")): r'"messages\[1\].role" is the unknown role "narrator"',
    json.dumps(messages({"role": "user", "content": [{"type": "image_url"}]})): ".*the model takes none",
    json.dumps(messages({"role": "gpt", "content": "a", "weight": -1})): '.*weight" is -1',
    json.dumps(messages("function_call: {broken")): '.*content" must be a list or an object',
    '{"a": ' * 101 + "1" + "}" * 101: "nested more than 100 levels",
    '{"a": ' * 100_000: "nested more than 100 levels",
}


@pytest.mark.parametrize(("line", "cause"), BAD_RECORDS.items(), ids=BAD_RECORDS.values())
def test_a_bad_record_is_named_and_stops_the_run_unless_it_is_to_be_skipped(line, cause):
    path = saved("\n".join([LINES[0], "", line, *LINES[1:]]))
    with pytest.raises(UserError, match=rf"data, record 2 \(line 3\): {cause}"):
        make(path)
    made = make(path, skip_bad_records=True)
    assert (made.pairs(), made.counts.dropped) == (PAIRS, {"bad_record": 1})


def test_a_bad_item_does_not_cost_the_persons_others():
    records = [person("Ann", item(), {"context": []}, item())]
    with pytest.raises(UserError, match=r'record 1 .*collections\[0\].data\[1\].continuation" is missing'):
        make(records)
    assert make(records, skip_bad_records=True).targets() == ["yes", "yes"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("prompt,completion\na,b\ncafé,c\n".encode("cp1252"), "data, line 3: not UTF-8 text"),
        ("prompt,completion\na,b\nc,d,e\nf,g\n", r"data, record 2 \(line 3\): 3 cells under 2 column names"),
        ("prompt,completion\na,b\nmore of b\nc,d\n", "1 cells under 2 column names"),
        (f'{{"chat": {LINES[0]}}}\n{{"chat": null}}', "line 2: this object does not wrap records"),
        (f'{{"a": {LINES[0]}, "b": {{"mesages": []}}}}', "record 2 .*no known format"),
        ("prompt,prompt\na,b\n", 'two columns are named "prompt"'),
        (json.dumps({"train": RECORDS, "test": RECORDS}), 'records under both "train" and "test"'),
        (json.dumps(RECORDS)[:-1], r"record 4 \(line 1\): broken JSON"),
        (gzip.compress(LINES[0].encode(), mtime=0)[:-12], "data is damaged or cut off"),
        (b"PAR1 and no more", "data is damaged or cut off"),
        (b"PK\x03\x04", "Excel workbook"),
        ("", "it holds no items"),
    ],
    ids=lambda content: "",
)
def test_an_ambiguous_or_damaged_file_is_refused(content, cause):
    with pytest.raises(UserError, match=cause):
        make(saved(content))


def test_the_limit_on_size_is_for_a_record_and_not_for_what_wraps_it(monkeypatch):
    monkeypatch.setattr("shardtune.data.io.json_values._READ_CHARS", 7)
    monkeypatch.setattr("shardtune.data.io.json_values.MAX_RECORD_CHARS", 200)
    assert make(saved(json.dumps({"count": 1234567890, "data": RECORDS * 9}))).pairs() == PAIRS * 9
    path = saved("\n".join([json.dumps(item(continuation="a" * 500)), *LINES]))
    with pytest.raises(UserError, match=r"record 1 .*longer than 200 characters"):
        make(path)
    assert make(path, skip_bad_records=True).pairs() == PAIRS


@tiny.needs_corpora
@pytest.mark.parametrize(
    ("name", "items", "samples"),
    [
        ("persona_chat/users.json", 997, 13_629),
        ("persona_chat/users_short.json", 997, 3_986),
        ("topical_chat", 150, 1_568),
        ("japanese_chat", 200, 3_002),
        ("openai_messages", 5, 8),
        ("messages_parts", 50, 50),
        ("sharegpt_fastchat", 500, 1_000),
        ("sharegpt_toolcall", 100, 335),
        ("alpaca_identity", 91, 91),
        ("dolly", 882, 882),
    ],
)
def test_the_public_corpora_give_their_known_counts(name, items, samples):
    made = make(tiny.SHARED / name, extractor="expanded", max_length=50_000)
    assert (made.counts.items, len(made.prepared.train), made.counts.truncated) == (items, samples, {})


def test_columns_that_can_only_be_meant_the_other_way_round_are_turned_with_a_warning(caplog):
    records = [{"question": "a", "answer": "b"}]
    turned = make(records, columns=["question=prompt", "completion=answer"])
    assert turned.ids() == make([{"prompt": "a", "completion": "b"}]).ids()
    assert "--columns question=prompt is read as prompt=question" in caplog.text
