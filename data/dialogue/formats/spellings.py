"""The names under which files hold each field. The first of each is the one that --columns takes."""

from shardtune.data.io.records import PICTURE_FIELDS

MESSAGES = ("messages", "conversations", "conversation")
LOG = (
    *("turns", "dialog", "dialogue", "utterances", "chat", "transcript", "best_generated_conversation"),
    *("log", "content", "data", "text", "texts"),
)
"""These hold a conversation only where their value looks like one."""

CONTENT = ("content", "value", "text", "utterance", "message")
SPEAKER = (
    *("role", "from", "speaker", "agent", "author", "sender", "character", "participant"),
    *("speaker_name", "speaker_id", "speaker_idx"),
)

CONVERSATION_ID = (
    *("conversation_id", "message_tree_id", "tree_id", "conv_id", "dialogue_id", "dialog_id", "chat_id", "thread_id"),
    *("session_id", "conversation", "dialogue", "dialog", "thread", "session"),
)
TURN = (
    *("turn", "turn_index", "turn_idx", "turn_number", "turn_num", "turn_no", "turn_id", "utterance_idx"),
    *("utterance_index", "utterance_id", "message_index", "position", "order", "sequence", "seq", "round", "step"),
    *("index", "idx"),
)
TIME = ("timestamp", "created_at", "created_date", "sent_at", "datetime", "date", "time", "ts")

MESSAGE_ID = ("message_id", "id")
PARENT_ID = ("parent_id", "parent_message_id", "parent")
REPLIES = ("replies", "children")

ANSWER = ("completion", "response", "output")
QUESTION = ("prompt", "question", "query", "input")
CHOSEN = ("chosen", "preferred_output", "chosen_response")
REJECTED = ("rejected", "non_preferred_output", "rejected_response", "rejected_messages")
ARGUMENTS = ("arguments", "parameters", "args", "input")
IMAGES = PICTURE_FIELDS
LABEL = ("label", "kto_tag")

COLUMNS = (
    *("context", "continuation", "continuation_prefix", "target_speaker", "source", "content"),
    *("messages", "conversations", "role", "from", "value", "weight", "reasoning", "tool_calls", "tools"),
    *("instruction", "input", "output", "response", "history", "prompt", "completion"),
    *("system", "task", "conversation_id", "timestamp", "user_hash"),
    *("turn", "message_id", "parent_id", "replies", "chosen", "rejected", "label", "rank", "chat_template_kwargs"),
    *("arguments", "input_ids", "labels", "loss_mask", "split", "images"),
)
"""What --columns can name."""
