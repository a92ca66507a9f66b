"""Items -> samples."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardtune.data.dialogue.conversations import running_digests
from shardtune.data.dialogue.items import Item, Turn


def extract(
    items: Sequence[Item], conversations: Sequence[int], expanded: bool, dropped: Counter[str]
) -> Iterator[tuple[int, Item]]:
    """Each sample with its conversation, in file order. What is left out is counted in `dropped`."""
    # An item's own sample always stays, so a derived one gives way to it wherever the item stands.
    seen = {_digests(item, number)[-1] for item, number in zip(items, conversations, strict=True) if expanded}
    for item, number in zip(items, conversations, strict=True):
        if expanded:
            digests = _digests(item, number)
            for index in earlier_replies(item):
                if digests[index] in seen:
                    dropped["duplicate"] += 1
                    continue
                seen.add(digests[index])
                yield (
                    number,
                    replace(item, context=item.context[:index], continuation=item.context[index].text, prefix=""),
                )
        if not item.continuation.strip():
            dropped["empty_continuation"] += 1
        elif item.context and item.context[-1].by_target:
            dropped["context_ends_with_target"] += 1
        else:
            yield number, item


def earlier_replies(item: Item) -> list[int]:
    """Where in the context the target says something, directly after another speaker."""
    turns = item.context
    return [
        index
        for index in range(1, len(turns))
        if turns[index].by_target and not turns[index - 1].by_target and turns[index].text.strip()
    ]


def _digests(item: Item, conversation: int) -> list[bytes]:
    """For each turn, the continuation last, what identifies the sample that ends with it."""
    turns = (*item.context, Turn("", item.prefix + item.continuation, by_target=True))
    lines = (repr((None if turn.by_target else turn.speaker, turn.text.strip())) for turn in turns)
    return list(running_digests(repr((conversation, item.person)), lines))
