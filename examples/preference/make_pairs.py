"""python examples/preference/make_pairs.py DIALOGUES PAIRS.jsonl

Writes a preference pair for each reply of the speaker "user": what they said, against a reply from another
conversation. DIALOGUES holds items with `context` and `continuation`: one a line, or nested under persons in JSON.
"""

import json
import random
import sys
from pathlib import Path


def read_conversations(path: Path) -> list[list[dict]]:
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".jsonl":
        return [_messages(json.loads(line)) for line in text.split("\n") if line.strip()]
    return [
        [{"role": "system", "content": _persona(person)}, *_messages(item)]
        for person in json.loads(text)
        for collection in person["task"]["task_behavior_collections"]
        for item in collection["data"]
    ]


def make_pairs(conversations: list[list[dict]], at_each_turn: bool = True) -> list[dict]:
    """Without `at_each_turn`, only a conversation's last reply gives one."""
    rng, pairs = random.Random(0), []
    for number, messages in enumerate(conversations):
        others = conversations[:number] + conversations[number + 1 :]
        for at in _replies(messages)[0 if at_each_turn else -1 :]:
            other = rng.choice(others)
            rejected = rng.choice([message for message in other if message["role"] == "assistant"])
            if rejected != messages[at]:
                sides = {"chosen": [messages[at]], "rejected": [rejected]}
                pairs.append({"conversation_id": str(number), "prompt": messages[:at], **sides})
    return pairs


def write_pairs(pairs: list[dict], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def _persona(person: dict) -> str:
    return f"{person['task']['description']}\n{person['user'].get('personality', {}).get('unstructured', '')}"


def _messages(item: dict) -> list[dict]:
    turns = [*item["context"], {"source": "user", "content": item["continuation"]}]
    return [{"role": "assistant" if turn["source"] == "user" else "user", "content": turn["content"]} for turn in turns]


def _replies(messages: list[dict]) -> list[int]:
    roles = [message["role"] for message in messages]
    return [at for at in range(1, len(roles)) if roles[at - 1 : at + 1] == ["user", "assistant"]]


if __name__ == "__main__":
    write_pairs(make_pairs(read_conversations(Path(sys.argv[1]))), Path(sys.argv[2]))
