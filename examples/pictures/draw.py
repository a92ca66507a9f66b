"""Draws maps of a crossroads, with four questions on each: python draw.py FOLDER"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SIGNS = {"north": (256, 80), "east": (432, 256), "south": (256, 432), "west": (80, 256)}
COLOURS = ["darkblue", "darkgreen", "darkred", "black", "purple"]
QUESTION = "How many miles does the road go {}?"


def crossroads(miles, chance):
    """North is up, and nothing in the picture says so."""
    picture = Image.new("RGB", (512, 512), tuple(chance.randint(190, 255) for _ in range(3)))
    pen = ImageDraw.Draw(picture)
    pen.line([(256, 0), (256, 512)], "grey", 40)
    pen.line([(0, 256), (512, 256)], "grey", 40)
    for way, (x, y) in SIGNS.items():
        pen.rounded_rectangle([x - 64, y - 48, x + 64, y + 48], 12, chance.choice(COLOURS))
        pen.text((x, y), str(miles[way]), "white", ImageFont.load_default(72), anchor="mm")
    return picture


def chats(folder, count, seed):
    """Saves each chat's picture in `folder`. A chat's questions come in any order."""
    chance = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        miles = dict(zip(chance.sample(list(SIGNS), 4), chance.sample(range(10, 100), 4), strict=True))
        crossroads(miles, chance).save(path := folder / f"{number}.png")
        messages = []
        for way, distance in miles.items():
            messages.append(turn("user", QUESTION.format(way)))
            messages.append(turn("assistant", f"{distance}."))
        messages[0]["content"].insert(0, {"type": "image"})
        yield {"images": [f"{folder.name}/{path.name}"], "messages": messages}


def turn(role, text):
    return {"role": role, "content": [{"type": "text", "text": text}]}


def alone(chat):
    """Each question as a chat of its own, so that no earlier answer rules a sign out."""
    for question, answer in zip(chat["messages"][::2], chat["messages"][1::2], strict=True):
        yield chat | {"messages": [question | {"content": [{"type": "image"}, question["content"][-1]]}, answer]}


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write(folder / "train.jsonl", chats(folder / "train", 48, seed=0))
    write(folder / "test.jsonl", (each for chat in chats(folder / "test", 16, seed=1) for each in alone(chat)))
