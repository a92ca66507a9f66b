import bz2
import gzip
import lzma
import random
from pathlib import Path

import pytest
from xopen import xopen

from shardtune.configs.errors import UserError
from shardtune.configs.text import open_text, read_text

TEXT = "".join(f"é {number**3}\n" for number in range(3000))


def zstd(content):
    with xopen("made.zst", "wb", threads=0) as file:
        file.write(content)
    return Path("made.zst").read_bytes()


COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, zstd]


@pytest.mark.parametrize("name", ["data.txt", "data.gz"])
@pytest.mark.parametrize("compress", [bytes, *COMPRESSORS])
def test_compression_is_told_by_content_and_a_file_can_be_read_again(compress, name):
    Path(name).write_bytes(compress(TEXT.encode("utf-16")))
    with open_text(Path(name)) as file:
        assert (file.read(), file.seek(0), file.read()) == (TEXT, 0, TEXT)


@pytest.mark.parametrize("damage", [lambda whole: whole[:-20], lambda whole: whole[:12] + bytes(40) + whole[52:]])
@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_damaged_archive_is_named(compress, damage):
    Path("data").write_bytes(damage(compress(TEXT.encode())))
    with pytest.raises(UserError, match=r"data is damaged or cut off|Cannot read data"):
        read_text(Path("data"))


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_large_file_can_be_rewound_from_its_middle(compress):
    text = random.Random(0).randbytes(800_000).hex()
    Path("data").write_bytes(compress(text.encode()))
    with open_text(Path("data")) as file:
        assert (file.read(100_000), file.seek(0), file.read()) == (text[:100_000], 0, text)
