"""Tiny random models that take pictures, each with its family's own processor and template, and data for them.

Import this before transformers: it puts the torchvision that `make test` installs on the path. Forked ranks inherit it.
A process that is started anew has it only with `TORCHVISION` in its PYTHONPATH.
"""

import random
import re
import sys
from pathlib import Path

from tests.support import tiny
from tests.support.families import ARCHITECTURES

TORCHVISION = Path(sys.prefix) / "torchvision"
sys.path.append(str(TORCHVISION))

SIZES = [(16, 16), (24, 16), (16, 32), (32, 24), (40, 12)]
_TOWER = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_SHARP = {"initializer_range": 0.2}


def _tokenizer(template, markers, **named):
    """`named` are the tokens that a processor asks its tokenizer for."""
    from transformers import PreTrainedTokenizerFast

    backend = tiny.tokenizer(template, [*markers.split(), *named.values()]).backend_tokenizer
    if "bos_token" not in template:  # as in these families' own tokenizers
        backend.post_processor = None
    ends = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<eos>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, extra_special_tokens=named, **ends)


def _qwen(template, **tower):
    import transformers

    named = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    named |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    words = _tokenizer(tiny.stock_template(template), "<|im_start|> <|im_end|> <think> </think>", **named)
    pixels = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 16**2, "longest_edge": 36**2})
    processor = transformers.Qwen3VLProcessor(pixels, words, transformers.Qwen3VLVideoProcessor(patch_size=4))
    tower |= {"hidden_size": 16, "intermediate_size": 12, "depth": 2, "num_heads": 2, "out_hidden_size": 16}
    tower |= {"patch_size": 4, "num_position_embeddings": 16}
    ids = {f"{name}_id": words.convert_tokens_to_ids(token) for name, token in named.items()}
    return processor, {"vision_config": tower | _SHARP, **ids}


def _windowed_qwen():
    """Its tower takes patches window by window, and puts its projector's output back in order."""
    processor, around = _qwen("qwen2_5_vl", window_size=16, fullatt_block_indexes=[1])
    del around["vision_config"]["num_position_embeddings"]
    return processor, around


def _gemma4():
    import transformers

    named = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "video_token": "<|video|>"}
    named |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    words = _tokenizer(tiny.stock_template("gemma4_v5"), "<|turn> <turn|> <|channel> <channel|> <|think|>", **named)
    sizes = {"patch_size": 2, "pooling_kernel_size": 2}
    pixels = transformers.Gemma4ImageProcessor(max_soft_tokens=70, **sizes)  # the fewest that it allows
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(), pixels, words, transformers.Gemma4VideoProcessor(**sizes)
    )
    tower = _TOWER | sizes | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 140}
    ids = {f"{name}_id": words.convert_tokens_to_ids(token) for name, token in named.items() if name != "eoa_token"}
    return processor, {"vision_config": tower | _SHARP, **ids}


def _gemma3():
    import transformers

    named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    words = _tokenizer(tiny.stock_template("gemma3"), "<start_of_turn> <end_of_turn>", **named)
    pixels = transformers.Gemma3ImageProcessor(size={"height": 24, "width": 24})
    ids = {f"{name}_index": words.convert_tokens_to_ids(token) for name, token in named.items()}
    tower = _TOWER | {"image_size": 24, "vision_use_head": False}
    processor = transformers.Gemma3Processor(pixels, words, image_seq_length=9)
    return processor, {"vision_config": tower, "mm_tokens_per_image": 9, **ids}


def _mistral3():
    import transformers

    stock = tiny.stock_template("mistral_medium_3_5_v2")
    template = re.sub(r"(?s)(default_system_message = ').*?' %}", r"\1' %}", stock, count=1)  # a page of text
    markers = "[INST] [/INST] [MODEL_SETTINGS] [/MODEL_SETTINGS] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [THINK] [/THINK]"
    words = _tokenizer(template, f"{markers} [IMG] [IMG_BREAK] [IMG_END]")
    pixels = transformers.PixtralImageProcessor(patch_size=4, size={"longest_edge": 32})
    processor = transformers.PixtralProcessor(pixels, words, patch_size=4, spatial_merge_size=2)
    tower = _TOWER | _SHARP | {"model_type": "pixtral", "image_size": 32}
    return processor, {"vision_config": tower, "image_token_index": processor.image_token_id}


def _idefics3():
    import transformers

    tiles = " ".join(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))
    markers = f"<|im_start|> <end_of_utterance> <fake_token_around_image> <image> <global-img> {tiles}"
    words = _tokenizer(tiny.stock_template("smolvlm"), markers)
    pixels = transformers.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(pixels, words, image_seq_len=4)
    tower = _TOWER | _SHARP | {"image_size": 16}
    return processor, {"vision_config": tower, "image_token_id": processor.image_token_id, "pad_token_id": None}


