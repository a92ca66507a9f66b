"""The paths of a GPU, traced on CPU ranks: what is compiled, what stands in for a kernel, and what the record says."""

import os
import time
from functools import partial

import pytest
import torch

from tests.support import cuda_path
from tests.support.jobs import Job, train
from tests.support.mishaps import fail, on_call
from tests.support.reference import assert_follows, small_buckets
from tests.support.same_update import plain_curve, run
from tests.support.tasks import flags_of

pytestmark = pytest.mark.multiprocess

RECOMPUTED = {"activation_checkpointing": True}


def assert_all_was_compiled_by_the_probe(finished, graphs, breaks=0):
    counts = [
        finished.paths[name] for name in ("compiled", "graphs", "graph_breaks", "late_graphs", "uncompiled_calls")
    ]
    assert counts == [True, graphs, breaks, 0, 0], finished.paths


def check_kept_weights():
    """ZeRO-3 can release a weight only if the backward pass keeps no view of it."""
    from shardtune.trainers.lm.compiling import Compiler

    cuda_path.trace_only()
    call = Compiler._without_compiling

    def watched(compiler, compiled, layer, *arguments, **keywords):
        if not isinstance(layer, torch.nn.Module):
            return call(compiler, compiled, layer, *arguments, **keywords)
        weights = {weight.data_ptr(): weight for weight in layer.parameters()}
        output = call(compiler, compiled, layer, *arguments, **keywords)
        kept = [each for each in output.grad_fn.saved_tensors if each.data_ptr() in weights]
        assert kept and all(each is weights[each.data_ptr()] for each in kept), "a view would outlive the release"
        return output

    Compiler._without_compiling = watched


@pytest.mark.parametrize(
    ("model", "stage", "flags", "setup", "kernel", "graphs", "breaks"),
    [
        pytest.param("qwen3", 2, RECOMPUTED, cuda_path.trace_only, "dense", 3, 0, id="a layer, the last, the loss"),
        # Dynamo loses a write that follows FlexAttention. `kernels` makes one, so the first layer is traced twice.
        pytest.param("qwen3", 3, RECOMPUTED, cuda_path.with_flex, "flex", 4, 0, id="with the kernel inside"),
        pytest.param("gemma3", 3, {}, cuda_path.with_varlen, "varlen", 3, 0, id="two kinds of layer"),
        pytest.param("qwen3_moe", 3, RECOMPUTED, cuda_path.trace_only, "dense", 4, 1, id="around experts"),
        pytest.param("lfm2", 3, {}, check_kept_weights, "dense", 3, 0, id="with a convolution inside"),
        pytest.param("qwen3_5", 3, RECOMPUTED, cuda_path.trace_only, "dense", 8, 1, id="around a recurrence"),
        pytest.param("gemma4", 3, RECOMPUTED, cuda_path.trace_only, "dense", 5, 0, id="shared keys"),
        pytest.param("gpt_oss", 2, {}, cuda_path.trace_only, "dense", 5, 2, id="sinks"),
    ],
)
def test_compiled_layers_change_no_update(models, model, stage, flags, setup, kernel, graphs, breaks):
    ranks = 1 if model in ("gemma4", "gpt_oss", "lfm2") else 2  # each rank traces for itself, which takes long
    finished = run(models(model), ranks, stage, setup, compile=True, **flags)
    assert (finished.paths["trees"], finished.paths["kernel"]) == (True, kernel)
    assert_all_was_compiled_by_the_probe(finished, graphs, breaks)
    assert_follows(finished, plain_curve(models(model)))


def test_under_lora_and_between_evaluations_nothing_is_compiled_late(models):
    flags = flags_of("dialogue", models) | {"use_lora": True, "lora_target_modules": "v_proj", "max_steps": 4}
    generating = {"eval_generations": 1, "eval_generation_tokens": 8}
    finished = train(2, cuda_path.with_flex, **flags, **generating, deepspeed=small_buckets(3), compile=True)
    plain = train(1, **flags)
    assert_all_was_compiled_by_the_probe(finished, graphs=4)
    for name in ("train/grad_norm", "val/loss"):
        assert finished.column(name) == pytest.approx(plain.column(name), rel=1e-5)
    assert plain.paths["why_not"]["compiled"] == "on CPU it needs --compile true"


