"""torchrun --nproc_per_node 8 launch/train.py --deepspeed zero3 --model MODEL --data FILE"""

from collections.abc import Sequence

from shardtune.configs.train import TrainSettings
from shardtune.launch.console import run_command


def train(settings: TrainSettings) -> None:
    """Train a model, under torchrun or alone as one rank. With neither --model nor --data, run the demo."""
    from shardtune.trainers.run import run_training

    run_training(settings)


def main(argv: Sequence[str] | None = None) -> None:
    run_command(train, TrainSettings, argv)


if __name__ == "__main__":
    main()
