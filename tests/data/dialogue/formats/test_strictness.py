"""What could change the trained text is read, or refused."""

import json

import pytest

from shardtune.configs.errors import UserError
from shardtune.data.dialogue.formats.likeness import dialogue_likeness
from tests.support.dialogues import messages
from tests.support.records import SAVERS, Read, as_csv, as_lines

PAIR = {"prompt": "Name a bird.", "completion": "The tern."}
CHAT = messages("user: Name a bird.", "assistant: The tern.")
ONE = ["u:Name a bird.|a:The tern."]


def with_reply(**fields):
    return messages("user: a", {"role": "assistant", "content": "Wrong.", **fields}, "user: b", "assistant: Right.")


def calling(**fields):
    return messages("user: a", {"role": "assistant", "tool_calls": [{"name": "rain", **fields}]})


@pytest.mark.parametrize(
    "field",
    [
        {"answer": "A gull."},
        {"answer": 42},
        {"response": "A gull."},
        {"Final Answer": "Gull"},
        {"response_2": "A gull."},
        {"reasoning_trace": "Terns are birds."},
        {"chat_history": [["Hi", "Ho"]]},
        {"previous_messages": [{"role": "user", "content": "Hi"}]},
        {"context": "The tern. It lives by the sea."},
        {"system_message": "Terse"},
        {"choices": ["tern", "cod"]},
        {"videos": ["a.mp4"]},
        {"available_tools": [{"name": "rain"}]},
        {"previous_response_id": "resp_1"},
        {"preamble": "Terse"},
        {"developer": "Terse"},
        {"sys": "Terse"},
        {"ideal": "A gull."},
        {"loss_weight": 0},
        {"sample_weight": 0.5},
        {"enable_thinking": False},
        {"train": False},
        {"loss_mask": [0, 0]},
    ],
    ids=str,
)
@pytest.mark.parametrize("record", [PAIR, CHAT], ids=["pair", "chat"])
def test_a_field_that_could_matter_is_refused_until_it_is_left_out(record, field):
    name = next(iter(field)).lower().replace(" ", "_")
    for save in SAVERS:
        with pytest.raises(UserError, match=rf'record 1.*: "{name}" is not read.*--ignore_fields {name} '):
            Read(path := save([record | field]))
        assert Read(path, ignore_fields=[*field]).dialogues == Read(path, ignore_fields=["*"]).dialogues == ONE


def test_one_refusal_names_all_such_fields():
    with pytest.raises(UserError, match="--ignore_fields answer context leaves"):
        Read([PAIR | {"answer": "Gull", "context": "Sea"}])


@pytest.mark.parametrize("record", [PAIR, CHAT], ids=["pair", "chat"])
def test_the_extra_columns_of_public_sets_need_no_flag(record):
    extras = {
        **{
            "id": 1,
            "prompt_id": "a1",
            "created_at": "1 May 2020",
            "source": "A long list of sea birds.",
            "split": "train",
        },
        **{"category": "Open QA", "score": 0, "response_model": "gpt 4", "num_turns": 1, "input_quality": "very good"},
        **{"question": "Name a bird.", "solution": "The tern.", "answer": "tern", "skip_prompt_formatting": False},
        **{"text": "Below is a task.\nName a bird.\n### Response\nThe tern.", "images": [], "history": None},
    }
    for save in SAVERS:
        assert Read(save([record | extras])).dialogues == ONE, save


def test_the_extra_fields_of_public_sets_replies_need_no_flag():
    extras = {
        "index": 1,
        "masked": False,
        "train": True,
        "toxic": False,
        "sentiment": "Curious to dive deeper",
        "rank": 0,
        "finish_reason": "stop",
    }
    assert Read([with_reply(**extras)]).replies == ["Wrong.", "Right."]


@pytest.mark.parametrize("flags", [{}, {"columns": "completion=response"}])
def test_a_reply_beside_messages_answers_them(flags):
    record = messages("user: Name a bird.", "assistant: A cod.", "user: That is a fish.", response="The tern.")
    assert Read([record], extractor="auto", **flags).replies == ["The tern."]


def test_an_earlier_reply_is_not_trained_in_place_of_one_that_is_not_read():
    with pytest.raises(UserError, match='"answer" is not read'):
        Read([messages("user: a", "assistant: b", "user: Again.", answer="b")])


SWITCHED_OFF = [{name: 0} for name in ("loss_mask", "step_loss_mask", "loss", "loss_scale", "trainable", "training")]


@pytest.mark.parametrize("switch", [*SWITCHED_OFF, {"train": "false"}, {"masked": True}, {"weight": 2, "train": False}])
def test_a_known_switch_makes_a_reply_context_unless_it_is_left_out(switch):
    assert Read([with_reply(**switch)]).dialogues == ["u:a|a:Wrong.|u:b|a:Right."]
    assert Read([with_reply(**switch)], ignore_fields=[*switch]).replies == ["Wrong.", "Right."]


@pytest.mark.parametrize(
    "switch", [{"learn": False}, {"mask": "no"}, {"good": False}, {"train_turn": 0}, {"use": 0}, {"label": 0}]
)
def test_an_unknown_switch_on_a_reply_is_refused(switch):
    [name] = switch
    with pytest.raises(UserError, match=rf'"messages\[1\].{name}" is .*--ignore_fields {name}'):
        Read([with_reply(**switch)])
    assert Read([with_reply(**switch)], ignore_fields=name).replies == ["Wrong.", "Right."]
    if name != "mask":
        assert Read([with_reply(**switch)], columns=f"weight={name}").replies == ["Right."]


