"""TRL's SFTTrainer, on sequences that are tokenised already, or on chats with pictures, which it takes as they are."""

from datasets import Dataset, Image, List
from peft import LoraConfig
from transformers import BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

from benchmarks.peers.peer import Peer
from benchmarks.peers.trl_setup import Steps, arguments


def qlora(settings):
    """The trainer's arguments for shardtune's names of them, which are taken out of `settings`."""
    if not settings.pop("load_in_4bit", False):
        return {}
    del settings["use_lora"]
    rank, alpha, dtype = settings.pop("lora_rank"), settings.pop("lora_alpha"), settings["model_init_kwargs"]["dtype"]
    quantised = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    adapters = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules="all-linear")
    return {"quantization_config": quantised, "peft_config": adapters}


def dataset_of(inputs, job):
    if job.data == "pictures":
        return Dataset.from_list(inputs.chats(job)).cast_column("images", List(Image()))
    return Dataset.from_list(inputs.sequences(job))


def train(peer):
    settings = arguments(peer, dataset := dataset_of(peer.inputs, peer.job))
    more = qlora(settings) | {"train_dataset": dataset, "callbacks": [Steps(peer)]}
    trainer = SFTTrainer(str(peer.inputs.model(peer.job)), SFTConfig(**settings), **more)
    if peer.job.data == "pictures":
        trainer.model.get_encoder("image").requires_grad_(False)
    trainer.train()


if __name__ == "__main__":
    train(Peer.from_command_line())
