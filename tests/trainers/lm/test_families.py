"""Each family trains on trees as its own forward pass does on each sample alone, and comes out as it went in."""

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardtune.trainers.lm.model import LanguageModel
from tests.support import tiny
from tests.support.families import layout_of, stored_tensors
from tests.support.reference import assert_follows
from tests.support.same_update import ITEMS, plain_curve, run
from tests.support.shrunk import tiny_model

pytestmark = pytest.mark.multiprocess

ATTENTION_ALONE = [
    *("gpt2", "qwen3_moe", "olmoe", "mistral", "gemma2", "gemma3", "gpt_oss", "glm4_moe", "deepseek_v3"),
    *("deepseek_v32", "gemma4", "gemma4_moe", "gemma3_vision", "qwen3_vl", "mistral3"),
]
MIXERS = dict.fromkeys(["qwen3_5", "qwen3_next", "lfm2", "granite_hybrid", "nemotron_h"], "nodes") | {"jamba": "paths"}


def planned(shardtune, model, **flags):
    data = tiny.write_jsonl("items.jsonl", ITEMS)
    return shardtune(
        "plan", model=model, data=data, extractor="expanded", json=True, **{"max_length": 128} | flags
    ).json()


@pytest.mark.parametrize("family", [*ATTENTION_ALONE, *MIXERS])
def test_it_trains_on_trees_as_planned_and_keeps_its_class_names_and_types(models, shardtune, family):
    finished = run(models(family), 2, 3)
    assert (finished.paths["trees"], finished.paths["mixers"]) == (True, MIXERS.get(family)), finished.paths
    assert finished.paths["chunked_logits"]
    assert planned(shardtune, models(family))["paths"] == {"trees": True, "mixers": MIXERS.get(family), "why_not": {}}
    assert_follows(finished, plain_curve(models(family)))

    assert layout_of(finished.folder / "model") == layout_of(models(family))
    source, exported = stored_tensors(models(family)), stored_tensors(finished.folder / "model")
    towers = [name for name in source if "visual" in name or "vision" in name or "multi_modal" in name]
    assert all(torch.equal(exported[name], source[name]) for name in towers)
    assert bool(towers) == (family in ("gemma4", "gemma3_vision", "qwen3_vl", "mistral3", "qwen3_5"))


@pytest.mark.parametrize(("family", "stage"), [("gemma4", 3), ("qwen3_5", 2), ("jamba", 1)])
def test_layers_that_are_run_again_and_texts_that_are_generated_change_no_update(models, family, stage):
    val_data = tiny.write_jsonl("val.jsonl", tiny.chats(2, seed=9))
    finished = run(models(family), 2, stage, activation_checkpointing=True, val_data=val_data, eval_generations=2)
    assert finished.paths["trees"]
    assert finished.column("train/grad_norm") == pytest.approx(plain_curve(models(family)).grad_norms, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "flags", "reason"),
    [
        ("bloom", {}, "attention interface"),
        ("deepseek_v32", {"max_length": 129}, "attends to 128 chosen tokens"),
        ("qwen3_5", {"packing": False}, "--packing is false"),
    ],
)
def test_without_trees_it_is_still_right_and_the_plan_promises_no_sharing(models, shardtune, family, flags, reason):
    finished = run(models(family), 2, 3, batch_size=2, **flags)
    [line] = [line for line in finished.output.splitlines() if "padded batches" in line]
    assert reason in line
    assert finished.paths["trees"] is False and reason in finished.paths["why_not"]["trees"]
    assert_follows(finished, plain_curve(models(family)))

    plan = planned(shardtune, models(family), **flags)
    assert plan["paths"] == {"trees": False, "mixers": None, "why_not": {"trees": finished.paths["why_not"]["trees"]}}
    assert plan["train_tokens_computed"] == plan["train_tokens"]


def drop_the_state_between_bands():
    from shardtune.trainers.lm.trees import recurrence

    recurrence.SCANS["torch_chunk_gated_delta_rule"] = recurrence.Scan("fla", "lost_state", "output_final_state")


def test_a_recurrence_that_is_wrong_in_bands_runs_on_paths(models):
    finished = run(models("qwen3_next"), 2, 3, drop_the_state_between_bands)
    assert (finished.paths["trees"], finished.paths["mixers"]) == (True, "paths")
    assert "a recurrence in bands differs" in finished.paths["why_not"]["nodes"]
    assert_follows(finished, plain_curve(models("qwen3_next")))


@pytest.mark.parametrize(("model_type", "chunks"), [("dory", False), ("recurrent_gemma", True)])
def test_what_follows_the_head_is_not_lost_in_chunks(model_type, chunks):
    """One has a learnt scale that starts at 1, and the other a cap under a name of its own."""
    tokens = {"vocab_size": 352, "pad_token_id": 350}
    lm = tiny_model(model_type, getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]), tokens)
    model, ids = LanguageModel(lm), torch.arange(5, 25)[None]
    own = torch.nn.functional.cross_entropy(lm(ids, use_cache=False).logits[0, :-1], ids[0, 1:], reduction="sum")
    losses = model(ids, ids[0, 1:], torch.arange(19))["loss"], own
    assert model.chunks_logits == chunks
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, [*lm.lm_head.parameters()])) for loss in losses))