def _like(name, **changes):
    kind, shape, *_ = ARCHITECTURES[name]
    return kind, shape | changes


_ALL_AXES = {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [2, 1, 1]}  # and each turns fast
FAMILIES = {
    "qwen3_5": (
        *_like(
            "qwen3_5", head_dim=16, rope_parameters=_ALL_AXES | {"partial_rotary_factor": 0.5}, initializer_range=0.1
        ),
        lambda: _qwen("qwen3_5_nothink"),
    ),
    "qwen3_vl": (
        *_like("qwen3_vl", rope_parameters=_ALL_AXES),
        lambda: _qwen("qwen3_vl", deepstack_visual_indexes=[0]),
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        _like("qwen3_vl", rope_parameters=_ALL_AXES, num_attention_heads=2, num_key_value_heads=1)[1],
        _windowed_qwen,
    ),
    # Gemma's norms over only a few values would magnify rounding, to 1e-4 of a gradient's norm in eight steps.
    "gemma4": (*_like("gemma4", use_bidirectional_attention="vision", sliding_window=24, hidden_size=48), _gemma4),
    "gemma3": (*_like("gemma3_vision", head_dim=16, query_pre_attn_scalar=16), _gemma3),
    "mistral3": (*_like("mistral3"), _mistral3),
    "idefics3": ("idefics3", _like("llama", model_type="llama", tie_word_embeddings=False)[1], _idefics3),
}
"""A name -> the model's type, its text model's shape, and what makes its processor and the rest of its config."""


class Models:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, name):
        return self.folder / name if (self.folder / name).exists() else save_model(self.folder / name, name)


def save_model(folder, name, **overrides):
    """`overrides` go to the text model's config."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    kind, shape, make = FAMILIES[name]
    processor, around = make()
    words = processor.tokenizer
    processor.chat_template = words.chat_template
    ids = {f"{role}_token_id": getattr(words, f"{role}_token_id") for role in ("bos", "eos")}
    text = {"vocab_size": len(words), "pad_token_id": None, **ids, **_SHARP, **shape, **overrides}
    if kind == "gemma4":
        text["vocab_size_per_layer_input"] = len(words)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, text_config=text, **around))
    for path, weight in model.named_parameters():
        if kind == "gemma4" and path.endswith("k_norm.weight"):  # its attention has no scale but this
            weight.data.fill_(0.2)
        elif re.search("projector|connector|embed_vision", path) and weight.ndim > 1:  # Gemma 3's starts as zeros
            weight.data.normal_(std=0.3)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def draw(path, seed=0, size=None):
    """Blots of colour. Without a `size`, the seed picks one of `SIZES`."""
    from PIL import Image

    blots = Image.frombytes("RGB", (4, 4), random.Random(seed).randbytes(48))
    blots.resize(size or SIZES[seed % len(SIZES)]).save(path)
    return str(path)


def said(role, *parts):
    """said("user", None, "Hello") is a picture and then a word."""
    content = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
    return {"role": role, "content": content}


def chats(count=8, seed=0, folder="."):
    """Records in TRL's layout, with paths that start at `folder`, where their pictures are drawn.

    In each eight: several questions on a picture, no picture (twice), two pictures in a turn and one in a later turn,
    two pictures of one size under the same words, a picture that another chat has, and one that comes after words.
    """
    rng, records = random.Random(seed), []

    def line():
        return " ".join(rng.choices(tiny.WORDS, k=rng.randint(2, 5)))

    def picture(size=None):
        number = rng.randrange(10**6)
        return Path(draw(Path(folder) / f"{number}.png", number, size)).name

    def chat(images, *questions):
        turns = [turn for parts in questions for turn in (said("user", *parts), said("assistant", line()))]
        return {"messages": turns, "images": images}

    while len(records) < count:
        shared, same_words = picture(), line()
        records += [
            chat([shared], (None, line()), (line(),), (line(),)),
            chat([], (line(),)),
            chat([picture(), picture(), picture()], (None, line(), None), (None, line())),
            chat([picture((24, 16))], (None, same_words)),
            chat([picture((24, 16))], (None, same_words)),
            chat([], (line(),), (line(),)),
            chat([shared], (None, line())),
            chat([picture()], (line(),), (line(), None)),
        ]
    return records[:count]


def pairs(count=8, seed=0, folder="."):
    """`chats`, with another last reply to reject."""
    rng = random.Random(seed)
    return [
        {
            "prompt": chat["messages"][:-1],
            "chosen": chat["messages"][-1:],
            "rejected": [said("assistant", " ".join(rng.choices(tiny.WORDS, k=6)))],
            "images": chat["images"],
        }
        for chat in chats(count, seed, folder)
    ]
