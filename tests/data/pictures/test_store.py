"""Pictures in the cache, on the hub, and in a program's memory."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import datasets
import pyarrow.parquet
import pytest
from PIL import Image

from shardtune.configs.errors import UserError
from shardtune.configs.train import TrainSettings
from shardtune.data.dialogue.preparation import prepare_dialogues
from shardtune.data.hub.download import data_at_hand
from shardtune.data.hub.local_copy import with_records_as_files
from shardtune.data.pictures import store
from shardtune.trainers.checkpoints.migrations import migrate_state
from shardtune.trainers.distributed.hardware import device_at_hand
from shardtune.trainers.resolve import resolve
from tests.support.dialogues import make, template_of
from tests.support.pictures import draw
from tests.support.records import Read, as_lines, as_parquet


def asked(picture, **fields):
    return {"prompt": "q", "completion": "a", "image": picture} | fields


def png(width):
    return Path(draw("drawn.png", size=(width, 2))).read_bytes()


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def opened(picture_models):
    def opened(data, **flags):
        settings = {"model": picture_models("gemma3"), "data": data, "val_ratio": 0, "cache_dir": "cache"} | flags
        return resolve(TrainSettings.parse(settings), 1, device_at_hand())[1]

    return opened


def test_the_data_is_known_by_what_its_pictures_show_and_not_by_their_place(opened, monkeypatch):
    Path("set").mkdir()
    for name, seed in zip("abc", (1, 2, 1), strict=True):
        draw(f"set/{name}.png", seed)
    as_lines([asked(f"{name}.png") for name in "abc"], "set/chats.jsonl")
    first = opened("set")
    assert len(first.pictures) == 2

    with monkeypatch.context() as patch:
        patch.delattr(store, "_digest")
        assert opened("set").cache_entry == first.cache_entry
    shutil.copytree("set", "moved")
    moved = opened("moved")
    assert moved.fingerprint == opened("set", image_dir="moved").fingerprint == first.fingerprint
    assert moved.pictures.name(0) == str(Path("moved/a.png").absolute())

    draw("set/c.png", 2)
    assert opened("set").fingerprint != first.fingerprint
    draw("set/a.png", 3)
    with pytest.raises(UserError, match=r"a\.png has changed since"):
        first.pictures.image(0)


def test_a_broken_or_missing_picture_is_a_fault_of_its_record_until_it_is_mended(opened):
    whole = Path(draw("a.png", size=(32, 32))).read_bytes()
    Path("b.png").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UserError, match=r"record 2 \(line 2\).*b\.png is damaged"):
        opened(as_lines([asked("a.png"), asked("b.png")]))
    path = as_lines([asked(f"{name}.png") for name in "abc"])
    assert opened(path, skip_bad_records=True).counts.dropped == {"bad_record": 2}
    draw("c.png")
    assert opened(path, skip_bad_records=True).counts.dropped == {"bad_record": 1}


def test_skipping_bad_records_does_not_skip_every_picture(opened):
    with pytest.raises(UserError, match=r"No picture of the data can be read.*a\.png does not exist. --image_dir"):
        opened(as_lines([asked("a.png"), asked(None)]), skip_bad_records=True)


def test_the_search_for_files_ends_soon_after_one_is_missing(opened, monkeypatch):
    sought, path = [], store.Places.path
    monkeypatch.setattr(store.Places, "path", lambda *given: sought.append(given) or path(*given))
    with pytest.raises(UserError, match=r"record 1 .*0\.png does not exist"):
        opened(as_lines([asked(f"{number}.png") for number in range(3000)]))
    assert len(sought) < 1500


def test_bytes_are_kept_once(opened):
    source = opened(as_parquet([asked({"bytes": (content := png(9)), "path": None})] * 20))
    assert (source.cache_entry.folder / "pictures.bytes").read_bytes().count(content) == 1
    assert source.pictures.image(0).size == (9, 2)


def test_text_is_the_same_data_whether_or_not_the_model_takes_pictures():
    path = as_lines([asked(None)])
    settings = TrainSettings.parse({"data": path, "val_ratio": 0, "cache_dir": "cache"})
    prepared = prepare_dialogues(settings, template_of(), for_pictures=pytest.fail)
    assert (prepared.entry.fingerprint, prepared.pictures) == (make(path).prepared.entry.fingerprint, None)


def widths(data, **flags):
    """Of the pictures of each record."""
    settings = TrainSettings.parse({"data": data, "val_ratio": 0} | flags)
    [path] = data_at_hand(settings, Path("cache").absolute(), {}, may_overlap=False)["data"]
    return [each.removeprefix("u:").removesuffix("q|a:a") for each in Read(path, True, **flags).dialogues]


def parquet(records, **features):
    schema = datasets.Features(
        dict.fromkeys(("prompt", "completion"), datasets.Value("string")) | features
    ).arrow_schema
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records, schema), file := io.BytesIO())
    return file.getvalue()


def test_the_pictures_of_a_data_set_are_its_columns_or_its_files(hub):
    draw("1.png", size=(9, 9))  # a file here is none of the data set's
    rows = [asked({"bytes": png(1), "path": "1.png"}), asked(None), asked({"bytes": None, "path": "p/2.png"})]
    hub.push("sea/table", {"data/train.parquet": parquet(rows, image=datasets.Image()), "p/2.png": png(2)})
    assert widths("hf:sea/table") == widths("hf://datasets/sea/table/data") == ["<1>", "", "<2>"]
    assert widths("hf:sea/table", split="train[2:]") == widths("hf:sea/table", data_weights=[1])[2:] == ["<2>"]
    assert widths("hf:sea/table", ignore_fields=["image"]) == [""] * 3

    chats = lines(asked("1.png"), asked("../p/2.png"), asked("p/2.png"))
    hub.push("sea/files", {"data/train.jsonl": chats, "data/1.png": png(1), "p/2.png": png(2), "p/3.png": png(3)})
    for _ in range(2):
        assert widths("hf:sea/files") == widths("hf:sea/files", data_weights=[1]) == ["<1>", "<2>", "<2>"]
    assert (hub.downloads("data/1.png"), hub.downloads("3.png")) == (1, 0)
    assert sum("sea/files" in path and path.endswith("data/p/2.png") for _, path in hub.requests) == 1


@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_folder_of_pictures_with_its_metadata_is_read_as_datasets_reads_it(hub, is_zipped):
    notes = lines(*({"file_name": f"{n}.png", "prompt": "q", "completion": "a"} for n in (2, 1)))
    files = {"train/metadata.jsonl": notes.encode(), "train/1.png": png(1), "train/2.png": png(2)}
    if is_zipped:
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        files = {"train.zip": file.getvalue()}
    hub.push("sea/folder", files)
    for name, content in files.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_bytes(content)
    assert widths("hf:sea/folder") == widths("hf:set") == ["<2>", "<1>"]


def test_a_run_that_read_no_pictures_gets_the_same_rows_as_it_did(hub):
    def rows(name, **flags):
        settings = TrainSettings.parse({"data": f"hf:sea/{name}", "val_ratio": 0} | flags)
        return data_at_hand(settings, Path("cache").absolute(), {}, may_overlap=False)["data"][0].read_bytes()

    both = {name: {"bytes": png(1), "path": None} for name in ("image", "photo")}
    hub.push("sea/with", {"train.parquet": parquet([asked(None) | both], **dict.fromkeys(both, datasets.Image()))})
    hub.push("sea/without", {"train.parquet": parquet([asked(None)])})
    ignored = migrate_state({"settings": {"task": "dialogue"}, "progress": {}})["settings"]["ignore_fields"]
    assert rows("with", ignore_fields=ignored) == rows("without") != rows("with", ignore_fields=["*"])
    assert b"photo" in rows("with", ignore_fields=["*"], columns=["images=photo"])


def test_a_data_set_names_no_file_outside_itself(hub):
    mine = Path(draw("mine.png", size=(7, 1))).absolute()
    ways = [str(mine), mine.as_uri(), "../../../../mine.png", "p/../../../../../mine.png", "..\\..\\..\\..\\mine.png"]
    for number, way in enumerate([*ways, "link.png"]):
        files = {"train.jsonl": lines(asked(way)), "t.parquet": as_parquet([asked(way)]).read_bytes()}
        commit = hub.push("sea/out", {name: files[name] for name in [["train.jsonl"], ["t.parquet"]][number % 2]})
        (snapshot := Path("hub-cache/datasets--sea--out/snapshots", commit)).mkdir(parents=True)
        (snapshot / "link.png").symlink_to(mine)
        with pytest.raises(UserError, match=r"record 1.* lies outside its data set"):
            widths("hf:sea/out")
    hub.push("sea/out", {"train.jsonl": lines(asked("mine.png"), asked("../mine.png"))})
    Path("given").mkdir()
    draw("given/mine.png", size=(5, 1))
    assert widths("hf:sea/out", image_dir="given", skip_bad_records=True) == ["<5>"]


def test_a_column_of_audio_is_refused_before_it_is_downloaded(hub):
    rows = [asked("", sound={"bytes": b"RIFF", "path": None})]
    hub.push("sea/songs", {"train.parquet": parquet(rows, image=datasets.Value("string"), sound=datasets.Audio())})
    with pytest.raises(UserError, match=r'"sound" of sea/songs holds video or audio.*--ignore_fields sound'):
        widths("hf:sea/songs")
    assert widths("hf:sea/songs", ignore_fields=["sound"]) == [""]


def test_a_program_gives_pictures_as_objects_or_by_paths_from_its_own_folder():
    records = [asked(Image.new("RGB", (1, 1))), asked(draw("2.png", size=(2, 1)))]
    table = datasets.Dataset.from_list(records[:1])
    table.save_to_disk("saved")
    by_path = datasets.Dataset.from_list(records[1:]).cast_column("image", datasets.Image())
    given = [records, table, "saved", by_path, datasets.DatasetDict(train=by_path)]
    found = [widths(with_records_as_files({"data": data})["data"]) for data in given]
    assert found == [["<1>", "<2>"], ["<1>"], ["<1>"], ["<2>"], ["<2>"]]
    with Image.open("2.png") as closed:
        pass
    with pytest.raises(UserError, match=r"the picture .*2\.png cannot be read"):
        with_records_as_files({"data": [asked(closed)]})
