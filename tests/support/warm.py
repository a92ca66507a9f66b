"""What each rank would import, build or measure for itself. The server that ranks are forked from does it once."""

import gc
from importlib import import_module

from shardtune.configs.extras import importing

# The first imports bitsandbytes without the hub, before peft does.
_MODULES = """
shardtune.trainers.lm.four_bit_layers shardtune.trainers.run shardtune.trainers.generation.job shardtune.launch.train
shardtune.launch.main pytest peft matplotlib.figure matplotlib.backends.backend_svg sacrebleu wandb.apis.public
torch._inductor.compile_fx torch.export._trace torch.distributed.tensor.experimental sympy.tensor.tensor numpy.ma
transformers.models.llama.modeling_llama transformers.models.qwen3.modeling_qwen3 transformers.models.gpt2.modeling_gpt2
transformers.models.qwen3_moe.modeling_qwen3_moe deepspeed.runtime.zero.muon.muon_optimizer
deepspeed.module_inject.auto_ep_layer deepspeed.runtime.quantization.config tests.support.mishaps
tests.support.cuda_path tests.support.same_update tests.support.tasks
"""


def _compile_patterns_and_templates():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.utils.chat_template_utils import render_jinja_template

    from tests.support import tiny

    get_checkpoint_conversion_mapping("llama")
    for template in (tiny.CHATML, tiny.stock_template("qwen3")):
        render_jinja_template([[{"role": "user", "content": "Hello"}]], chat_template=template)


def _measure_speed():
    import torch

    from shardtune.trainers.distributed import hardware

    torch.set_num_threads(1)  # a pool of threads would not outlast a fork
    tflops = hardware.measured_tflops(torch.ones(768, 768))
    hardware.measured_tflops = lambda matrix: tflops


with importing():
    for name in _MODULES.split():
        import_module(name)
    _compile_patterns_and_templates()
    _measure_speed()
gc.set_threshold(50_000)