def test_a_short_micro_batch_of_tokens_runs_as_plain_code_beside_a_compiled_one(models):
    """The last step has three windows. ZeRO-2 must find both ranks' gradients in one order."""
    flags = flags_of("tokens", models) | {"max_epochs": 1, "total_batch_size": 80, "batch_size": 3, "report": True}
    compiled, plain = (train(2, cuda_path.trace_only, **flags, compile=wanted) for wanted in (True, False))
    torch.testing.assert_close(compiled.weights(), plain.weights(), atol=1e-5, rtol=0)
    assert compiled.column("train/grad_norm") == pytest.approx(plain.column("train/grad_norm"), rel=1e-5)
    assert [compiled.paths[name] for name in ("graphs", "late_graphs", "uncompiled_calls")] == [3, 0, 0]
    assert "yes, in 3 graphs; 0 calls ran uncompiled" in (compiled.folder / "report.html").read_text()


def fit_no_graph_on_the_first_rank():
    from shardtune.trainers.lm.compiling import Compiler

    cuda_path.trace_only()
    if os.environ["RANK"] == "0":
        Compiler._without_compiling = torch.compiler.set_stance("force_eager")(lambda _, f, *a, **k: f(*a, **k))


def test_a_rank_whose_layers_fit_no_graph_says_so_and_changes_no_update(models):
    finished = run(models("qwen3"), 2, 2, fit_no_graph_on_the_first_rank, compile=True)
    assert finished.output.count("fits none of the compiled graphs") == 1
    assert finished.paths["uncompiled_calls"] > 0
    assert_follows(finished, plain_curve(models("qwen3")))


def have_no_compiler_on_the_last_rank():
    cuda_path.have_no_compiler() if os.environ["RANK"] == "1" else cuda_path.trace_only()


def test_where_compiling_fails_on_one_rank_all_go_on_without_and_say_so(models):
    finished = run(models("qwen3"), 2, 3, have_no_compiler_on_the_last_rank, compile=True, **RECOMPUTED)
    assert finished.output.count("Going on without torch.compile") == 1
    assert finished.paths["compiled"] is False
    assert "backend" in finished.paths["why_not"]["compiled"]
    assert_follows(finished, plain_curve(models("qwen3")))


def compile_wrongly():
    def backend(graph, inputs):
        return lambda *arguments: [1.1 * each for each in graph(*arguments)]

    torch.compile = partial(torch.compile, backend=backend)


def test_compiled_code_that_disagrees_is_left(models):
    finished = train(1, compile_wrongly, **flags_of("dialogue", models), max_steps=1, compile=True)
    assert finished.paths["why_not"]["compiled"].startswith("a compiled layer's output differs")


def test_kernels_that_fail_leave_the_dense_mask_and_a_line_each(models):
    finished = run(models("qwen3"), 2, 3, cuda_path.with_a_kernel_that_cannot_compile)
    assert finished.output.count("without the compiled FlexAttention kernel: RuntimeError: no working C++") == 1
    assert finished.output.count("without variable-length FlashAttention") == 1
    assert (finished.paths["kernel"], sorted(finished.paths["why_not"])) == ("dense", ["compiled", "flex", "varlen"])
    assert_follows(finished, plain_curve(models("qwen3")))


def fail_on_one_rank_between_two_gathers():
    from shardtune.trainers.lm import checks

    checks._SECONDS_TO_FAIL_TOO = 1
    on_call("shardtune.trainers.lm.trees.attention.DenseTree.attend", 1, fail, rank=1)


def test_a_rank_that_fails_alone_in_the_probe_under_zero_3_ends_the_job_with_its_cause(models):
    started = time.monotonic()
    flags = flags_of("dialogue", models) | {"deepspeed": small_buckets(3)}
    job = Job(2, fail_on_one_rank_between_two_gathers, **flags).finish(grace=60)
    assert job.statuses == [1, 1]
    assert job.output.count("Rank 1 failed in the start-up probe, and other ranks did not: ZeroDivisionError") == 1
    assert time.monotonic() - started < 60, "no rank was left for the test to kill"
