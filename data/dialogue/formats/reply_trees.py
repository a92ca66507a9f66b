"""Trees of replies, as OpenAssistant's. Each of the target's replies is an item, after the path that leads to it."""

from collections.abc import Iterator

from shardtune.data.dialogue.formats.fields import Fields
from shardtune.data.dialogue.formats.messages import is_labelled_false, item_of_turns, read_turns
from shardtune.data.dialogue.formats.speakers import cast
from shardtune.data.dialogue.formats.spellings import CONTENT, REPLIES
from shardtune.data.dialogue.items import Anchor, Dropped, Item, Turn

ReplyTree = dict[Fields, list[Fields]]
"""Each message's replies. The root comes first."""


def root_of(record: Fields) -> Fields | None:
    """The first message, if the record is a tree or has one for its prompt."""
    has_root = record.holds_nested("prompt", r"""\s*\{\s*['"].*['"](replies|children)['"]""")
    root = record.object("prompt") if has_root and not isinstance(record.values["prompt"], list) else record
    replies = root.find(*REPLIES)
    may_have_replies = replies and (root.holds_nested(replies) or not root.filled(replies))
    return root if root.find(*CONTENT) and (may_have_replies or root is not record) else None


def nested_tree(root: Fields) -> ReplyTree:
    tree, waiting = ReplyTree(), [root]
    while waiting:
        message = waiting.pop()
        tree[message] = message.objects(message.find(*REPLIES))
        waiting += tree[message]
    return tree


def read_tree(record: Fields, tree: ReplyTree, target_speaker: str, to_answer: bool) -> Iterator[Item | Dropped]:
    """With `to_answer`, a question that has no reply is an item too."""
    has_item, waiting = False, [[next(iter(tree))]]
    while waiting:
        path = waiting.pop()
        replies, anchor = tree[path[-1]], Anchor(path[-1].place, path[-1].path)
        waiting += ([*path, reply] for reply in reversed(replies))
        speakers, basis = cast(path, target_speaker)
        *before, last = read_turns(path, speakers)
        if last.role != "assistant" and (replies or not to_answer):
            continue
        has_item = True
        if path[-1].label("deleted").lower() in ("true", "1"):
            yield "deleted"
            continue
        if is_labelled_false(path[-1]) and not to_answer:
            yield "labelled_false"
            continue
        item = item_of_turns(record, [*(turn._replace(trained=turn.role != "assistant") for turn in before), last])
        unanswered = (Turn("user", reply.label(reply.find(*CONTENT))) for reply in replies if not tree[reply])
        yield item._replace(basis=basis, anchor=anchor, tail=() if to_answer else tuple(unanswered))
    if not has_item:
        yield item_of_turns(record, [*before, last])._replace(basis=basis)
