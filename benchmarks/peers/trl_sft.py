"""TRL's SFTTrainer, on sequences that are tokenised already."""

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from benchmarks.peers.peer import Peer
from benchmarks.peers.trl_setup import Steps, arguments


def train(peer):
    dataset = Dataset.from_list(peer.inputs.sequences(peer.job))
    config = SFTConfig(**arguments(peer, dataset))
    SFTTrainer(str(peer.inputs.model(peer.job)), config, train_dataset=dataset, callbacks=[Steps(peer)]).train()


if __name__ == "__main__":
    train(Peer.from_command_line())
