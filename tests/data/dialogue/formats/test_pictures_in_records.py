"""Records with pictures, in every layout. N.png is N pixels wide, and is shown as <N>."""

import base64
import os
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from shardtune.configs.errors import UserError
from tests.support import tiny
from tests.support.dialogues import messages
from tests.support.pictures import draw, said
from tests.support.records import SAVERS, Read, as_csv, as_lines, as_parquet, saved

Seen = partial(Read, takes_pictures=True)


@pytest.fixture(autouse=True)
def drawn():
    for width in range(1, 5):
        draw(f"{width}.png", size=(width, 2))


def in_base64(name):
    return base64.b64encode(Path(name).read_bytes()).decode()


def asking(*parts, **fields):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"messages": [{"role": "user", "content": content}, said("assistant", "a")], **fields}


def sharegpt(*texts, **fields):
    turns = [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(texts)]
    return {"conversations": turns, **fields}


SLOT, TWO = {"type": "image"}, ["1.png", "2.png"]
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {"at": 1}}]}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "path": "2.png"}]}
LAYOUTS = {
    "trl": (asking(SLOT, "q", SLOT, images=TWO), "u:<1>q<2>|a:a"),
    "index": (asking(SLOT | {"index": 1}, "q", SLOT | {"index": 0}, images=TWO), "u:<2>q<1>|a:a"),
    "no marks": (messages("system: s", "user: q", "gpt: a", "user: r", "gpt: b", images=TWO), "u:<1><2>q|a:a|u:r|a:b"),
    "own and listed": (asking(SLOT | {"image": "3.png"}, SLOT, image="1.png"), "u:<3><1>|a:a"),
    "listed again": (asking(SLOT | {"image": "3.png"}, images=["3.png"]), "u:<3>|a:a"),
    "openai": (asking("q", {"type": "image_url", "image_url": {"url": "2.png", "detail": "low"}}), "u:q<2>|a:a"),
    "responses": (asking({"type": "input_image", "image_url": "2.png"}), "u:<2>|a:a"),
    "keys": (asking(SLOT | {"url": "1.png"}, SLOT | {"path": "2.png"}, {"image": "3.png"}), "u:<1><2><3>|a:a"),
    "llava": (sharegpt("<image>\nq", "a", image="2.png", id="7"), "u:<2>\nq|a:a"),
    "llama-factory": (sharegpt("q<image>", "a", "<image>r", "b", images=TWO), "u:q<1>|a:a|u:<2>r|a:b"),
    "alpaca": ({"instruction": "<image>q", "input": "<image>", "output": "a", "images": TWO}, "u:<1>q\n\n<2>|a:a"),
    "completion": ({"prompt": "q", "completion": "a", "Image Path": "3.png"}, "u:<3>q|a:a"),
    "pair": (
        {"prompt": [said("user", None, "q")], "chosen": "a", "rejected": "b", "images": ["4.png"]},
        "u:<4>q|a:a",
    ),
    "cauldron": ({"images": TWO, "texts": [{"user": "q", "assistant": "a", "source": "AI2D"}]}, "u:<1><2>q|a:a"),
    "rlaif-v": (
        {"image": "2.png", "question": "q", "chosen": "a", "rejected": "b", "image_path": "coco/9.jpg"},
        "u:<2>q|a:a",
    ),
    "named, with none": (asking("q", id="9.png", image=None), "u:q|a:a"),
    "item": ({"context": [{"source": "Ann", "content": "q"}], "continuation": "a", "image": "1.png"}, "u:<1>q|a:a"),
    "ollama": (messages({"role": "user", "content": "q", "images": TWO}, "gpt: a"), "u:<1><2>q|a:a"),
    "tool": (
        {"messages": [said("user", "q"), CALL, {"role": "user", "content": [RESULT]}, said("assistant", "a")]},
        "u:q|a:|t:<2>|a:a",
    ),
    "tag beside parts": (asking(SLOT, "<image>\nq", images=["1.png"]), "u:<1><image>\nq|a:a"),
    "tag in a reply": (sharegpt("<image>q", "Use <image>.", image="1.png"), "u:<1>q|a:Use <image>."),
    "tag spoken of": (sharegpt("<image> is what in SVG?", "a", images=[]), "u:<image> is what in SVG?|a:a"),
    "none": (asking("q", images=None, image=""), "u:q|a:a"),
    "an id": (asking("q", image=17), "u:q|a:a"),
    "forged": (sharegpt("\ud8010\ud802\ud803:2.png\ud804", "a", image="1.png"), "u:<1>?0??:2.png?|a:a"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_shows_its_pictures_in_their_places_in_any_kind_of_file(layout):
    record, expected = LAYOUTS[layout]
    for save in SAVERS[: 3 if layout == "forged" else None]:
        assert Seen(save([record])).dialogues[-1].replace("\ufffd", "?") == expected


def test_the_manuals_examples_show_their_picture():
    page = (tiny.ROOT / "docs" / "formats.md").read_text(encoding="utf-8").partition("## Pictures")[2]
    draw("a.jpg", size=(3, 3))
    asked = ["<3>Which bird?", "<3>", "<3>\nWhich bird?", "<3>Which bird?"]
    assert Seen(saved(page.split("```")[1].removeprefix("json"))).dialogues == [f"u:{q}|a:A tern." for q in asked]


def test_bytes_are_known_as_the_same_picture_however_they_are_written():
    text, url = in_base64("3.png"), f"data:image/png;base64,{in_base64('3.png')}"
    os.link("3.png", "a b.png")
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}},
        {"image": {"format": "png", "source": {"bytes": text}}},
        {"type": "image", "base64": text.rstrip("="), "mime_type": "image/png"},
        {"type": "image", "image": Path("a b.png").absolute().as_uri()},
    ]
    read = Seen([*map(asking, parts), asking(SLOT, image=url), asking(SLOT, images=[text])])
    assert (read.dialogues, len(read.pictures)) == (["u:<3>|a:a"] * 7, 1)
    assert read.pictures.name(0) == "in data.jsonl, record 1 (line 1)"


