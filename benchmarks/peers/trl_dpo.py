"""TRL's DPOTrainer, on pairs that are tokenised already."""

import time

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from benchmarks.peers.peer import Peer
from benchmarks.peers.trl_setup import Steps, arguments


class TokenisedDpoTrainer(DPOTrainer):
    def _prepare_dataset(self, dataset, *_):
        return dataset

    def _precompute_ref_logps(self, dataset, *others):
        """Says how long it took, as shardtune does."""
        started = time.perf_counter()
        dataset = super()._precompute_ref_logps(dataset, *others)
        print(f"The reference took {time.perf_counter() - started:.2f} s.", flush=True)
        return dataset


def train(peer):
    # The reference is computed in this order, so that it too has batches of like length.
    dataset = Dataset.from_list(sorted(peer.inputs.pairs(peer.job), key=lambda pair: -pair["length"]))
    config = DPOConfig(**arguments(peer, dataset), remove_unused_columns=False)  # the sampler reads `length`
    model = str(peer.inputs.model(peer.job))
    TokenisedDpoTrainer(model, args=config, train_dataset=dataset, callbacks=[Steps(peer)]).train()


if __name__ == "__main__":
    train(Peer.from_command_line())