@pytest.mark.parametrize(
    "record",
    [
        messages("user: a", {"role": "assistant", "content": [{"type": "text", "text": "b", "train": False}]}),
        {"context": [{"source": "user", "content": "a", "train": False}], "continuation": "b"},
        {"conversation": [{"human": "a", "gpt": "b", "train": False}]},
    ],
)
def test_a_switch_is_refused_where_it_is_not_read(record):
    with pytest.raises(UserError, match="--ignore_fields train"):
        Read([record])


def test_text_beside_a_replys_words_is_refused():
    with pytest.raises(UserError, match=r'"messages\[1\].plan" is not read'):
        Read([with_reply(plan="Say it.")])
    assert Read([with_reply(plan="Say it.")], columns="reasoning=plan").samples[0].reply.reasoning == "Say it."


def test_reasoning_beside_a_completion_is_refused_until_columns_name_it():
    with pytest.raises(UserError, match='"complex_cot" is not read'):
        Read(records := [PAIR | {"complex_cot": "Terns fly."}])
    assert Read(records, columns="reasoning=complex_cot").samples[0].reply.reasoning == "Terns fly."


def test_a_field_that_columns_name_for_a_part_which_the_layout_lacks_is_refused():
    with pytest.raises(UserError, match='"zq" is not read'):
        Read([PAIR | {"zq": "Sea"}], columns="input=zq")


def test_arguments_under_an_unknown_name_are_refused():
    with pytest.raises(UserError, match=r'tool_calls\[0\].params" is not read.*--columns arguments=params'):
        Read([calling(params={"town": "Oslo"})])
    records = [calling(params={"town": "Oslo"}), calling(args={"town": "Oslo"}), calling(id="1", type="function")]
    found = [sample.reply.calls[0].arguments for sample in Read(records, columns="arguments=params").samples]
    assert found == ['{"town": "Oslo"}', '{"town": "Oslo"}', "{}"]


def test_leaving_out_a_records_field_takes_nothing_from_its_calls():
    [sample] = Read(
        [calling(input={"town": "Oslo"}) | {"input": "x", "content": "y"}], ignore_fields=["input", "content"]
    ).samples
    assert (sample.context[0].text, sample.reply.calls[0].arguments) == ("a", '{"town": "Oslo"}')


def test_a_reply_that_is_the_json_of_calls_is_calls_only_beside_tools():
    answers = json.dumps([{"name": "rain", "arguments": {"town": "Oslo"}}])
    record, columns = {"query": "a", "answers": answers}, "prompt=query,completion=answers"
    for save in (as_lines, as_csv):
        [sample] = Read(save([record | {"tools": '[{"name": "rain"}]'}]), columns=columns).samples
        assert (sample.reply.text, sample.reply.calls[0][1:]) == ("", ("rain", '{"town": "Oslo"}'))
    assert Read([record], columns=columns).replies == [answers]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user", "content": [{"type": "video_url", "video_url": {"url": "a.mp4"}}]}, "video_url"),
        ({"role": "user", "content": [{"video": {"format": "mp4"}}]}, "video"),
        (
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "audio"}]}]},
            "audio",
        ),
        ({"type": "function_call_output", "call_id": "1", "output": [{"type": "input_audio"}]}, "input_audio"),
        ({"role": "assistant", "content": [{"type": "server_tool_use", "name": "web_search"}]}, "server_tool_use"),
        ({"role": "assistant", "content": [{"type": "tool_use", "name": None, "input": {}}]}, "name"),
        ({"type": "web_search_call", "id": "1"}, "web_search_call"),
        ({"type": "ai", "content": "b", "invalid_tool_calls": [{"name": "rain", "args": "{"}]}, "invalid_tool_calls"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(message, cause):
    with pytest.raises(UserError, match=f'{cause}"'):
        Read([messages("user: a", message, "assistant: b")])


def test_a_result_may_be_json_and_a_question_may_follow_it():
    call = {"toolUse": {"toolUseId": "1", "name": "rain", "input": {}}}
    after = [{"toolResult": {"toolUseId": "1", "content": [{"json": {"mm": 4}}]}}, {"text": "And?"}]
    record = messages("user: a", {"role": "assistant", "content": [call]}, {"role": "user", "content": after}, "gpt: b")
    assert Read([record]).dialogues[-1] == 'u:a|a:|t:{"mm": 4}|u:And?|a:b'


def test_reasoning_itself_is_preferred_to_its_summary():
    whole, short = [{"type": "reasoning_text", "text": "Long."}], [{"type": "summary_text", "text": "It is short."}]
    [sample] = Read([messages("user: a", {"type": "reasoning", "content": whole, "summary": short}, "gpt: b")]).samples
    assert (sample.reply.reasoning, sample.reply.text) == ("Long.", "b")


def test_the_text_setting_of_an_openai_response_is_no_raw_text():
    reply = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "The tern."}]}
    path = as_lines([{"text": {"format": {"type": "text"}}, "input": "Name a bird.", "output": [reply]}])
    assert (dialogue_likeness(path), Read(path).dialogues) == ("dialogue", ONE)