def test_a_table_mixes_bytes_paths_and_rows_without_a_picture():
    held = {"bytes": Path("2.png").read_bytes(), "path": "1.png"}
    cells = [[held, {"bytes": None, "path": "3.png"}], [], None, [{"bytes": None, "path": None}]]
    rows = [asking("q", images=cell) for cell in cells]
    assert Seen(as_parquet(rows)).dialogues == ["u:<2><3>q|a:a", *["u:q|a:a"] * 3]
    assert Seen(as_parquet([asking(SLOT | {"image": held}, "q")])).dialogues == ["u:<2>q|a:a"]
    assert Seen(as_csv([asking("q", images=TWO), asking("q")], cell=repr)).dialogues == ["u:<1><2>q|a:a", "u:q|a:a"]


def test_columns_and_a_reader_say_where_the_pictures_are():
    path = as_parquet([{"q": "q", "a": "a", "photo": {"bytes": Path("2.png").read_bytes(), "path": None}}])
    with pytest.raises(UserError, match=r'"photo" is not read, but holds a picture. --columns images=photo'):
        Seen(path, columns=["prompt=q", "completion=a"])
    assert Seen(path, columns=["prompt=q", "completion=a", "images=photo"]).dialogues == ["u:<2>q|a:a"]
    code = "from PIL import Image\ndef read(r):\n return dict(prompt='q', completion='a', images=[r['photo'], {}])"
    saved(code.format("Image.new('CMYK', (7, 1))"), "mine.py")
    assert Seen(path, reader="mine.py:read").dialogues == ["u:<2><7>q|a:a"]


def test_a_picture_in_a_field_of_another_name_is_not_passed_over():
    for held in (Path("1.png").read_bytes(), in_base64("1.png"), {"bytes": None, "path": "1.png"}):
        with pytest.raises(UserError, match='"jpg" is not read, but holds a picture'):
            Seen(as_parquet([asking("q", jpg=held)]))
    assert Seen(as_parquet([asking("q", digest=bytes(64))])).dialogues == ["u:q|a:a"]


def test_paths_start_at_their_own_file_or_at_image_dir():
    for folder, width in (("set/a", 5), ("set/b", 6), ("other", 7)):
        Path(folder, "test").mkdir(parents=True)
        draw(f"{folder}/test/p.png", size=(width, 1))
    as_lines([asking("q", image="test/p.png")], "set/a/chats.jsonl")
    as_lines([asking("q", image="test\\p.png")], "set/b/chats.jsonl")
    assert Seen(Path("set")).dialogues == ["u:<5>q|a:a", "u:<6>q|a:a"]
    assert Seen(Path("set"), image_dir="other").dialogues == ["u:<7>q|a:a"] * 2
    for folder in "ab":
        saved(
            f"chat_id,role,text,image\n{folder},user,q,test/p.png\n{folder},assistant,a,", f"set/{folder}/chats.jsonl"
        )
    assert Seen(Path("set")).dialogues == ["u:<5>q|a:a", "u:<6>q|a:a"]


def test_a_pair_shows_the_pictures_before_its_sides_part():
    def side(reply):
        return [said("user", None, "q"), said("assistant", reply), said("user", None), said("assistant", "c")]

    read = Seen([{"chosen": side("a"), "rejected": side("b"), "images": TWO}], objective="dpo")
    assert (read.dialogues, read.samples[0].rival.text, len(read.pictures)) == (["u:<1>q|a:a"], "b", 1)


BAD = {
    "web address, which is never fetched": asking({"type": "image_url", "image_url": {"url": "http://127.0.0.1/a"}}),
    'file_id" names a file that an API keeps': asking({"type": "input_image", "file_id": "file-1"}),
    'a place for 1 picture, but "images" holds 2': asking(SLOT, images=TWO),
    'places for 2 pictures, but "image" holds 1': sharegpt("<image><image>", "a", image="1.png"),
    'places for 0 pictures, but "image" holds 1': asking(SLOT | {"path": "2.png"}, image="1.png"),
    'it has no field "images"': asking(SLOT),
    "the index 2": asking(SLOT | {"index": 2}, images=["1.png"]),
    "holds 2, but its message has a place": messages({"role": "user", "content": "<image>", "images": TWO}, "gpt: a"),
    "9.png does not exist. --image_dir": asking("q", image="9.png"),
    "pipe is no regular file": asking("q", image="pipe"),
    "a.eps is no picture in any of the formats": asking("q", image="a.eps"),
    "a.gif has several frames": asking("q", image="a.gif"),
    "4.png has 4 x 2 pixels, more than --max_image_pixels 7": asking("q", image="4.png"),
    "a picture in it is no picture": asking("q", image="data:image/png;base64,AAAA"),
    "is not in base64": asking("q", image="data:image/png;base64,A"),
    "is no path": asking("q", image="a\0b"),
    "must be a picture's path": asking("q", images=[["1.png"]]),
    "in a reply": {"messages": [said("user", "q"), said("assistant", None)], "image": "1.png"},
    "in a reply or": sharegpt("q", "<image>", image="1.png"),
    "or in system text": {"messages": [said("system", None), *asking("q")["messages"]], "image": "1.png"},
    "beside token ids": {"input_ids": [1, 2], "labels": [1, 2], "image": "1.png"},
    "no turn of a user": {"context": [], "continuation": "a", "image": "1.png"},
    "ends with <image>, but the record has no picture": sharegpt("<image>\nq", "a", image=None),
    "begins or ends with <image>": sharegpt("<image> Which bird?", "a"),
    "ends with <video>, but only text and pictures": sharegpt("<video>\nq", "a", clip="a.mp4"),
    "names a picture as .<img>1.png": sharegpt("Picture 1: <img>1.png</img>\nq", "a"),
    "which its sides leave out": {
        "prompt": asking(SLOT | {"path": "1.png"}, "q")["messages"][:1],
        **dict.fromkeys(("chosen", "rejected"), asking("q")["messages"]),
    },
    '"file_name" is not read, but holds a picture': asking("q", file_name="1.png"),
    '"videos" is not read, but holds video or audio': sharegpt("<image><video>", "a", image="1.png", videos=["a.mp4"]),
    '"audio" is not read, but holds video or audio': sharegpt("<audio>", "a", audio="a.wav"),
    '"video", but only text, pictures': asking({"type": "video", "video": TWO}),
    '"input_audio", but only text, pictures': asking({"type": "input_audio", "input_audio": {"data": "AAAA"}}),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_picture_is_a_bad_record(cause):
    os.mkfifo("pipe")
    Image.new("L", (1, 1)).save("a.eps")
    Image.new("L", (1, 1)).save("a.gif", save_all=True, append_images=[Image.new("L", (1, 1), 255)])
    records = [asking("q", image="1.png"), BAD[cause]]
    with pytest.raises(UserError, match=rf"data.jsonl, record 2 \(line 2\): .*{cause}"):
        Seen(records, max_image_pixels=7)
    read = Seen(records, max_image_pixels=7, skip_bad_records=True)
    assert (read.dialogues, read.counts.dropped, len(read.pictures)) == (["u:<1>q|a:a"], {"bad_record": 1}, 1)


def test_pictures_are_left_out_only_when_that_is_asked_for():
    records = [sharegpt("<image>\nq", "a", image="1.png")]
    with pytest.raises(UserError, match=r"record 1.* the model takes none.*--ignore_fields image"):
        Read(records)
    left_out = [Read(records, ignore_fields=["*"]), Seen(records, ignore_fields=["image"])]
    for read in (*left_out, Seen(records, columns=["images=none"])):
        assert (read.dialogues, read.pictures) == (["u:<image>\nq|a:a"], None)


def test_records_that_show_one_picture_are_one_conversation_unless_very_many_do():
    def conversations(*pictures, **fields):
        records = [asking(f"q{at}", images=[f"{n}.png" for n in each], **fields) for at, each in enumerate(pictures)]
        return Seen(records).conversations

    assert conversations("1", "2", "", "1", "", "32", "4") == [0, 1, 2, 0, 3, 1, 4]
    assert [len(set(conversations(*"1" * count))) for count in (64, 65)] == [1, 65]
    assert len(set(conversations(*["12", "13"] * 40))) == 2
    assert Seen([asking(name, image="1.png", conversation_id=name) for name in "ab"]).conversations == [0, 1]


def test_no_text_is_taken_for_the_same_words_as_a_picture():
    assert Seen([asking("?0?"), asking(SLOT, image="1.png"), asking(SLOT, image="2.png")]).conversations == [0, 1, 2]


def test_workers_number_the_pictures_as_one_process_does():
    read = Seen([asking(f"{at}", image=f"{at // 150 + 1}.png") for at in range(600)])
    assert read.dialogues[::149] == [f"u:<{at // 150 + 1}>{at}|a:a" for at in range(0, 600, 149)]
    assert [Path(read.pictures.name(number)).stem for number in range(4)] == [*"1234"]
